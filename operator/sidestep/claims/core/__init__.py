"""The decisions of the claims feature, as pure functions of records and the time. No I/O."""
