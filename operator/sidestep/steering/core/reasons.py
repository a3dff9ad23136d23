"""The reason that something was not done."""

from typing import NamedTuple


class Block(NamedTuple):
    # For a condition or an event.
    reason: str
    # Reads on from "was not evicted: ".
    message: str
