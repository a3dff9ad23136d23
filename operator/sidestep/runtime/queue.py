"""A work queue that coalesces: many changes to one key lead to one run."""

import asyncio
from collections.abc import Awaitable, Callable, Hashable
from typing import Generic, TypeVar

from sidestep.runtime.manager import report

K = TypeVar("K", bound=Hashable)


class WorkQueue(Generic[K]):
    """`work(key)` never runs twice at once for a key. It returns the seconds until its next run, or None.

    Keys are accepted only while `run` is running, so a follower collects none.
    """

    def __init__(self, name: str, work: Callable[[K], Awaitable[float | None]], *, workers: int = 4) -> None:
        self.running = False
        self._name = name
        self._work = work
        self._workers = workers
        self._ready: asyncio.Queue[K] = asyncio.Queue()
        self._wanted: set[K] = set()
        self._busy: set[K] = set()
        self._timers: dict[K, asyncio.TimerHandle] = {}
        self._failures: dict[K, int] = {}

    def add(self, key: K, delay: float = 0) -> None:
        if not self.running or key in self._wanted:
            return
        loop = asyncio.get_running_loop()
        if timer := self._timers.get(key):
            if delay > 0 and timer.when() <= loop.time() + delay:
                return
            self._timers.pop(key).cancel()
        if delay > 0:
            self._timers[key] = loop.call_later(max(delay, 0.01), self.add, key)
            return
        self._wanted.add(key)
        if key not in self._busy:
            self._ready.put_nowait(key)

    def wants(self, key: K) -> bool:
        """Whether the key has been added since its last run began."""
        return key in self._wanted

    async def run(self, seed: Callable[[], None]) -> None:
        """`seed` adds the keys that were missed while the queue was not running."""
        self.running = True
        try:
            async with asyncio.TaskGroup() as group:
                for _ in range(self._workers):
                    group.create_task(self._worker())
                seed()
        finally:
            self.running = False
            for timer in self._timers.values():
                timer.cancel()
            self._ready, self._wanted, self._busy, self._timers = asyncio.Queue(), set(), set(), {}

    async def _worker(self) -> None:
        while True:
            key = await self._ready.get()
            self._wanted.discard(key)
            self._busy.add(key)
            try:
                again = await self._work(key)
                self._failures.pop(key, None)
            except Exception as error:
                report(self._name, error)
                self._failures[key] = min(self._failures.get(key, 0) + 1, 8)
                again = 0.05 * 2 ** self._failures[key]
            self._busy.discard(key)
            if key in self._wanted:
                self._ready.put_nowait(key)
            elif again is not None:
                self.add(key, max(again, 0.01))
            await asyncio.sleep(0)  # Work that never waits would otherwise starve the webhooks.
