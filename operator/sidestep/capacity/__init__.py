"""What the cluster has, what is asked for, and what can be used."""
