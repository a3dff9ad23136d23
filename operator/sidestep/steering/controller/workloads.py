"""The leader's loop over workloads: gather a snapshot, decide, store, act."""

import asyncio
import math
import time

from cachetools import TTLCache
from msgspec.structs import replace

from sidestep.evidence.failures import Failures
from sidestep.kube.client import ApiError, preconditions
from sidestep.kube.resources import DETOURS
from sidestep.kube.webhooks import Scope, covers
from sidestep.model.detour import Detour, detour_status, dump_detour, parse_detour
from sidestep.model.errors import SidestepError
from sidestep.model.node import Node
from sidestep.runtime.manager import Runtime, report
from sidestep.runtime.queue import WorkQueue
from sidestep.steering.controller import events
from sidestep.steering.controller.actions import Actions
from sidestep.steering.controller.pods import RECHECK
from sidestep.steering.core.cache import DetourCache, Key, content, outline
from sidestep.steering.core.evictions import STUCK
from sidestep.steering.core.plan import Plan, decide
from sidestep.steering.core.reasons import Block
from sidestep.steering.core.snapshot import Snapshot
from sidestep.steering.reader import brake_in, members_of, relatives

_PATCHES_AT_ONCE = 8


class WorkloadController:
    def __init__(self, runtime: Runtime, memory: DetourCache, failures: Failures, actions: Actions) -> None:
        self.queue: WorkQueue[Key] = WorkQueue("steering", self._reconcile, workers=8)
        self.webhook_scope: Scope = ()
        self._started_at = time.time()
        self._runtime = runtime
        self._store = runtime.store
        self._memory = memory
        self._failures = failures
        self._actions = actions
        self._storage = Storage(runtime, memory)
        # The pods that triage has found for each workload; the rest are their siblings.
        self._seeds: dict[Key, set[str]] = {}
        self._brakes: TTLCache[str, Block | None] = TTLCache(maxsize=10_000, ttl=1)
        self._store.detours.listen(self._detour_changed)
        self._store.nodes.listen(self._node_changed)

    def add(self, key: Key, pod_uid: str) -> None:
        self._seeds.setdefault(key, set()).add(pod_uid)
        self.queue.add(key)

    def look_at_all(self) -> None:
        self._seeds.clear()
        for detour in self._store.detours:
            # Triage gets a moment to find its pods, or a stuck one would not keep its record alive.
            self.queue.add((detour.namespace, detour.workload), 1)

    def _detour_changed(self, old: Detour | None, new: Detour | None) -> None:
        if detour := new or old:
            self.queue.add((detour.namespace, detour.workload))

    def _node_changed(self, old: Node | None, new: Node | None) -> None:
        if old and not new:
            for detour in self._store.detours_by_node[old.name]:
                self.queue.add((detour.namespace, detour.workload))

    async def _reconcile(self, key: Key) -> float | None:
        snapshot = await self._snapshot(key)
        plan = decide(snapshot, time.time())
        if any(eviction.cause == STUCK for eviction in plan.evictions):
            snapshot = await self._with_brake(snapshot, key)
            plan = decide(snapshot, time.time())
        for uid in plan.settled:
            self._failures.settle(uid)
        events.plan(self._runtime.writer, snapshot, plan)
        try:
            stored = await self._storage.save(plan.detour)
        finally:
            await self._adjust(plan)  # Gates lift even where a Detour cannot be stored.
        await self._evict(plan, key)

        waits = [plan.wake_at - time.time(), math.inf if stored else COALESCE]
        if (
            plan.detour.nodes
            or plan.detour.backoffs
            or plan.adjustments
            or len(plan.settled) < len(snapshot.failures)
        ):
            waits.append(RECHECK)
        if plan.due(time.time()):
            waits.append(1)
        if math.isfinite(min(waits)):
            return min(waits)
        if not self.queue.wants(key):
            self._seeds.pop(key, None)
        return None

    async def _snapshot(self, key: Key) -> Snapshot:
        runtime, (namespace, workload), now = self._runtime, key, time.time()
        self._failures.expire(now)
        seeds = self._seeds.get(key, set())
        failed = {uid: failure for uid in seeds if (failure := self._failures.get(uid))}
        alive = [pod for uid in seeds if (pod := self._store.pods.get(uid)) and pod.phase != "Failed"]
        seeds.intersection_update([*failed, *(pod.uid for pod in alive)])
        failed_pods = [failure.pod for failure in sorted(failed.values(), key=lambda failure: failure.at)]
        pods = relatives(self._store, namespace, workload, [*failed_pods, *alive])
        members = await members_of(pods, runtime.owners, self._store, now)
        failures = await members_of(failed_pods, runtime.owners, self._store, now)
        # Nothing is awaited from here on, so a Detour that was cleared meanwhile stays cleared.
        cleared_at = self._memory.cleared_at(key)
        members = [m for m in members if m.subject.workload == workload]
        seeds.update(m.pod.uid for m in members if m.pod.live)
        return Snapshot(
            store=self._store,
            detour=self._memory.latest(key),
            members=members,
            failures=[
                m for m in failures if m.subject.workload == workload and failed[m.pod.uid].at > cleared_at
            ],
            horizon=max(cleared_at, runtime.lease.previous_renewal, self._started_at),
            known_since=max(self._memory.forgot_at(key), self._started_at),
            stored_at=self._memory.stored_at(key),
            webhook=covers(self.webhook_scope, namespace, self._store),
            evicted=self._actions.evicted,
            refused=self._actions.refused,
        )

    async def _with_brake(self, snapshot: Snapshot, key: Key) -> Snapshot:
        namespace = key[0]
        try:
            brake = self._brakes[namespace]
        except KeyError:
            try:
                brake = await brake_in(namespace, self._runtime.owners, self._store, time.time())
            except ApiError as error:
                brake = Block("BrakeUnknown", f"the namespace's other pods could not be checked: {error}")
            self._brakes[namespace] = brake
        return replace(snapshot, brake=brake, detour=self._memory.latest(key))

    async def _adjust(self, plan: Plan) -> None:
        for start in range(0, len(plan.adjustments), _PATCHES_AT_ONCE):
            batch = plan.adjustments[start : start + _PATCHES_AT_ONCE]
            results = await asyncio.gather(
                *(self._actions.adjust(a, plan.detour) for a in batch), return_exceptions=True
            )
            for result in results:
                if isinstance(result, SidestepError):
                    report("steering", result)
                elif result:
                    raise result

    async def _evict(self, plan: Plan, key: Key) -> None:
        evicted = False
        for eviction in plan.due(time.time()):
            if await self._actions.evict(eviction):
                events.evicted(self._runtime.writer, eviction)
                evicted = True
        if evicted and (detour := self._memory.latest(key)).nodes:
            await self._storage.save(replace(detour, last_eviction_at=round(time.time(), 3)))


