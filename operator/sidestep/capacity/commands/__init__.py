"""The command line of the capacity feature."""
