# Karpenter adds no nodes for a pod that names a hostname. With this, Sidestep labels avoided nodes
# and steers by that label. It needs the optional right to patch nodes: see docs/install.md.
apiVersion: sidestep.dev/v1alpha1
kind: SidestepPolicy
metadata:
  name: default
spec:
  nodeMatch: Label
