"""Paces the work on watches: in short turns, so that no admission review waits long, and in few reads."""

import asyncio
import contextlib
import socket
import time

# Seconds. A review needs two or three passes of the event loop, and waits for one such turn in each.
TURN = 0.0004
# A watch is read once in this many seconds, after a burst of so many reads that came sooner.
_READ_EVERY, _BURST = 0.01, 50
# A read of this many bytes may have left more behind.
_BACKLOG = 200_000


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


class ReadSpacing:
    """Spaces the reads of a busy watch, so that each brings many events. A quiet one is not delayed.

    Waking up for a read costs more than an event does.
    """

    def __init__(self, transport: asyncio.Transport | None) -> None:
        self._socket = transport.get_extra_info("socket") if transport else None
        self._next_at = 0.0

    async def after(self, size: int) -> None:
        """Wait until the next read is due, given the size in bytes of the last."""
        now = time.perf_counter()
        if size < _BACKLOG:
            self._next_at = max(self._next_at, now - _BURST * _READ_EVERY) + _READ_EVERY
        if self._next_at > now:
            self._wake_at(_BACKLOG)
            try:
                await asyncio.sleep(self._next_at - now)
            finally:
                self._wake_at(1)

    def _wake_at(self, size: int) -> None:
        """Have the kernel wake the event loop only for this many bytes. A paused TLS transport reads on."""
        if self._socket:
            with contextlib.suppress(OSError, ValueError):  # The connection has closed.
                self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, size)
