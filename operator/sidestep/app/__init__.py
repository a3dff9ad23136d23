"""The entry points: the command line, and the operator that puts every feature together."""
