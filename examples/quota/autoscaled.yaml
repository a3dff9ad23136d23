# For `sidestep quota -f`: a Deployment that fits at its minimum only, and a kind that Sidestep does not know.
apiVersion: apps/v1
kind: Deployment
metadata: {name: api, namespace: ml}
spec:
  selector:
    matchLabels: {app: api}
  template:
    metadata:
      labels: {app: api}
    spec:
      containers:
        - name: api
          image: registry.k8s.io/pause:3.10
          resources:
            requests: {cpu: 2, memory: 1Gi}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {name: api, namespace: ml}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: api}
  minReplicas: 3
  maxReplicas: 12
---
apiVersion: apps.kruise.io/v1alpha1
kind: CloneSet
metadata: {name: cache, namespace: ml}
spec:
  replicas: 4
  selector:
    matchLabels: {app: cache}
  template:
    metadata:
      labels: {app: cache}
    spec:
      containers:
        - name: cache
          image: registry.k8s.io/pause:3.10
          resources:
            requests: {cpu: 1, memory: 8Gi}
