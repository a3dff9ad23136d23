image:
  # A release's chart names that release's image. Check pods run it too, so every node must be able to pull it.
  # They run in Sidestep's namespace, and must reach the cluster's DNS (its Service and its pods), the Service
  # `kubernetes`, and Sidestep's replicas on TCP 8081. See "Network" in docs/install.md.
  repository: localhost/sidestep
  # Empty means the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  # Each as {name: SECRET}, in Sidestep's namespace.
  pullSecrets: []

replicas: 2
# The strongest mode: enforce, observe or disabled.
mode: enforce
# text or json.
logFormat: text
# More flags for `sidestep run`.
extraArgs: []

# Render the Namespace too, with the restricted Pod Security level. For `helm template`.
createNamespace: false
# The CRDs are upgraded with the release, and kept when it is removed.
installCRDs: true

webhooks:
  # Without them only pods with a scheduling gate are steered, and quota is not checked.
  enabled: true
  port: 9443
  # Namespaces that the webhooks never see, besides kube-system and Sidestep's own.
  excludeNamespaces: []
  # The kinds that the policy `default` describes in quota.kinds, each as
  # {apiVersion: apps.kruise.io/v1alpha1, resource: clonesets}. Adds their webhook rule and the right to get them.
  quotaKinds: []

certManager:
  # Let cert-manager issue the certificate and inject caBundle.
  enabled: false
  # An issuer of yours, such as {kind: ClusterIssuer, name: internal}. Empty makes a private CA.
  issuerRef: {}

rbac:
  # Allow writing node labels under sidestep.dev/. They end the wait of Jobs' and bare pods, and Karpenter needs them.
  labelNodes: true
  # Allow patching nodes and their status, for `nodeHealth.taint` and `nodeHealth.nodeCondition`.
  # Either role comes with a ValidatingAdmissionPolicy that confines it to what is Sidestep's own.
  markNodes: false
  # Add Sidestep's namespaced kinds to the built-in view, edit and admin roles.
  tenantRoles: true

monitoring:
  # A ServiceMonitor and a PrometheusRule, for the Prometheus operator.
  prometheusOperator: false
  # A ConfigMap that Grafana's dashboard sidecar picks up.
  dashboard: false
  # Labels by which your Prometheus selects these objects.
  labels: {}

# The request suits 15,000 pods, and the limit 150,000: see docs/performance.md.
# There is no CPU limit, since throttling would delay the webhooks.
resources:
  requests: {cpu: 100m, memory: 256Mi}
  limits: {memory: 1Gi}
priorityClassName: ""
nodeSelector: {kubernetes.io/os: linux}
tolerations: []
podAnnotations: {}
