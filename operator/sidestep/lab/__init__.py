"""The lab: a real Kubernetes control plane on loopback, with simulated kubelets."""
