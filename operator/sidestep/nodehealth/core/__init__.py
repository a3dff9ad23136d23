"""The decisions of node health, as functions of records and the time. No I/O."""
