"""The commands that start a local cluster: lab and demo."""
