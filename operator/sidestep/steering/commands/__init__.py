"""The command line of the steering feature."""
