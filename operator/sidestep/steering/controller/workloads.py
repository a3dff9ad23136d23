"""The workload controller: decides for one workload, stores its Detour, and acts on its pods."""

import asyncio
import contextlib
import math
from collections.abc import Callable
from typing import Protocol

from cachetools import TTLCache
from msgspec.structs import replace

from sidestep.kube.client import ApiError, preconditions
from sidestep.kube.resources import DETOURS
from sidestep.kube.webhooks import Scope, covers
from sidestep.model.base.errors import SidestepError
from sidestep.model.base.names import OUR_GATES
from sidestep.model.cluster.node import Node
from sidestep.model.crds.detour import Detour, detour_status, dump_detour, parse_detour
from sidestep.model.crds.nodehealth import NodeHealth
from sidestep.model.crds.policy import Policy
from sidestep.model.pods.owner import JobBudget
from sidestep.model.pods.pod import Pod
from sidestep.runtime.manager import HasClient, HasClock, HasLease, HasOwners, HasStore, HasWriter, report
from sidestep.runtime.queue import WorkQueue
from sidestep.steering.controller import events
from sidestep.steering.controller.actions import Actions
from sidestep.steering.controller.pods import RECHECK
from sidestep.steering.controller.probe_wait import POLL, ProbeWait
from sidestep.steering.core.cache import DetourCache, Key, WorkloadKey, content, key_of, outline
from sidestep.steering.core.evictions import STUCK
from sidestep.steering.core.faults import weigh
from sidestep.steering.core.plan import Plan, decide
from sidestep.steering.core.quarantines import changes_steering, may_steer
from sidestep.steering.core.ready_history import ReadyHistory
from sidestep.steering.core.reasons import Block, BlockReason
from sidestep.steering.core.recent_failures import KEEP_FOR, RecentFailedPods
from sidestep.steering.core.records import REPLACED_WITHIN, has_stuck_pod, losses
from sidestep.steering.core.snapshot import Member, Snapshot
from sidestep.steering.core.stranded import Release
from sidestep.steering.reader import annotation_room, brake_in, members_of, relatives

_PATCHES_AT_ONCE = 8
# Seconds between the decisions for a workload whose pods fail without a pause. Reviews wait for each.
_SPACING = 0.1


class _Runtime(HasClient, HasClock, HasLease, HasOwners, HasStore, HasWriter, Protocol):
    """The parts of the Runtime that this module uses."""