# Changes that no replica steers by, such as a count, are stored at most this often.
COALESCE = 2.0


class Storage:
    def __init__(self, runtime: Runtime, memory: DetourCache) -> None:
        self._runtime = runtime
        self._memory = memory
        self._just_written: TTLCache[Key, bool] = TTLCache(
            maxsize=100_000, ttl=COALESCE, timer=time.monotonic
        )

    async def save(self, detour: Detour) -> bool:
        """Puts it in force on this replica at once. False if storing it has been put off."""
        key = (detour.namespace, detour.workload)
        stored = self._memory.stored(key)
        if (stored is None and detour.empty) or (
            stored and not detour.empty and content(stored) == content(detour)
        ):
            self._memory.discard(key)
            return True
        self._memory.draft(detour)
        if stored and not detour.empty and key in self._just_written and not _pressing(stored, detour):
            return False
        self._just_written[key] = True
        try:
            await self._write(detour, stored)
        except ApiError as error:
            # Someone has cleared or changed it, or its namespace is going. Other failures keep the draft.
            if error.status in (403, 404, 409):
                self._memory.discard(key)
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


def _pressing(stored: Detour, detour: Detour) -> bool:
    soon = time.time() + 2 * COALESCE
    return outline(stored) != outline(detour) or any(record.expires_at < soon for record in stored.nodes)
