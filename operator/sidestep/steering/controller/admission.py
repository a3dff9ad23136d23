"""Checks on every replica that steered pods appear, and stops steering in a namespace where they do not."""

import asyncio
import contextlib
import logging
from typing import NamedTuple, Protocol

from cachetools import TTLCache

from sidestep.kube import sources
from sidestep.kube.client import ApiError
from sidestep.kube.resources import EVENTS
from sidestep.model import names
from sidestep.model.pod import Pod
from sidestep.model.record import Json, printable
from sidestep.model.times import parse_time
from sidestep.runtime.manager import HasClient, HasClock, HasStore, HasWriter, report
from sidestep.runtime.writer import event_body
from sidestep.steering.controller import metrics
from sidestep.steering.core.admission import (
    REMEMBER_FOR,
    WHOLE_NAMESPACE,
    Missing,
    Refusal,
    expect_pod,
    is_patched,
    last_refusal,
    next_refusal,
    refusal_in,
)
from sidestep.steering.core.reasons import EventReason

log = logging.getLogger(__name__)

# The most controllers that are remembered in one namespace, so that one tenant cannot crowd out another.
_MAX_CONTROLLERS = 1000
_LOOKUP_SECONDS = 0.5
# A controller's repeated events are throttled, so its last one may be this much older than its last try.
_EVENT_LAG = 60.0
# A steered pod that was merely slow has this long to appear, before the other replicas are told.
_STORE_AFTER = 3.0
_REPLACED_WITHIN = 120.0
# A steered pod of this age no longer shows that the namespace admits them.
_PROOF_LASTS = 24 * 3600.0


class _Runtime(HasClient, HasClock, HasStore, HasWriter, Protocol):
    """The parts of the Runtime that this module uses."""


class _Unstored(NamedTuple):
    refusal: Refusal
    # The unchanged pod that was admitted, on which the Event is posted.
    pod: Pod


class _Awaited(NamedTuple):
    controller: str
    since: float
    until: float


def _controller(pod: Pod) -> str:
    return pod.controller.uid if pod.controller else ""


