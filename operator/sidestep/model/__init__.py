"""Typed records of cluster objects, the Store that indexes them, and Kubernetes' own arithmetic."""
