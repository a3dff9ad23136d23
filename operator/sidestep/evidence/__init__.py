"""Classifies what a pod's status and events say about its node. No I/O."""
