apiVersion: v1
kind: ServiceAccount
metadata: {name: sidestep, namespace: sidestep-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: sidestep}
rules:
  - apiGroups: [""]
    resources: [namespaces, nodes, persistentvolumeclaims, persistentvolumes, resourcequotas, limitranges]
    verbs: [get, list, watch]
  - {apiGroups: [""], resources: [pods], verbs: [get, list, watch, patch]}
  - {apiGroups: [""], resources: [pods/eviction], verbs: [create]}
  - {apiGroups: [""], resources: [events], verbs: [list, watch, create]}
  - {apiGroups: [""], resources: [replicationcontrollers], verbs: [get]}
  - {apiGroups: [apps], resources: [deployments, statefulsets, replicasets], verbs: [get]}
  - {apiGroups: [batch], resources: [jobs, cronjobs], verbs: [get]}
  - {apiGroups: [sparkoperator.k8s.io], resources: [sparkapplications, scheduledsparkapplications], verbs: [get]}
  - {apiGroups: [storage.k8s.io], resources: [storageclasses], verbs: [list, watch]}
  - {apiGroups: [node.k8s.io], resources: [runtimeclasses], verbs: [list, watch]}
  - {apiGroups: [scheduling.k8s.io], resources: [priorityclasses], verbs: [list, watch]}
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims, resourceclaimtemplates, resourceslices], verbs: [get, list, watch]}
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims/status, resourceclaims/binding], verbs: [update, patch]}
  - {apiGroups: [sidestep.dev], resources: [sidesteppolicies], verbs: [list, watch]}
  - {apiGroups: [sidestep.dev], resources: [sidesteppolicies/status], verbs: [patch]}
  - apiGroups: [sidestep.dev]
    resources: [detours, clustercapacities, resourceclaimreports, quotaledgers]
    verbs: [get, list, watch, create, update, patch, delete]
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations, validatingwebhookconfigurations]
    resourceNames: [sidestep]
    verbs: [get, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: sidestep}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: sidestep}
subjects: [{kind: ServiceAccount, name: sidestep, namespace: sidestep-system}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: sidestep, namespace: sidestep-system}
rules:
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, create, update]}
  - {apiGroups: [""], resources: [secrets], verbs: [get, create, update]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: sidestep, namespace: sidestep-system}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: sidestep}
subjects: [{kind: ServiceAccount, name: sidestep, namespace: sidestep-system}]
