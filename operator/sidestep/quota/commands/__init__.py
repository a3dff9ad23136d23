"""The command line of the quota feature."""