class WorkloadController:
    """The leader's reconcile loop. Its queue holds workloads, and `core.plan.decide` makes the decisions."""

    def __init__(
        self,
        runtime: _Runtime,
        detour_cache: DetourCache,
        failures: RecentFailedPods,
        actions: Actions,
        release: Callable[[Release], None],
    ) -> None:
        self.queue: WorkQueue[Key] = WorkQueue(
            "steering", self._reconcile, workers=8, spacing=_SPACING, clock=runtime.clock
        )
        self.webhook_scope: Scope = ()
        self.retry_scope: Scope = ()
        self._clock = runtime.clock
        self._started_at = runtime.clock.now()
        self._runtime = runtime
        self._store = runtime.store
        self._cache = detour_cache
        self._failures = failures
        self._actions = actions
        self._release = release
        self._storage = Storage(runtime, detour_cache)
        # The UIDs of each workload's known pods. Its other pods are found as their siblings.
        self._known_pods: dict[Key, set[str]] = {}
        # The failures that are counted in a workload's draft. If that is discarded, they count again.
        self._drafted: dict[Key, set[str]] = {}
        # Pods whose failure is in the events and metrics already, each with the time of the last clearing.
        self._reported: TTLCache[tuple[str, float], bool] = TTLCache(
            maxsize=10_000, ttl=KEEP_FOR, timer=runtime.clock.monotonic
        )
        # The time of each workload's last eviction, until that has been stored.
        self._evicted_at: dict[Key, float] = {}
        self._annotation_room: TTLCache[str, int] = TTLCache(
            maxsize=10_000, ttl=600, timer=runtime.clock.monotonic
        )
        self._brakes: TTLCache[str, Block | None] = TTLCache(
            maxsize=10_000, ttl=1, timer=runtime.clock.monotonic
        )
        self._probe_wait = ProbeWait(runtime.store, runtime.clock)
        self._released_at = 0.0
        # The time of the last eviction from a quarantined node, of each workload with no record to keep it.
        self._unrecorded_eviction: TTLCache[Key, float] = TTLCache(
            maxsize=10_000, ttl=REPLACED_WITHIN, timer=runtime.clock.monotonic
        )
        self._store.node_health.listen(self._health_changed)
        self._store.policies.listen(self._policy_changed)
        self._ready = ReadyHistory()
        self._store.pods.listen(self._pod_changed)
        self._store.detours.listen(self._detour_changed)
        self._store.nodes.listen(self._node_changed)

    def add(self, key: Key, pod_uid: str) -> None:
        """Queue a workload because of one of its pods."""
        key = WorkloadKey(key)
        self._known_pods.setdefault(key, set()).add(pod_uid)
        self.queue.add(key)

    def look_at_all(self) -> None:
        """Queue every workload that has a Detour, as is needed on becoming the leader."""
        self._known_pods.clear()
        self._drafted.clear()
        for detour in self._store.detours:
            # Wait for the pod controller to find its pods, or a stuck pod's record might expire.
            self.queue.add(key_of(detour), 1)

    def _pod_changed(self, old: Pod | None, new: Pod | None) -> None:
        if old and old.ready_since:
            self._ready.pod_changed(old, new, self._clock.now(), self._store.defaults.stuck_after)

    def _detour_changed(self, old: Detour | None, new: Detour | None) -> None:
        if detour := new or old:
            self.queue.add(key_of(detour))

    def _health_changed(self, old: NodeHealth | None, new: NodeHealth | None) -> None:
        if changes_steering(old, None) and changes_steering(old, new):
            self._released_at = self._clock.now()
        if new:
            # A probe that passes may end a back-off, and a verdict takes over from a persistent record.
            whole_domain = new.spec.domain and changes_steering(old, new)
            for detour in self._store.detours if whole_domain else self._store.detours_by_node[new.name]:
                if detour.backoffs or any(record.persistent for record in detour.nodes):
                    self.queue.add(key_of(detour))

    def _policy_changed(self, old: Policy | None, new: Policy | None) -> None:
        has_records = self._store.quarantine_records[True] or self._store.health_by_program.keys()
        if has_records and not (old and new and old.settings == new.settings):
            self._released_at = self._clock.now()

    def _node_changed(self, old: Node | None, new: Node | None) -> None:
        if old and not new:
            for detour in self._store.detours_by_node[old.name]:
                self.queue.add(key_of(detour))

    async def _reconcile(self, key: Key) -> float | None:
        """Decide and act for one workload. Return the seconds until the next run, or None."""
        members, failures = await self._read_pods(key)
        has_pods = any(m.pod.live for m in members)
        job = None if has_pods else await self._read_job(key)
        # Not read before the first record is stored, which must not wait for anything.
        stored_detour = self._cache.stored(key)
        pods = [m.pod for m in (*members, *failures)] if stored_detour and stored_detour.nodes else []
        if not pods and may_steer(self._store):
            pods = [m.pod for m in members if _may_need_exclusions(m, self._clock.now())]
        room = await annotation_room(self._runtime.client, pods, self._annotation_room)
        snapshot, now = self._snapshot(key, members, failures), self._clock.now()
        weighed = weigh(snapshot, now)
        events.only_reported(self._runtime.writer, weighed, now)
        if has_stuck_pod(weighed, now):
            brake = await self._namespace_brake(key[0])
            snapshot, now = replace(self._snapshot(key, members, failures), brake=brake), self._clock.now()
        plan = decide(replace(snapshot, finished=bool(job and job.finished), annotation_room=room), now)
        self._report(key, snapshot, plan)
        for release in plan.releases:
            self._release(release)
        self._drafted.setdefault(key, set()).update(plan.settled)
        held = not self._cache.stored(key) and self._probe_wait.holds(key, snapshot, plan)
        try:
            if held:
                self._cache.draft(plan.detour)
            stored = not held and await self._save(key, plan.detour)
        finally:
            await self._adjust(plan)  # Gates lift even where a Detour cannot be stored.
        await self._evict(plan, key)

        waits = [plan.wake_at - self._clock.now(), math.inf if stored else POLL if held else COALESCE]
        # Annotations and a Job's status are not watched, so look again while a change to them would matter.
        if (
            (has_pods and (plan.detour.nodes or plan.detour.backoffs))
            or (job and not job.suspended and not plan.detour.empty)
            or plan.adjustments
            or len(plan.settled) < len(snapshot.failures)
        ):
            waits.append(RECHECK)
        if plan.due(self._clock.now()):
            waits.append(1)
        if math.isfinite(min(waits)):
            return min(waits)
        if not self.queue.wants(key):
            self._known_pods.pop(key, None)
        return None

    def _report(self, key: Key, snapshot: Snapshot, plan: Plan) -> None:
        """Report the plan's losses and events. A failure that is only counted again gets no second event."""
        for loss in losses([m.pod for m in plan.counted], plan.detour):
            for listener in self._runtime.writer.loss_listeners:
                listener(loss)
        cleared_at = self._cache.cleared_at(key)
        reported = {m.pod.uid for m in plan.counted if (m.pod.uid, cleared_at) in self._reported}
        self._reported.update({(m.pod.uid, cleared_at): True for m in plan.counted})
        events.plan(self._runtime.writer, snapshot, plan, reported=reported)

    async def _save(self, key: Key, detour: Detour) -> bool:
        """Save the Detour, and drop the failures that it counts only once it is stored."""
        if stored := await self._storage.save(detour):
            self._evicted_at.pop(key, None)
            for uid in self._drafted.pop(key, ()):
                self._failures.settle(uid)
        return stored

    async def _read_pods(self, key: Key) -> tuple[list[Member], list[Member]]:
        """Return the workload's pods, and those that have just failed, each with its owners and evidence."""
        owners, (namespace, workload), now = self._runtime.owners, key, self._clock.now()
        self._failures.expire(now)
        known = self._known_pods.get(key, set())
        failed = {uid: failure for uid in known if (failure := self._failures.get(uid))}
        alive = [pod for uid in known if (pod := self._store.pods.get(uid)) and pod.phase != "Failed"]
        known.intersection_update([*failed, *(pod.uid for pod in alive)])
        failed_pods = [failure.pod for failure in sorted(failed.values(), key=lambda failure: failure.at)]
        pods = relatives(self._store, namespace, workload, [*failed_pods, *alive])
        # A pod that was deleted while stuck is remembered as it was then, and is no longer a member.
        pods = [pod for pod in pods if not (pod.live and pod.uid in failed)]
        members = await members_of(pods, owners, self._store, now)
        failures = await members_of(failed_pods, owners, self._store, now)
        members = [m for m in members if m.workload.belongs_to(workload)]
        known.update(m.pod.uid for m in members if m.pod.live)
        return members, [m for m in failures if m.workload.belongs_to(workload)]

    async def _read_job(self, key: Key) -> JobBudget | None:
        """Return the workload's state if it is a Job with a Detour. A CronJob's Detour outlives its Jobs."""
        namespace, workload = key
        if not workload.is_a("batch", "Job") or self._cache.latest(key).empty:
            return None
        return (await self._runtime.owners.owner(namespace, workload)).job

    def _snapshot(self, key: Key, members: list[Member], failures: list[Member]) -> Snapshot:
        """Build the input of the decision.

        Await nothing between this and saving the plan, or a Detour that is cleared meanwhile would come back.
        """
        cleared_at, detour = self._cache.cleared_at(key), self._cache.latest(key)
        if not self._cache.has_draft(key):
            self._drafted.pop(key, None)
        drafted = [m for m in failures if m.pod.uid in self._drafted.get(key, ())]
        if self._unrecorded_eviction.get(key, 0.0) > detour.last_eviction_at:
            detour = replace(detour, last_eviction_at=self._unrecorded_eviction.get(key, 0.0))
        failures = [m for m in failures if m.pod.uid not in self._drafted.get(key, ())]
        if detour.nodes and key in self._evicted_at:
            detour = replace(detour, last_eviction_at=self._evicted_at[key])
        return Snapshot(
            store=self._store,
            detour=detour,
            members=members,
            failures=[m for m in failures if (f := self._failures.get(m.pod.uid)) and f.at > cleared_at],
            horizon=max(cleared_at, self._runtime.lease.previous_renewal, self._started_at),
            known_since=max(self._cache.forgot_at(key), self._started_at),
            stored_at=self._cache.stored_at(key),
            webhook=covers(self.webhook_scope, key[0], self._store),
            retry_webhook=covers(self.retry_scope, key[0], self._store),
            evicted=self._actions.evicted,
            refused=self._actions.refused,
            drafted=drafted,
            released_at=self._released_at,
            ready_before=self._ready.nodes,
        )

    async def _namespace_brake(self, namespace: str) -> Block | None:
        """Return the namespace's brake, if it is on. Its workloads share one answer for a second."""
        with contextlib.suppress(KeyError):
            return self._brakes[namespace]
        try:
            brake = await brake_in(namespace, self._runtime.owners, self._store, self._clock.now())
        except ApiError as error:
            text = f"the namespace's other pods could not be checked: {error}"
            brake = Block(BlockReason.BRAKE_UNKNOWN, text)
        self._brakes[namespace] = brake
        return brake

    async def _adjust(self, plan: Plan) -> None:
        """Patch the plan's gated pods, a few at a time. One pod's failure does not stop the others."""
        for start in range(0, len(plan.adjustments), _PATCHES_AT_ONCE):
            batch = plan.adjustments[start : start + _PATCHES_AT_ONCE]
            results = await asyncio.gather(*(self._actions.adjust(a) for a in batch), return_exceptions=True)
            for result in results:
                if isinstance(result, SidestepError):
                    report("steering", result)
                elif result:
                    raise result

    async def _evict(self, plan: Plan, key: Key) -> None:
        """Evict the pods that are due, and note the time in the Detour."""
        evicted = False
        for eviction in plan.due(self._clock.now()):
            if await self._actions.evict(eviction):
                events.evicted(self._runtime.writer, eviction)
                evicted = True
                if eviction.cause is STUCK and not plan.detour.nodes:
                    self._unrecorded_eviction[key] = round(self._clock.now(), 3)
        if evicted and (detour := self._cache.latest(key)).nodes:
            self._evicted_at[key] = round(self._clock.now(), 3)
            await self._save(key, replace(detour, last_eviction_at=self._evicted_at[key]))


