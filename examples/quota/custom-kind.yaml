# Teaches the quota check OpenKruise's CloneSet. If you have a policy named default, add `quota` to it.
apiVersion: sidestep.dev/v1alpha1
kind: SidestepPolicy
metadata:
  name: default
spec:
  quota:
    kinds:
      - apiVersion: apps.kruise.io/v1alpha1
        kind: CloneSet
        resource: clonesets
        podSets:
          - template: spec.template
            counts: [spec.replicas]
