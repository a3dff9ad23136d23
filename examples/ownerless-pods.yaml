# Pods with the same group in a namespace are one workload, as for CI runners or Airflow tasks.
# The next pod avoids the node. Nothing would recreate a stuck one, so it is never evicted.
apiVersion: v1
kind: Pod
metadata:
  name: build-1
  annotations:
    sidestep.dev/steering: enforce
    sidestep.dev/group: ci
spec:
  restartPolicy: Never
  containers:
    - {name: build, image: busybox, command: [sleep, "60"]}
