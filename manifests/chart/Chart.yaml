apiVersion: v2
name: sidestep
description: Steers workloads off nodes that cannot start their pods
type: application
version: 0.1.0
appVersion: 0.1.0
# Scheduling gates are stable from 1.30.
kubeVersion: ">=1.30.0-0"
