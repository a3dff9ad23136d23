"""Access to the Kubernetes API: credentials, the client, owner look-ups, the Lease and webhook set-up."""
