"""The error that users are meant to read."""


class SidestepError(Exception):
    """A failure whose message is one line that names the cause."""
