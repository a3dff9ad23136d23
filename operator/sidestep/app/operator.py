"""Starts and stops the operator: builds the Runtime, installs the features, and runs watches and loops.

It also tunes the garbage collector and the allocator, which keeps the process small on a large cluster.
"""

import asyncio
import contextlib
import ctypes
import gc
import logging
import signal
import sys
from importlib.metadata import version
from typing import Any

from sidestep.app import annotation_warnings, handlers
from sidestep.capacity import controller as capacity
from sidestep.claims import controller as claims
from sidestep.history import controller as history
from sidestep.history.reader import INCIDENT_HISTORIES
from sidestep.kube import crds, resources, sources
from sidestep.kube.client import Client, connect
from sidestep.kube.clock import SYSTEM_CLOCK, Clock, ClusterClock, skew_of
from sidestep.kube.lease import Lease
from sidestep.kube.owners import Owners
from sidestep.kube.pause import paused_until
from sidestep.model.base.errors import SidestepError
from sidestep.model.cluster.claim import Claim
from sidestep.model.store.outages import Outages
from sidestep.model.store.store import Store
from sidestep.nodehealth import controller as nodehealth
from sidestep.quota import controller as quota
from sidestep.runtime.manager import Loop, Runtime, every, supervised
from sidestep.runtime.metrics import (
    BLIND,
    BUILD,
    CLOCK_SKEW,
    LEADER,
    LEADER_SEEN,
    PAUSED,
    READY,
    WATCHES_STALLED,
    start_at_zero,
)
from sidestep.runtime.options import Options
from sidestep.runtime.outages import OutageLogFilter, PodWatchCheck, track_outages
from sidestep.runtime.reachability import Reachability
from sidestep.runtime.servers import listening, status_app
from sidestep.runtime.watches import Watches
from sidestep.runtime.webhook_server import WebhookServer
from sidestep.runtime.writer import Writer
from sidestep.steering import controller as steering

log = logging.getLogger(__name__)

FEATURES = (
    steering.install,
    nodehealth.install,
    history.install,
    claims.install,
    capacity.install,
    quota.install,
    annotation_warnings.install,
)
_TRIM_SECONDS = 10


def while_listing() -> None:
    """Make garbage collections rare during start-up. Listing makes no cycles, so they would find nothing."""
    gc.set_threshold(50_000, 20, 100)


async def keep_small(*, clock: Clock = SYSTEM_CLOCK) -> None:
    """Keep returning freed memory to the system. Start this once the Store is complete."""
    # kopf leaves a cycle with each call of a handler. Freezing keeps collecting them cheap.
    gc.freeze()
    gc.set_threshold(5_000, 10, 10)
    # TLS buffers of 256 KiB come and go between small objects, and glibc keeps the holes until it is asked.
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None
    while True:
        await clock.sleep(_TRIM_SECONDS)
        if trim:
            trim(ctypes.c_size_t(0))


async def run_operator(options: Options, *, clock: Clock = SYSTEM_CLOCK) -> None:
    """Run the operator until SIGTERM or SIGINT."""
    while_listing()
    clock = ClusterClock(clock)
    stop = asyncio.Event()
    # As PID 1 of a container, a process ignores the signals that it has no handler for.
    _stop_on_signals(stop)
    async with connect(
        options.kubeconfig, options.context, impersonate=options.impersonate, clock=clock, retry_writes=False
    ) as client:
        runtime = await _assemble(options, client)
        watches = Watches(runtime, subscribe=handlers.subscribe)
        webhooks = WebhookServer(runtime, stopping=stop)
        reachability = Reachability(clock)
        if client.credentials.in_cluster:
            runtime.replica_loops["reachability"] = lambda: reachability.run(client.credentials)
            # An old connection could keep the Lease for a replica that can do little else.
            runtime.lease.abstains = lambda: reachability.cut_off

        def ready() -> bool:
            return runtime.synced.is_set() and webhooks.ready and not (stop.is_set() or reachability.cut_off)

        READY.set_function(ready)
        WATCHES_STALLED.set_function(lambda: len(watches.stalled()))
        status = status_app(stalled=watches.stalled, ready=ready)
        host = None if client.credentials.in_cluster else "127.0.0.1"
        async with listening(status, host, options.status_port, "--status-port"):
            await _serve(runtime, watches, webhooks, stop)


