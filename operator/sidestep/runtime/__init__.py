"""What the running operator gives its features: watches, work queues, webhook server and Writer."""
