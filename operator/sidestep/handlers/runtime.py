"""What a feature is given, and how it adds its watches, loops and webhooks."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from sidestep.cluster.client import ApiError, Client
from sidestep.cluster.lease import Lease
from sidestep.cluster.metrics import ERRORS
from sidestep.cluster.owners import Owners
from sidestep.cluster.sources import Source
from sidestep.cluster.writer import Withheld, Writer
from sidestep.handlers.admission import Reviewer
from sidestep.handlers.options import Options
from sidestep.model.store import Store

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
    # Set once the Store is complete. Loops start and webhooks decide only after that.
    synced: asyncio.Event = field(default_factory=asyncio.Event)

    sources: list[Source] = field(default_factory=list)
    # By name. Each runs for ever, and is restarted if it fails.
    replica_loops: dict[str, Loop] = field(default_factory=dict)
    # The same, but started on winning the Lease and cancelled on losing it.
    leader_loops: dict[str, Loop] = field(default_factory=dict)
    # By URL path.
    webhooks: dict[str, Reviewer] = field(default_factory=dict)


def report(loop: str, error: Exception) -> None:
    """Logs a failure that the operator survives. Lost races are routine."""
    if isinstance(error, Withheld) or (isinstance(error, ApiError) and error.overtaken):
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