async def _serve(runtime: Runtime, watches: Watches, webhooks: WebhookServer, stop: asyncio.Event) -> None:
    """Run until `stop`. Then end the writes, the Lease, the webhooks, and last the watches that they need."""
    async with contextlib.AsyncExitStack() as last, webhooks.serving():
        stopped = asyncio.create_task(stop.wait())
        loops = asyncio.create_task(_run_loops(runtime))
        watching = asyncio.create_task(watches.run(started=lambda: _stop_on_signals(stop)))
        last.push_async_callback(_cancel, watching)
        watching.add_done_callback(watches.on_end)
        ends: list[asyncio.Future[Any]] = [stopped, watches.failure]
        await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
        log.info("Stopping")
        await _cancel(loops)
        await runtime.lease.release()
        if watches.failure.done():
            raise SidestepError(f"the watches have stopped: {watches.failure.result()!r}")
        delay = runtime.clock.sleep(runtime.options.shutdown_delay)
        await asyncio.gather(delay, *(step() for step in runtime.on_stop))


def _stop_on_signals(stop: asyncio.Event) -> None:
    with contextlib.suppress(NotImplementedError):  # asyncio has no signal handlers on Windows.
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)


async def _assemble(options: Options, client: Client) -> Runtime:
    await crds.require_current(client, optional=INCIDENT_HISTORIES.plural)
    if not await client.get(resources.NAMESPACES, "", options.namespace):
        raise SidestepError(
            f"Sidestep's own namespace {options.namespace} does not exist; create it, or set --namespace"
        )
    store, lease = (
        Store(mode=options.mode, partial=options.filtered),
        Lease(client, options.namespace, options.lease_duration, options),
    )
    store.outages = Outages(client.clock.now)
    for handler in logging.getLogger().handlers:
        handler.addFilter(OutageLogFilter(lease, client.clock))
    runtime = Runtime(
        options=options,
        client=client,
        store=store,
        owners=Owners(client),
        lease=lease,
        writer=Writer(client, lease, store),
        clock=client.clock,
        sources=[*sources.CORE, *await sources.dra_sources(client)],
    )

    async def read_pause() -> None:
        store.paused_until = await paused_until(client, options.namespace)

    await read_pause()
    BUILD.labels(version("sidestep")).set(1)
    LEADER.set_function(lambda: lease.held)
    LEADER_SEEN.set_function(lambda: lease.leader_scope is not None)
    CLOCK_SKEW.set_function(lambda: skew_of(client.clock))
    BLIND.set_function(lambda: store.outages.under_way)
    PAUSED.set_function(lambda: store.paused_until > client.clock.now())
    pod_watch = PodWatchCheck(runtime)
    runtime.replica_loops["pod-watch"] = pod_watch.run
    runtime.replica_loops.update(
        heap=lambda: keep_small(clock=client.clock),
        lease=lease.run,
        outages=lambda: track_outages(runtime, pod_watch),
        pause=every(1, read_pause, clock=client.clock),
        leader=lambda: _lead(runtime),
    )
    runtime.leader_loops.update(events=runtime.writer.post_events)
    for install in FEATURES:
        await install(runtime)
    start_at_zero(
        loops=[*runtime.replica_loops, *runtime.leader_loops],
        webhooks=[path[1:] for path in runtime.webhooks],
    )
    return runtime


async def _run_loops(runtime: Runtime) -> None:
    await runtime.synced.wait()
    log.info("Ready, with %d pods on %d nodes", len(runtime.store.pods), len(runtime.store.nodes))
    dra = next((source.resource for source in runtime.sources if source.kind is Claim), None)
    log.info("Watching %s", f"the ResourceClaims of {dra.api_version}" if dra else "no ResourceClaims")
    await _run_all(runtime.replica_loops, runtime.clock)


async def _run_all(loops: dict[str, Loop], clock: Clock) -> None:
    async with asyncio.TaskGroup() as group:
        for name, loop in loops.items():
            group.create_task(supervised(name, loop, clock=clock))


async def _lead(runtime: Runtime) -> None:
    """Wait for the Lease, and run the leader's loops for as long as it is held."""
    await runtime.lease.acquired()
    log.info("Leading as %s", runtime.lease.identity)
    loops = asyncio.create_task(_run_all(runtime.leader_loops, runtime.clock))
    try:
        while runtime.lease.held:
            await runtime.clock.sleep(runtime.lease.poll)
        log.warning("No longer leading")
    finally:
        await _cancel(loops)


async def _cancel(task: asyncio.Task[None]) -> None:
    """Cancel the task until it ends, since a watch that kopf is ending can swallow a cancellation."""
    while task.cancel():
        await asyncio.wait([task], timeout=2)
