"""Paths 2 and 3: patching a gated pod, and evicting a stuck one."""

import time

from cachetools import TTLCache

from sidestep.kube.client import ApiError, if_unchanged
from sidestep.kube.resources import PODS
from sidestep.model.detour import Detour
from sidestep.model.pod import parse_pod
from sidestep.model.record import Json
from sidestep.runtime.manager import Runtime, report
from sidestep.runtime.writer import WriteSkipped
from sidestep.steering.controller import metrics
from sidestep.steering.core import replacement
from sidestep.steering.core.evictions import REFUSED, Eviction
from sidestep.steering.core.gates import Adjustment
from sidestep.steering.core.patches import gated_patch, label_rule
from sidestep.steering.core.reasons import Block

_RATE_LIMITED = Block(
    "RateLimited", "eviction.maxPerMinute is used up, and it waits for its namespace's turn"
)


class Actions:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self.evicted: TTLCache[str, bool] = TTLCache(maxsize=10_000, ttl=60)
        self.refused: TTLCache[str, tuple[Block, float]] = TTLCache(maxsize=10_000, ttl=60)

    async def adjust(self, adjustment: Adjustment, detour: Detour | None) -> None:
        pod = adjustment.pod
        body = await self._runtime.client.get(PODS, pod.namespace, pod.name)
        if body is None:
            return
        if (current := parse_pod(body)).version != pod.version:
            self._runtime.store.pods.put(current)  # That brings a new decision.
            return
        if adjustment.avoidance is not None:
            try:
                await self._patch(body, adjustment, detour)
                metrics.STEERED.labels("gate").inc()
                return
            except (ApiError, WriteSkipped) as error:
                # Whoever forbids the affinity, the gate must still go.
                if not adjustment.lift or (
                    isinstance(error, ApiError) and error.status not in (400, 403, 422)
                ):
                    raise
                report("steering", error)
        await self._patch(body, adjustment._replace(avoidance=None), detour)

    async def _patch(self, body: Json, adjustment: Adjustment, detour: Detour | None) -> None:
        store, (pod, avoidance, lift) = self._runtime.store, adjustment
        operations = gated_patch(body, pod, avoidance, lift, label_rule(detour, store, time.time()), store)
        operations.append(if_unchanged(pod.version))
        patched = await self._runtime.writer.patch(
            PODS, pod.namespace, pod.name, operations, enforcing=avoidance is not None
        )
        store.pods.put(parse_pod(patched))
        for gate in lift:
            metrics.GATES_LIFTED.labels(gate).inc()

    async def evict(self, eviction: Eviction) -> bool:
        """False if the pod is still there; `refused` then says why, if that will last."""
        pod = eviction.member.pod
        if eviction.costly and not await self._job_can_pay(eviction):
            return False
        # Marked first: a request that times out may still have gone through.
        self.evicted[pod.uid] = True
        try:
            if not (done := await self._runtime.writer.evict(pod)):
                self.refused[pod.uid] = (_RATE_LIMITED, time.time() + 1.5)
        except ApiError as error:
            # 500 is the answer to two PodDisruptionBudgets, or to someone's webhook that is down.
            if not 400 <= error.status <= 500:
                raise
            if not error.overtaken:
                self.refused[pod.uid] = (
                    Block(REFUSED, f"the API server refused: {error}"),
                    time.time() + 30,
                )
            done = False
        except WriteSkipped:
            done = False
        if done:
            metrics.EVICTIONS.labels(eviction.cause).inc()
        else:
            self.evicted.pop(pod.uid, None)
        return done

    async def _job_can_pay(self, eviction: Eviction) -> bool:
        """Pods first and the Job after, so that no failure can slip between the two."""
        pod, ref = eviction.member.pod, eviction.member.subject.chain[0].ref
        if replacement.failures_in_flight(self._runtime.store.pods_by_controller[ref.uid], self.evicted):
            return False
        job = (await self._runtime.owners.owner(pod.namespace, ref, max_age=0)).job
        return job is not None and not job.uncounted and replacement.job_block(job, pod) is None
