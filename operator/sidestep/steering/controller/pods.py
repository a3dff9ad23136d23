"""Picks out the few pods that steering must look at, and finds their workloads."""

import time
from collections.abc import Callable

from cachetools import TTLCache

from sidestep.evidence.failures import Failures
from sidestep.kube.client import ApiError
from sidestep.kube.owners import ANY_AGE, FRESH
from sidestep.model import names
from sidestep.model.event import PodEvent
from sidestep.model.modes import Mode
from sidestep.model.pod import Pod
from sidestep.model.workload import subject_of
from sidestep.runtime.manager import Runtime
from sidestep.runtime.queue import WorkQueue
from sidestep.steering.controller.actions import Actions
from sidestep.steering.core.cache import DetourCache, Key
from sidestep.steering.core.gates import Adjustment
from sidestep.steering.core.prefilter import held_by_us, patience, suspicion

# With the owner cache's age, this keeps a changed annotation's effect within 10 s.
RECHECK = 4.0
# How long a gate of ours may wait for its pod's owners to be read.
_GATE_PATIENCE = 20.0


class PodController:
    def __init__(
        self,
        runtime: Runtime,
        memory: DetourCache,
        failures: Failures,
        actions: Actions,
        hand_over: Callable[[Key, str], None],
    ) -> None:
        self.queue: WorkQueue[str] = WorkQueue("steering", self._resolve, workers=8)
        self._runtime = runtime
        self._store = runtime.store
        self._memory = memory
        self._failures = failures
        self._actions = actions
        self._hand_over = hand_over
        self._greeted: TTLCache[object, bool] = TTLCache(maxsize=10_000, ttl=ANY_AGE)
        self._store.pods.listen(self._pod_changed)
        self._store.events.listen(self._event_changed)

    def look_at_all(self) -> None:
        for pod in self._store.pods:
            self._consider(pod)
        for uid in self._failures:
            self.queue.add(uid)

    def _pod_changed(self, old: Pod | None, new: Pod | None) -> None:
        if new is None or not self._runtime.synced.is_set():
            return
        if new.phase == "Failed" and not (old and old.phase == "Failed") and suspicion(new, self._store):
            self._failures.add(new, time.time())
            self.queue.add(new.uid)
        elif self.queue.running:
            self._consider(new, added=old is None)

    def _event_changed(self, old: PodEvent | None, new: PodEvent | None) -> None:
        pod = self._store.pods.get(new.pod_uid) if new and self.queue.running else None
        if new and pod and pod.namespace == new.namespace:
            self._consider(pod)

    def _consider(self, pod: Pod, *, added: bool = False) -> None:
        if pod.phase == "Failed":
            return
        if (
            held_by_us(pod)
            or self._memory.concerns(pod.namespace)
            or (added and self._first_of_its_kind(pod))
        ):
            self.queue.add(pod.uid)
        elif pod.live and (evidence := suspicion(pod, self._store)):
            self.queue.add(pod.uid, patience(evidence, time.time()))

    def _first_of_its_kind(self, pod: Pod) -> bool:
        """A mistyped annotation deserves its Warning before anything fails, at no API call per pod."""
        if pod.controller and pod.controller.is_a("apps", "ReplicaSet", "StatefulSet"):
            key: object = pod.controller.uid
        elif pod.controller is None:
            key = (pod.namespace, *pod.annotations.items())
        else:
            return False
        return key not in self._greeted and self._greeted.setdefault(key, True)

    async def _resolve(self, uid: str) -> float | None:
        failure = self._failures.get(uid)
        pod = failure.pod if failure else self._store.pods.get(uid)
        if pod is None:
            return None
        evidence = suspicion(pod, self._store) if pod.live else None
        if (
            evidence
            and (wait := patience(evidence, time.time())) > 0
            and not self._memory.concerns(pod.namespace)
        ):
            return wait
        urgent = bool(failure or held_by_us(pod) or (evidence and patience(evidence, time.time()) <= 0))
        try:
            chain = await self._runtime.owners.chain(
                pod.namespace, pod.controller, max_age=FRESH if urgent else ANY_AGE
            )
        except ApiError:
            lift = names.OUR_GATES.intersection(pod.gates)
            if lift and time.time() > pod.created_at + _GATE_PATIENCE:
                await self._actions.adjust(Adjustment(pod, None, lift), None)
            raise
        subject = subject_of(pod, chain, self._store, time.time())
        for reason, message in subject.opt_in.warnings:
            about = chain[-1].ref if chain else pod.ref
            self._runtime.writer.event(about, pod.namespace, reason, message, warning=True)

        key = (pod.namespace, subject.workload)
        opted_in = subject.mode > Mode.DISABLED and not subject.alone
        if held_by_us(pod) or (opted_in and urgent) or not self._memory.latest(key).empty:
            self._hand_over(key, uid)
        elif failure:
            self._failures.settle(uid)
        # It may opt in, or its evidence fall due, with no change to the pod itself.
        if evidence and (evidence.stuck or evidence.due > time.time()):
            return max(RECHECK, evidence.due - time.time())
        return RECHECK if held_by_us(pod) else None
