"""Keeps a workload's new pods off the nodes on which its pods have failed, and replaces stuck pods."""
