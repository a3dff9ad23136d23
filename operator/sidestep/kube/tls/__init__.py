"""The webhooks' serving certificate."""
