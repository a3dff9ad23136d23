"""Takes one watch's events to the Reflector, through a kopf handler if any of them may need a decision.

kopf spends several times as much CPU on an event as decoding and storing it take. So it is told of the events
that were read together only once, and its handler stores them all. Routine events are stored without it.
Every listener of the Store hears of every event, in order, whichever way it came.
"""

import asyncio
import contextlib
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable

import msgspec

from sidestep.model.base.record import Json
from sidestep.runtime.manager import report
from sidestep.runtime.pacing import Pacer
from sidestep.runtime.reflector import Reflector

# Seconds to wait for kopf to call the handler. It pauses its handling after an error of its own.
_HANDLED_WITHIN = 5.0
# Seconds between the bookmarks that tell kopf how far a busy watch has come.
_BOOKMARK_EVERY = 1.0

_decode = msgspec.json.Decoder(dict).decode


class Feed:
    """Feeds a Reflector from one of kopf's watches. `routine(body)` says that a state needs no handler.

    `trim` cuts from an event's JSON what the source's parser does not read.
    """

    def __init__(
        self,
        reflector: Reflector,
        routine: Callable[[Json], bool] = lambda body: False,
        *,
        trim: Callable[[bytes], bytes] = bytes,
    ) -> None:
        self._trim = trim
        self.reflector = reflector
        self._routine = routine
        self._pacer = Pacer()
        # The events that have been read and not stored yet.
        self._waiting: deque[bytes] = deque()
        self._handled = asyncio.Event()
        # The resourceVersion of the last event, if kopf has not been told of it.
        self._unreported = ""
        self._bookmark_at = 0.0

    def on_watch_opened(self) -> None:
        """Forget how far the last watch had come, since this one may follow a new listing."""
        self._unreported = ""

    async def take(self, lines: Iterable[bytes]) -> AsyncIterator[bytes]:
        """Store the events of one read, and yield the lines that kopf gets in their place."""
        self._waiting += lines
        await self._store(self._routine)
        if self._waiting:
            self._handled.clear()
            yield self._line("MODIFIED")
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_HANDLED_WITHIN):
                    await self._handled.wait()
            await self.store_waiting()
        if self._unreported and self.reflector.clock.monotonic() >= self._bookmark_at:
            yield self.bookmark()

    async def store_waiting(self) -> None:
        """Store the event that kopf has been told of, and those after it. The handlers call this."""
        await self._store(lambda body: True)
        self._handled.set()

    def bookmark(self) -> bytes:
        """Return a line that makes kopf resume after the events that it has not seen, if there are any."""
        return self._line("BOOKMARK") if self._unreported else b""

    async def _store(self, accepts: Callable[[Json], bool]) -> None:
        """Store the waiting events, up to the first whose object is not accepted."""
        waiting, pacer = self._waiting, self._pacer
        pacer.begin()
        while waiting:
            line = waiting.popleft()
            try:
                event = _decode(self._trim(line))
                kind, body = event["type"], event["object"]
                self._unreported = body["metadata"]["resourceVersion"]
                if kind in ("ADDED", "MODIFIED", "DELETED"):
                    if not accepts(body):
                        waiting.appendleft(line)
                        return
                    self.reflector.on_event(kind, body)
            except Exception as error:  # One bad object never stops the watch.
                report("watches", error)
            if pacer.due:
                await pacer.give_way()

    def _line(self, kind: str) -> bytes:
        """Return an event for kopf at the newest resourceVersion.

        kopf keeps a task and a memo for each UID that it sees, so all of a watch's events have the same one.
        """
        namespace = self.reflector.namespace
        meta = {"uid": f"watch/{namespace}", "namespace": namespace, "resourceVersion": self._unreported}
        self._unreported, self._bookmark_at = "", self.reflector.clock.monotonic() + _BOOKMARK_EVERY
        return msgspec.json.encode({"type": kind, "object": {"metadata": meta}}) + b"\n"
