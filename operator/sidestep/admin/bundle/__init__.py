"""The support bundle that `sidestep doctor --bundle` writes."""
