"""Puts the operator together, starts it and stops it."""

import asyncio
import contextlib
import gc
import logging
import time

from sidestep.cluster import resources, sources
from sidestep.cluster.client import Client, connect
from sidestep.cluster.lease import Lease
from sidestep.cluster.metrics import LEADER, PAUSED
from sidestep.cluster.owners import Owners
from sidestep.cluster.pause import paused_until
from sidestep.cluster.writer import Writer
from sidestep.handlers import capacity, claims, quota, steering
from sidestep.handlers.options import Options
from sidestep.handlers.runtime import Loop, Runtime, every, supervised
from sidestep.handlers.servers import listening, serving_webhooks, status_app
from sidestep.handlers.watches import Watches
from sidestep.model.store import Store

log = logging.getLogger(__name__)

FEATURES = (steering.install, claims.install, capacity.install, quota.install)


async def run_operator(options: Options) -> None:
    # Decoding makes many short-lived containers and no cycles, so frequent collections find nothing.
    gc.set_threshold(50_000, 20, 100)
    async with connect(options.kubeconfig, options.context) as client, contextlib.AsyncExitStack() as stack:
        runtime = await _assemble(options, client)
        watches = Watches(runtime)
        status = status_app(stalled=watches.stalled, ready=runtime.synced.is_set)
        host = None if client.credentials.in_cluster else "127.0.0.1"
        await stack.enter_async_context(listening(status, host, options.status_port, "--status-port"))
        await stack.enter_async_context(serving_webhooks(runtime))
        stack.push_async_callback(runtime.lease.release)
        loops = asyncio.create_task(_run_loops(runtime))
        stack.push_async_callback(_cancel, loops)
        await watches.run()


async def _assemble(options: Options, client: Client) -> Runtime:
    await client.require(resources.DETOURS, resources.POLICIES)
    store, lease = Store(mode=options.mode), Lease(client, options.namespace, options.lease_duration)
    runtime = Runtime(
        options=options,
        client=client,
        store=store,
        owners=Owners(client),
        lease=lease,
        writer=Writer(client, lease, store),
        sources=[*sources.CORE, *await sources.dra_sources(client)],
    )

    async def read_pause() -> None:
        store.paused_until = await paused_until(client, options.namespace)

    await read_pause()
    LEADER.set_function(lambda: lease.held)
    PAUSED.set_function(lambda: store.paused_until > time.time())
    runtime.replica_loops.update(lease=lease.run, pause=every(1, read_pause), leader=lambda: _lead(runtime))
    runtime.leader_loops.update(events=runtime.writer.post_events)
    for install in FEATURES:
        await install(runtime)
    return runtime


async def _run_loops(runtime: Runtime) -> None:
    await runtime.synced.wait()
    log.info("Ready, with %d pods on %d nodes", len(runtime.store.pods), len(runtime.store.nodes))
    await _run_all(runtime.replica_loops)


async def _run_all(loops: dict[str, Loop]) -> None:
    async with asyncio.TaskGroup() as group:
        for name, loop in loops.items():
            group.create_task(supervised(name, loop))


async def _lead(runtime: Runtime) -> None:
    await runtime.lease.acquired()
    log.info("Leading as %s", runtime.lease.identity)
    loops = asyncio.create_task(_run_all(runtime.leader_loops))
    try:
        while runtime.lease.held:
            await asyncio.sleep(runtime.lease.poll)
        log.warning("No longer leading")
    finally:
        await _cancel(loops)


async def _cancel(task: asyncio.Task[None]) -> None:
    task.cancel()
    await asyncio.wait([task])
