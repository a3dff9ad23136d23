"""Keeps background work in short turns, so that an admission review never waits long for the event loop."""

import asyncio
import time

# Seconds. A review needs two or three passes of the event loop, and waits for one such turn in each.
TURN = 0.0004


class Pacer:
    """Tells a loop over buffered input, which never has to wait, when to let the event loop run."""

    def __init__(self) -> None:
        self._ends_at = 0.0

    def begin(self) -> None:
        """Start a turn. It is measured in real time, whatever the injected Clock says."""
        self._ends_at = time.perf_counter() + TURN

    @property
    def due(self) -> bool:
        return time.perf_counter() >= self._ends_at

    async def give_way(self) -> None:
        """Let everything else that is ready run, and then start a new turn."""
        await asyncio.sleep(0)
        self.begin()
