"""The leader's loop for node health: it tells the Monitor what the Store shows, and runs its probes."""

import asyncio
import contextlib
from functools import partial
from typing import Protocol

from sidestep.evidence.quarantine import quarantine_mode
from sidestep.kube.resources import PODS, Resource
from sidestep.model.event import PodEvent
from sidestep.model.names import EXCLUSIONS
from sidestep.model.node import Node
from sidestep.model.nodehealth import NodeHealth
from sidestep.model.pod import Pod
from sidestep.model.record import Json
from sidestep.nodehealth.controller import events, metrics
from sidestep.nodehealth.controller.storage import Storage
from sidestep.nodehealth.core.accusations import Accusation, accusation_of, silence_of
from sidestep.nodehealth.core.controls import Request
from sidestep.nodehealth.core.monitor import Monitor
from sidestep.nodehealth.core.probes import Outcome
from sidestep.nodehealth.reader import ProbeRunner
from sidestep.runtime.manager import HasClient, HasClock, HasOptions, HasStore, HasWriter, every, supervised
from sidestep.runtime.writer import Writer

_TICK = 0.5
_SWEEP_EVERY = 5.0
_PRUNE_EVERY = 600.0
# After a decision the loop rests this many times as long as it took, which leaves time for the webhooks.
_REST_FACTOR = 4


class _Needs(HasOptions, HasClient, HasStore, HasWriter, HasClock, Protocol): ...


class _OperatorWrites:
    """Only the leader creates probes. Any replica may delete one, so that a lost Lease leaves none behind."""

    def __init__(self, writer: Writer) -> None:
        self._writer = writer

    async def create(self, resource: Resource, body: Json) -> Json:
        return await self._writer.create(resource, body)

    async def delete(self, pod: Pod, grace_period: int) -> None:
        await self._writer.delete(PODS, pod, any_replica=True, grace_period=grace_period, uid_only=True)


