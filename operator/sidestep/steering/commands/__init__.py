"""Steering's commands: status, explain and clear."""
