"""Steering's decisions, as pure functions of the cluster's state and the time. No I/O."""
