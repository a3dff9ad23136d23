"""Counts what bad nodes have cost over time, and reports it."""
