"""The flags and output helpers that the commands share."""
