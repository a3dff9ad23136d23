"""A fake clock: an event loop whose time jumps to the next timer whenever every task is waiting."""

import asyncio
import selectors

from sidestep.kube.clock import Clock

START = 1_800_000_000.0


class FakeClock(Clock):
    """`clock.run(coroutine)` runs it in simulated time, so `await clock.sleep(3600)` returns at once."""

    def __init__(self):
        self.elapsed = 0.0

    def now(self):
        return START + self.elapsed

    def monotonic(self):
        return self.elapsed

    def run(self, coroutine):
        clock = self

        class Selector(selectors.DefaultSelector):
            def select(self, timeout=None):
                assert timeout is not None, "every task waits, and no timer is set"
                clock.elapsed += timeout
                return super().select(0)

        class Loop(asyncio.SelectorEventLoop):
            def time(self):
                return clock.elapsed

        with asyncio.Runner(loop_factory=lambda: Loop(Selector())) as runner:
            return runner.run(coroutine)
