# A trainer that exits with 42 when it finds its GPU at fault. Its retries then go to other nodes.
apiVersion: sidestep.dev/v1alpha1
kind: SidestepPolicy
metadata:
  name: gpu-training
spec:
  avoidFor: 30m
  rules:
    - name: gpu-fault
      match: {exitCodes: [42]}
      verdict: Avoid
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
  annotations:
    sidestep.dev/steering: enforce
    sidestep.dev/policy: gpu-training
spec:
  template:
    spec:
      restartPolicy: Never
      containers:
        - name: train
          image: example.com/trainer:1
          resources:
            limits: {nvidia.com/gpu: 1}
