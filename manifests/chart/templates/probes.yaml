apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: sidestep-probe
  labels:
    {{ include "sidestep.labels" . }}
# The cluster-autoscaler adds no node, and keeps none, for a pod whose priority is below -10.
value: -100
preemptionPolicy: Never
description: For Sidestep's probe pods, which never preempt a pod and yield to others.