def _may_need_exclusions(found: Member, now: float) -> bool:
    """Check whether the pod is due for eviction, or behind a gate that is not ours to lift."""
    pod, _, evidence, _ = found
    return bool(set(pod.gates) - OUR_GATES or (evidence and evidence.stuck and evidence.due <= now))


# Seconds between writes of changes that do not affect steering, such as a count of failures.
COALESCE = 2.0


class Storage:
    """Creates, patches and deletes Detours, and batches changes that are not urgent."""

    def __init__(self, runtime: _Runtime, detour_cache: DetourCache) -> None:
        self._runtime = runtime
        self._cache = detour_cache
        self._just_written: TTLCache[Key, bool] = TTLCache(
            maxsize=10_000, ttl=COALESCE, timer=runtime.clock.monotonic
        )

    async def save(self, detour: Detour) -> bool:
        """Store the Detour, or return False if the write is put off. This replica steers by it at once."""
        key = key_of(detour)
        stored = self._cache.stored(key)
        if (stored is None) if detour.empty else (stored and content(stored) == content(detour)):
            self._cache.discard(key)
            return True
        self._cache.draft(detour)
        if (
            stored
            and not detour.empty
            and key in self._just_written
            and not _must_store_now(stored, detour, self._runtime.clock.now())
        ):
            return False
        self._just_written[key] = True
        try:
            await self._write(detour, stored)
        except ApiError as error:
            # It was cleared or changed, or its namespace is terminating. Other errors keep the draft.
            if error.status in (403, 404, 409):
                self._cache.discard(key)
            raise
        return True

    async def _write(self, detour: Detour, stored: Detour | None) -> None:
        writer, table = self._runtime.writer, self._runtime.store.detours
        if stored is None:
            table.put(parse_detour(await writer.create(DETOURS, dump_detour(detour))))
        elif detour.empty:
            await writer.delete(DETOURS, stored)
            table.remove(stored.uid)
        else:
            patch = {"metadata": preconditions(stored), "status": detour_status(detour)}
            table.put(parse_detour(await writer.patch(DETOURS, stored.namespace, stored.name, patch)))


def _must_store_now(stored: Detour, detour: Detour, now: float) -> bool:
    """Check whether other replicas need this change now, or the stored records are about to expire."""
    soon = now + 2 * COALESCE
    return outline(stored) != outline(detour) or any(record.expires_at < soon for record in stored.nodes)
