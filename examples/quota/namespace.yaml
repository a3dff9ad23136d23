# Every workload in this namespace is checked whole, and none can opt out.
apiVersion: v1
kind: Namespace
metadata:
  name: ml
  annotations:
    sidestep.dev/quota: enforce
---
apiVersion: v1
kind: ResourceQuota
metadata:
  name: team
  namespace: ml
spec:
  hard:
    requests.cpu: "20"
    requests.memory: 64Gi
