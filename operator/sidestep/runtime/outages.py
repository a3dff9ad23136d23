"""Notices outages of the API server and of our watches, tells the Store, and keeps the log short in them."""

import logging
import math
from typing import Protocol

from sidestep.kube.clock import Clock
from sidestep.kube.lease import Lease
from sidestep.model.claim import Claim
from sidestep.model.event import PodEvent
from sidestep.model.node import Node
from sidestep.model.pod import Pod
from sidestep.runtime.manager import HasClock, HasLease, HasMirrors, HasStore

# The kinds whose lack of change can make a deadline pass.
_TIMED_KINDS = (Pod, PodEvent, Node, Claim)
_INTERVAL = 0.25
_REPEATS_AFTER = 60.0


class _Runtime(HasClock, HasLease, HasMirrors, HasStore, Protocol):
    """The parts of the Runtime that this module uses."""


async def track_outages(runtime: _Runtime) -> None:
    """Keep `store.outages` current until cancelled. Followers do so too, for when they take over.

    A watch whose packets are dropped seems open for a minute. The Lease shows that within seconds, and also
    an API server that answers reads but can store no kubelet's report.
    """
    clock, outages = runtime.clock, runtime.store.outages
    mirrors = [mirror for mirror in runtime.mirrors if mirror.source.kind in _TIMED_KINDS]
    while True:
        contact = runtime.lease.contact
        opened = [mirror.connected_since for mirror in mirrors if not mirror.unserved]
        if contact is None or None in opened:
            outages.on_contact_lost()
        else:
            offset, since = clock.now() - clock.monotonic(), max([contact.since, *filter(None, opened)])
            outages.on_contact(since + offset, contact.last + offset, trusted_until=contact.expires + offset)
        await clock.sleep(_INTERVAL)


class OutageLogFilter(logging.Filter):
    """While the API server is away, lets each line of code warn once a minute. Every loop fails then."""

    def __init__(self, lease: Lease, clock: Clock) -> None:
        super().__init__()
        self._lease = lease
        self._clock = clock
        self._logged_at: dict[tuple[str, int], float] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        if not self._lease.server_away:
            self._logged_at.clear()
        elif record.levelno >= logging.WARNING and not record.exc_info:
            source, now = (record.pathname, record.lineno), self._clock.monotonic()
            if now - self._logged_at.get(source, -math.inf) < _REPEATS_AFTER:
                return False
            self._logged_at[source] = now
        return True
