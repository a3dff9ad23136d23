"""Where a workload failed and what to do about it: records and a clock in, a plan out."""
