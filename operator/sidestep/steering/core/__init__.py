"""The decisions of the steering feature, as pure functions of records and the time. No I/O."""
