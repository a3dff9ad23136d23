apiVersion: v2
name: sidestep
description: Steers workloads off nodes that cannot start their pods
type: application
# `make generate` copies these two from pyproject.toml.
version: 0.2.0
appVersion: 0.2.0
# Scheduling gates are stable from 1.30.
kubeVersion: ">=1.30.0-0"
