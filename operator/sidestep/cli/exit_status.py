"""Lets a script tell a command whose answer is no from one that could not reach an answer."""

from sidestep.model.errors import SidestepError


class NegativeVerdict(SidestepError):
    """Raised by a command that did its work and whose answer is no, such as a failed check."""
