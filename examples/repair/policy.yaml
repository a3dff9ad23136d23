# Taint a node as soon as probes show that it can start no pod, and ask for its repair if that lasts.
# Needs the kustomize component node-marks, or the Helm value rbac.markNodes=true.
apiVersion: sidestep.dev/v1alpha1
kind: SidestepPolicy
metadata:
  name: default
spec:
  nodeHealth:
    taint: true
    nodeCondition: true
    repairAfter: 10m
