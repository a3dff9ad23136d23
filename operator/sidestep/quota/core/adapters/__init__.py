"""One adapter for each workload kind, which works out the pods that it will create."""
