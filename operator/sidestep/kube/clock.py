"""The source of time for all code that does I/O. Tests pass a clock that they move themselves."""

import asyncio
import time
from collections.abc import Callable


class Clock:
    """Reads the system's clocks, and waits on the event loop."""

    def now(self) -> float:
        """Return seconds since the epoch, for comparing with the timestamps on Kubernetes objects."""
        return time.time()

    def monotonic(self) -> float:
        """Return seconds since an arbitrary moment, for measuring time within this process."""
        return time.monotonic()

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    def call_later(self, seconds: float, callback: Callable[[], object]) -> asyncio.TimerHandle:
        return asyncio.get_running_loop().call_later(seconds, callback)


SYSTEM_CLOCK = Clock()
