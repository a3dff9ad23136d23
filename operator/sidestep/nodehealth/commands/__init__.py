"""The command line of node health."""
