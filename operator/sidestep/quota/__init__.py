"""Whether a whole workload fits its namespace's ResourceQuotas."""
