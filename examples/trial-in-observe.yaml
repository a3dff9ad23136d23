# A trial that changes no pod. Opt namespaces in as you mean to go on, then read
# `sidestep status -A` and the WouldAvoidNode and WouldEvictPod events. Set Enforce to go live.
#   kubectl annotate namespace --all sidestep.dev/steering=enforce
apiVersion: sidestep.dev/v1alpha1
kind: SidestepPolicy
metadata:
  name: default
spec:
  mode: Observe
