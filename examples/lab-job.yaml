# For the lab: a Job with no retry that prefers node-0, so that its first pod is sure to meet that node.
apiVersion: batch/v1
kind: Job
metadata:
  name: nightly
  annotations:
    sidestep.dev/steering: enforce
spec:
  backoffLimit: 0
  template:
    spec:
      restartPolicy: Never
      affinity:
        nodeAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              preference:
                matchExpressions: [{key: kubernetes.io/hostname, operator: In, values: [node-0]}]
      containers:
        - {name: nightly, image: busybox, command: [sleep, "60"]}