class AdmissionMonitor:
    """Compares the pods that the webhook has patched with those that the watch shows, by namespace."""

    def __init__(self, runtime: _Runtime) -> None:
        self._runtime = runtime
        self._store = runtime.store
        self._clock = runtime.clock
        self._missing: dict[str, TTLCache[str, Missing]] = {}
        self._unstored: dict[str, _Unstored] = {}
        # When each namespace's newest steered pod was created.
        self._steered_at: TTLCache[str, float] = TTLCache(
            maxsize=100_000, ttl=_PROOF_LASTS, timer=runtime.clock.monotonic
        )
        # The eviction whose replacement each namespace waits for.
        self._awaited: dict[str, _Awaited] = {}
        self._store.pods.listen(self._pod_changed)

    def refusal(self, namespace: str) -> Refusal | None:
        """Return why the namespace is not steered now, or None if it is."""
        now, unstored = self._clock.now(), self._unstored.get(namespace)
        if unstored and now < unstored.refusal.until:
            return unstored.refusal
        return refusal_in(self._store, namespace, now)

    async def may_patch(self, pod: Pod, meta: Json) -> bool:
        """Return whether to send a new pod's patch, and expect the pod if so. Not for dry runs."""
        controller, known = _controller(pod), self._missing.get(pod.namespace)
        missing = known and (known.get(controller) or known.get(WHOLE_NAMESPACE))
        # Some creators never try twice. One failure of theirs, which may be a name clash, starts no trial.
        if missing and (missing.creators > 1 or (controller and controller == missing.controller)):
            if missing.overdue(self._clock.now()):
                newcomer = controller != missing.controller
                error = await self._last_error(pod.namespace, missing)
                missing.starts_trial(error, self._clock.now(), newcomer=newcomer)
            if missing.in_trial(self._clock.now()):
                # The API server cuts a `generateName` to 58 characters.
                missing.trial_pods.add((controller, (meta.get("name") or meta.get("generateName", ""))[:58]))
                return False
        self._expect(pod.namespace, controller)
        return True

    def _expect(self, namespace: str, controller: str) -> None:
        if namespace not in self._missing:
            self._missing[namespace] = TTLCache(_MAX_CONTROLLERS, REMEMBER_FOR, self._clock.monotonic)
        expect_pod(self._missing[namespace], controller, self._clock.now())

    def on_refused(self, pod: Pod, error: str) -> None:
        """Stop steering in the namespace of this pod, which was admitted only without our patch."""
        self._missing.pop(pod.namespace, None)
        if not self.refusal(pod.namespace):
            refusal = next_refusal(last_refusal(self._store, pod.namespace), error, self._clock.now())
            self._unstored[pod.namespace] = _Unstored(refusal, pod)

    def waited_for_replacement(self, namespace: str) -> float | None:
        """Return for how long evictions have waited for the namespace's first steered pod, or None."""
        awaited, now = self._awaited.get(namespace), self._clock.now()
        return now - awaited.since if awaited and now < awaited.until else None

    def on_evicting(self, pod: Pod) -> None:
        """Make further evictions wait for this pod's replacement, unless steered pods are admitted there."""
        last, now = last_refusal(self._store, pod.namespace), self._clock.now()
        if self._steered_at.get(pod.namespace, 0.0) <= (last.since if last else 0.0):
            self._awaited[pod.namespace] = _Awaited(_controller(pod), now, now + _REPLACED_WITHIN)

    def on_not_evicted(self, pod: Pod) -> None:
        self._awaited.pop(pod.namespace, None)

    async def store_refusals(self) -> None:
        """Post an Event for each new refusal, and forget what has expired. It is run every second."""
        now = self._clock.now()
        self._missing = {namespace: known for namespace, known in self._missing.items() if known}
        self._awaited = {namespace: a for namespace, a in self._awaited.items() if now < a.until}
        for namespace, (refusal, pod) in list(self._unstored.items()):
            if now < refusal.since + _STORE_AFTER:
                continue
            if now < refusal.until and not refusal_in(self._store, namespace, now):
                reason = EventReason.STEERING_REFUSED
                body = event_body(pod.ref, namespace, reason, refusal.message, now, warning=True)
                try:
                    created = await self._runtime.writer.create(EVENTS, body, any_replica=True)
                except ApiError as error:  # This replica goes by its own memory meanwhile.
                    report("admission", error)
                    continue
                sources.EVENTS.put(self._store, created)
                metrics.REFUSALS.inc()
                log.warning("%s %s: %s", namespace, reason, printable(refusal.message))
            self._unstored.pop(namespace, None)

    async def _last_error(self, namespace: str, missing: Missing) -> str:
        """Return the message of the controller's newest FailedCreate event, if it has a recent one."""
        events: list[Json] = []
        fields = f"involvedObject.uid={missing.controller},reason=FailedCreate"
        with contextlib.suppress(ApiError, TimeoutError):
            async with asyncio.timeout(_LOOKUP_SECONDS):
                if missing.controller:
                    events = await self._runtime.client.items(EVENTS, namespace, fields=fields)
        newest = max(events, key=lambda event: int(event["metadata"]["resourceVersion"]), default={})
        recent = parse_time(newest.get("lastTimestamp")) > missing.last_at - _EVENT_LAG
        return str(newest.get("message", "")) if recent else ""

    def _pod_changed(self, old: Pod | None, new: Pod | None) -> None:
        if new is None:
            return
        if is_patched(new):
            if not (old and old.annotations.get(names.EXCLUSIONS) == new.annotations.get(names.EXCLUSIONS)):
                self._patched_pod_appeared(new)
        elif old is None:
            self._unchanged_pod_appeared(new)

    def _patched_pod_appeared(self, pod: Pod) -> None:
        namespace = pod.namespace
        if known := self._missing.get(namespace):
            known.pop(_controller(pod), None)
            known.pop(WHOLE_NAMESPACE, None)
        if (unstored := self._unstored.get(namespace)) and _controller(unstored.pod) == _controller(pod):
            del self._unstored[namespace]
        if names.EXCLUSIONS in pod.annotations:
            self._steered_at[namespace] = max(self._steered_at.get(namespace, 0.0), pod.created_at)
            self._awaited.pop(namespace, None)

    def _unchanged_pod_appeared(self, pod: Pod) -> None:
        if (awaited := self._awaited.get(pod.namespace)) and awaited.controller == _controller(pod):
            # If another replica has let it through as a trial, that replica's Event is about to come.
            until = min(awaited.until, self._clock.now() + _STORE_AFTER + 3)
            self._awaited[pod.namespace] = awaited._replace(until=until)
        known = self._missing.get(pod.namespace)
        for key in {_controller(pod), WHOLE_NAMESPACE} if known else ():
            if known and (missing := known.get(key)) and missing.is_trial_pod(pod):
                del known[key]
                known.pop(WHOLE_NAMESPACE, None)
                if missing.conclusive:
                    self.on_refused(pod, missing.error)
