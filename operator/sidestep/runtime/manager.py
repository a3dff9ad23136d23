"""What a feature is given, and how it adds its watches, loops and webhooks."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Protocol

from sidestep.kube.client import ApiError, Client
from sidestep.kube.clock import SYSTEM_CLOCK, Clock
from sidestep.kube.lease import Lease
from sidestep.kube.owners import Owners
from sidestep.kube.sources import Source
from sidestep.model.store import Store
from sidestep.runtime.admission import Reviewer
from sidestep.runtime.metrics import ERRORS
from sidestep.runtime.options import Options
from sidestep.runtime.writer import Writer, WriteSkipped

log = logging.getLogger(__name__)

Loop = Callable[[], Awaitable[None]]


@dataclass(kw_only=True)
class Runtime:
    """Each feature has an `async def install(runtime)` that appends to the last four fields."""

    options: Options
    client: Client
    store: Store
    owners: Owners
    lease: Lease
    writer: Writer
    clock: Clock = SYSTEM_CLOCK
    # Set once the Store is complete. Loops start and webhooks decide only after that.
    synced: asyncio.Event = field(default_factory=asyncio.Event)

    sources: list[Source] = field(default_factory=list)
    # By name. Each runs for ever, and is restarted if it fails.
    replica_loops: dict[str, Loop] = field(default_factory=dict)
    # The same, but started on winning the Lease and cancelled on losing it.
    leader_loops: dict[str, Loop] = field(default_factory=dict)
    # By URL path.
    webhooks: dict[str, Reviewer] = field(default_factory=dict)


# A controller combines these into a Protocol of the parts of the Runtime that it uses.


class HasOptions(Protocol):
    options: Options


class HasClient(Protocol):
    client: Client


class HasStore(Protocol):
    store: Store


class HasOwners(Protocol):
    owners: Owners


class HasLease(Protocol):
    lease: Lease


class HasWriter(Protocol):
    writer: Writer


class HasClock(Protocol):
    clock: Clock


class HasSynced(Protocol):
    synced: asyncio.Event


def report(loop: str, error: Exception) -> None:
    """Logs a failure that the operator survives. Lost races are routine."""
    if isinstance(error, WriteSkipped) or (isinstance(error, ApiError) and error.overtaken):
        log.debug("%s: %s", loop, error)
        return
    ERRORS.labels(loop).inc()
    log.warning("%s: %s", loop, error, exc_info=None if isinstance(error, ApiError) else error)


async def supervised(name: str, loop: Loop) -> None:
    while True:
        try:
            await loop()
        except Exception as error:
            report(name, error)
        await asyncio.sleep(1)


def every(seconds: float, step: Loop) -> Loop:
    async def loop() -> None:
        while True:
            await step()
            await asyncio.sleep(seconds)

    return loop
