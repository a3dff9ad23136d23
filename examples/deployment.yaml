# The least there is to do: one annotation, on the workload or on its namespace.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: web
  annotations:
    sidestep.dev/steering: enforce
spec:
  replicas: 3
  selector:
    matchLabels: {app: web}
  template:
    metadata:
      labels: {app: web}
    spec:
      containers:
        - {name: web, image: nginx}