class NodeHealthController:
    def __init__(self, runtime: _Needs) -> None:
        self.storage = Storage(runtime)
        self._runtime = runtime
        self._store = runtime.store
        self._clock = runtime.clock
        # Set only while this replica leads and NodeHealth is served.
        self._monitor: Monitor | None = None
        self._wake = asyncio.Event()
        # The pods that have accused their node, each with whether a fault of the node would explain it.
        self._accusers: dict[str, bool] = {}
        # The bound pods in which nothing has started, and that have not been called silent yet.
        self._waiting: set[str] = set()
        self._store.pods.listen(self._pod_changed)
        self._store.events.listen(self._event_changed)
        self._store.nodes.listen(self._node_changed)
        self._store.node_health.listen(self._record_changed)
        runtime.writer.eviction_listeners.append(self._pod_evicted)

    async def run(self) -> None:
        runtime = self._runtime
        runner = ProbeRunner(
            runtime.client, _OperatorWrites(runtime.writer), runtime.options.namespace, "operator"
        )
        runner.may_have_leftovers = True  # An earlier leader may have been killed.

        async def sweep() -> None:
            if runner.may_have_leftovers:
                await runner.sweep(lambda pod: True)

        async with runner, asyncio.TaskGroup() as group:
            group.create_task(
                supervised("probes", every(_SWEEP_EVERY, sweep, clock=self._clock), clock=self._clock)
            )
            while True:
                if NodeHealth not in self._store.unserved:
                    await self._monitor_nodes(runner)
                await self._clock.sleep(1)

    async def _monitor_nodes(self, runner: ProbeRunner) -> None:
        """Run for as long as NodeHealth is served."""
        monitor = self._monitor = Monitor(self._store, self._clock.now())
        prune = every(_PRUNE_EVERY, partial(self.storage.prune, monitor), clock=self._clock)
        tasks = [
            asyncio.create_task(self.storage.run(monitor)),
            asyncio.create_task(supervised("node-health", prune, clock=self._clock)),
            asyncio.create_task(supervised("node-health", self._accuse_for_silence, clock=self._clock)),
        ]
        try:
            for pod in sorted(self._store.pods, key=lambda pod: pod.created_at):
                self._take(monitor, None, pod, replayed=True)
            while NodeHealth not in self._store.unserved:
                began = self._clock.monotonic()
                self._decide(monitor, runner)
                await self._clock.sleep(_REST_FACTOR * (self._clock.monotonic() - began))
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_TICK):
                        await self._wake.wait()
                self._wake.clear()
        finally:
            self._monitor = None
            self._accusers.clear()
            self._waiting.clear()
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    def _decide(self, monitor: Monitor, runner: ProbeRunner) -> None:
        now = self._clock.now()
        step = monitor.step(now)
        for request in step.probes:
            outcome = runner.start(request.probe, request.node, self._store.defaults)
            outcome.add_done_callback(partial(self._probe_ended, monitor, request))
        for change in step.changes:
            self.storage.changed(change)
            events.announce(self._runtime.writer, change, quarantine_mode(self._store, now))

    def _probe_ended(self, monitor: Monitor, request: Request, future: asyncio.Future[Outcome]) -> None:
        outcome, now = future.result(), self._clock.now()
        metrics.PROBES.labels(outcome.result).inc()
        metrics.PROBE_SECONDS.observe(now - request.started_at)
        monitor.probe_ended(request, outcome, now)
        self._wake.set()

    def _pod_changed(self, old: Pod | None, new: Pod | None) -> None:
        if self._monitor and new:
            self._take(self._monitor, old, new)
        elif old:
            self._accusers.pop(old.uid, None)
            self._waiting.discard(old.uid)

    def _take(self, monitor: Monitor, old: Pod | None, pod: Pod, *, replayed: bool = False) -> None:
        if EXCLUSIONS in pod.annotations and not (old and old.annotations is pod.annotations):
            monitor.pod_steered(pod, _excluded(pod) - _excluded(old), replayed=replayed)
        if not pod.waiting:
            self._waiting.discard(pod.uid)
        elif not (old and old.waiting):
            self._waiting.add(pod.uid)
        if pod.started_at and not (replayed or (old and old.started_at)):
            monitor.pod_started(pod, self._clock.now())
        # A Failed pod is evidence when it fails, and not for as long as it lies around.
        if not (old and old.finished):
            self._accuse(monitor, pod, accusation_of(pod, self._store), replayed=replayed)

    def _event_changed(self, old: PodEvent | None, new: PodEvent | None) -> None:
        pod = self._store.pods.get(new.pod_uid) if new else None
        if self._monitor and pod and pod.live:
            self._accuse(self._monitor, pod, accusation_of(pod, self._store))

    async def _accuse_for_silence(self) -> None:
        """Accuse the nodes of pods that have waited for `stuckAfter`. It is run once a second."""
        now = self._clock.now()
        oldest = now - self._store.defaults.stuck_after
        for pod in filter(None, map(self._store.pods.get, list(self._waiting))):
            if self._monitor and pod.bound_at <= oldest:
                self._waiting.discard(pod.uid)
                if pod.uid not in self._accusers:
                    self._accuse(self._monitor, pod, silence_of(pod, self._store, now))

    def _accuse(
        self, monitor: Monitor, pod: Pod, accusation: Accusation | None, *, replayed: bool = False
    ) -> None:
        """Pass on a pod's first accusation, and a second only if that one points at the node more plainly."""
        if accusation is None or self._accusers.get(pod.uid, -1) >= accusation.by_node_fault:
            return
        self._accusers[pod.uid] = accusation.by_node_fault
        metrics.ACCUSATIONS.inc(not (replayed or accusation.crashed))
        monitor.accuse(pod, accusation, self._clock.now(), replayed=replayed)
        self._wake.set()

    def _pod_evicted(self, pod: Pod) -> None:
        if self._monitor:
            self._monitor.pod_evicted(pod)

    def _node_changed(self, old: Node | None, new: Node | None) -> None:
        if self._monitor and new:
            self._monitor.node_changed(old, new, self._clock.now())

    def _record_changed(self, old: NodeHealth | None, new: NodeHealth | None) -> None:
        if self._monitor:
            self._monitor.record_changed(old, new, self._clock.now())
            if new and not (old and old.spec == new.spec):
                self._wake.set()
            if new:
                self.storage.check(new.name)


def _excluded(pod: Pod | None) -> set[str]:
    """Return the names of the NodeHealth records whose nodes the pod has been told to avoid."""
    return set(pod.exclusions.nodes) if pod else set()
