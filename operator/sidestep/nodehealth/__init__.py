"""Probes nodes on which pods fail, and quarantines those that cannot start pods."""
