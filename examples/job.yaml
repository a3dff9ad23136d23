# Evicting a Job's pod spends one of its retries, so Sidestep never moves the pod of a Job that has
# none to spare. Ignoring DisruptionTarget makes the eviction free, even with backoffLimit: 0.
# That saves a stuck pod. One that the kubelet rejects still costs a retry, so allow some for that.
apiVersion: batch/v1
kind: Job
metadata:
  name: report
  annotations:
    sidestep.dev/steering: enforce
spec:
  backoffLimit: 0
  podFailurePolicy:
    rules:
      - action: Ignore
        onPodConditions: [{type: DisruptionTarget}]
  template:
    spec:
      restartPolicy: Never
      containers:
        - {name: report, image: busybox, command: [sleep, "60"]}
