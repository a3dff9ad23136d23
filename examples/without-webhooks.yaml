# For clusters that allow no webhooks: the gate opts in, and Sidestep steers each pod as it lifts it.
# Pods from this template wait for as long as the operator is down.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: gated
spec:
  replicas: 3
  selector:
    matchLabels: {app: gated}
  template:
    metadata:
      labels: {app: gated}
    spec:
      schedulingGates:
        - name: sidestep.dev/steer
      containers:
        - {name: web, image: nginx}
