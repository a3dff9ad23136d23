"""The decisions of the capacity feature, as pure functions of records and the time. No I/O."""
