"""A controller's work queue, as in client-go: a key that is added many times is worked on once."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Hashable
from typing import Generic, TypeVar

from cachetools import TTLCache

from sidestep.kube.clock import SYSTEM_CLOCK, Clock
from sidestep.runtime.manager import report, retry_delay
from sidestep.runtime.metrics import ERRORS

K = TypeVar("K", bound=Hashable)

# This many runs of a key may follow each other without any spacing.
_BURST = 20


class WorkQueue(Generic[K]):
    """Calls `work(key)` for each added key, never twice at once for the same key.

    `work` returns the seconds until it should run again, or None. If it raises, it is retried with
    exponential back-off. Keys are accepted only while `run` is running, so a follower collects none.
    With `spacing`, a key that keeps being added is worked on once in that many seconds, after a first burst.
    """

    def __init__(
        self,
        name: str,
        work: Callable[[K], Awaitable[float | None]],
        *,
        workers: int = 4,
        spacing: float = 0,
        clock: Clock = SYSTEM_CLOCK,
    ) -> None:
        self._clock = clock
        self.running = False
        self._name = name
        ERRORS.labels(name)
        self._work = work
        self._workers = workers
        self._ready: asyncio.Queue[K] = asyncio.Queue()
        self._wanted: set[K] = set()
        self._busy: set[K] = set()
        # For each delayed key, when it is due and the timer that will add it.
        self._timers: dict[K, tuple[float, asyncio.TimerHandle]] = {}
        self._failures: dict[K, int] = {}
        self._spacing = spacing
        # When each key may next run. That is in the past for as long as it has some of its burst left.
        self._next_at: TTLCache[K, float] = TTLCache(10_000, (_BURST + 1) * spacing, clock.monotonic)

    def add(self, key: K, delay: float = 0) -> None:
        """Queue the key after `delay` seconds. Of several requests for one key, the earliest holds."""
        if not self.running or key in self._wanted:
            return
        due = self._clock.monotonic() + delay
        if key in self._timers:
            if delay > 0 and self._timers[key][0] <= due:
                return
            self._timers.pop(key)[1].cancel()
        if delay > 0:
            self._timers[key] = due, self._clock.call_later(max(delay, 0.01), lambda: self.add(key))
            return
        self._wanted.add(key)
        if key not in self._busy:
            self._make_ready(key)

    def _make_ready(self, key: K) -> None:
        now, ready = self._clock.monotonic(), self._ready
        at = max(self._next_at.get(key, -math.inf), now - (_BURST - 1) * self._spacing)
        if self._spacing:
            self._next_at[key] = at + self._spacing
        if at > now:
            self._clock.call_later(at - now, lambda: ready.put_nowait(key))
        else:
            ready.put_nowait(key)

    def wants(self, key: K) -> bool:
        """Return whether the key has been added since its last run began."""
        return key in self._wanted

    async def run(self, seed: Callable[[], None]) -> None:
        """Run the workers until cancelled. `seed` adds the keys that were missed while they did not run."""
        self.running = True
        try:
            async with asyncio.TaskGroup() as group:
                for _ in range(self._workers):
                    group.create_task(self._worker())
                seed()
        finally:
            self.running = False
            for _, timer in self._timers.values():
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
                again = retry_delay(error, 0.05 * 2 ** self._failures[key])
            self._busy.discard(key)
            if key in self._wanted:
                self._make_ready(key)
            elif again is not None:
                self.add(key, max(again, 0.01))
            await asyncio.sleep(0)  # Work that never waits would otherwise starve the webhooks.
