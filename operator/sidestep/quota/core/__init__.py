"""The decisions of the quota feature, as pure functions of records and the time. No I/O."""
