# Each of these fits the quota in namespace.yaml, but the two together do not.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: serve
  namespace: ml
spec:
  replicas: 6
  selector:
    matchLabels:
      app: serve
  template:
    metadata:
      labels:
        app: serve
    spec:
      containers:
        - name: server
          image: registry.k8s.io/pause:3.10
          resources:
            requests:
              cpu: 1.5
              memory: 2Gi
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
  namespace: ml
spec:
  parallelism: 4
  completions: 4
  template:
    spec:
      restartPolicy: Never
      containers:
        - name: worker
          image: registry.k8s.io/pause:3.10
          resources:
            requests:
              cpu: 3
              memory: 8Gi
