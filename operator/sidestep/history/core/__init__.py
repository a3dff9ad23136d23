"""What is counted and how it is reported, with no I/O and no clock."""
