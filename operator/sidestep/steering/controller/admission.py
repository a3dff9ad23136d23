"""Checks on every replica that steered pods appear, and stops steering in a namespace where they do not."""

import asyncio
import contextlib
import logging
from typing import NamedTuple, Protocol

from cachetools import TTLCache

from sidestep.kube import sources
from sidestep.kube.client import ApiError
from sidestep.kube.resources import EVENTS, Resource
from sidestep.model.base import names
from sidestep.model.base.record import Json, printable
from sidestep.model.base.times import format_time, parse_time
from sidestep.model.pods.event import REFUSED_UNTIL
from sidestep.model.pods.pod import Pod
from sidestep.runtime.manager import HasClient, HasClock, HasStore, HasWriter, report
from sidestep.runtime.writer import event_body
from sidestep.steering.controller import metrics
from sidestep.steering.core.admission import Refusal, is_patched, last_refusal, next_refusal, refusal_in
from sidestep.steering.core.missing_pods import exceeds_quota, is_valid_name
from sidestep.steering.core.patch_evidence import PatchEvidence, Verdict, controller_uid
from sidestep.steering.core.reasons import EventReason

log = logging.getLogger(__name__)

_QUOTAS = Resource("", "v1", "resourcequotas", "ResourceQuota")
# A namespace's evidence is kept this long after its last patched pod, which covers a nightly one.
_REMEMBER_FOR = 48 * 3600.0
_LOOKUP_SECONDS = 0.3
_WATCH_LAG = 0.1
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
    store_at: float
    # Whether this replica goes by it until then.
    in_force: bool


class _Awaited(NamedTuple):
    controller: str
    since: float
    until: float


class AdmissionMonitor:
    """Compares the pods that the webhook has patched with those that the watch shows, by namespace."""

    def __init__(self, runtime: _Runtime) -> None:
        self._runtime = runtime
        self._store = runtime.store
        self._clock = runtime.clock
        # By namespace, and by whether the patch has a release term: a rule may refuse only those that do.
        self._evidence: TTLCache[tuple[str, bool], PatchEvidence] = TTLCache(
            20_000, _REMEMBER_FOR, self._clock.monotonic
        )
        self._quotas: TTLCache[str, list[Json]] = TTLCache(1000, 1, self._clock.monotonic)
        self._unstored: dict[str, _Unstored] = {}
        # When each namespace's newest steered pod was created.
        self._steered_at: TTLCache[str, float] = TTLCache(
            maxsize=10_000, ttl=_PROOF_LASTS, timer=runtime.clock.monotonic
        )
        # The eviction whose replacement each namespace waits for.
        self._awaited: dict[str, _Awaited] = {}
        self._store.pods.listen(self._pod_changed)

    def refusal(self, namespace: str) -> Refusal | None:
        """Return why the namespace is not steered now, or None if it is."""
        now, unstored = self._clock.now(), self._unstored.get(namespace)
        if unstored and unstored.in_force and now < unstored.refusal.until:
            return unstored.refusal
        return refusal_in(self._store, namespace, now)

    async def may_patch(self, pod: Pod, meta: Json, *, release_term: bool) -> bool:
        """Return whether to send a new pod's patch, and expect the pod if so. Not for dry runs."""
        namespace, clock = pod.namespace, self._clock
        # After a stop, the patch stays under suspicion until a steered pod has appeared.
        key = (namespace, release_term)
        evidence = self._evidence[key] = self._evidence.get(key) or PatchEvidence(
            suspected=bool(last_refusal(self._store, namespace)) and self._unproven(namespace)
        )
        # The API server cuts a `generateName` to 58 characters.
        prefix = pod.name or meta.get("generateName", "")[:58]
        if evidence.is_control(pod, prefix, clock.now()):
            # This is the control's second review, unless the control appears in a moment.
            await clock.sleep(_WATCH_LAG)
            if evidence.is_control(pod, prefix, clock.now()):
                return False
        # A pod that will fail whatever we do says nothing about the patch.
        if not is_valid_name(pod.name or f"{prefix}x") or self._store.pods.named(namespace, pod.name):
            return True
        if evidence.concerns(pod) and await self._is_over_quota(pod):
            return True
        if evidence.needs_control(pod, clock.now()):
            error = await self._last_error(pod, evidence.last_try(pod))
            return not evidence.start_control(pod, prefix, error, clock.now())
        evidence.on_patched(pod, clock.now())
        return True

    def on_refused(self, pod: Pod, error: str) -> None:
        """Stop steering in the namespace of this pod, which could be updated only without our affinity."""
        self._stop(pod, error, store_after=0, in_force=True)

    def _stop(self, pod: Pod, error: str, *, store_after: float, in_force: bool) -> None:
        namespace, now = pod.namespace, self._clock.now()
        if not self.refusal(namespace):
            refusal = next_refusal(last_refusal(self._store, namespace), error, now)
            earlier = self._unstored.get(namespace)
            store_at = earlier.store_at if earlier else now + store_after
            self._unstored[namespace] = _Unstored(refusal, pod, store_at, in_force)

    def _unproven(self, namespace: str) -> bool:
        """Check whether no steered pod has appeared in the namespace, or none since its last refusal."""
        last = last_refusal(self._store, namespace)
        return self._steered_at.get(namespace, 0.0) <= (last.since if last else 0.0)

    def waited_for_replacement(self, namespace: str) -> float | None:
        """Return for how long evictions have waited for the namespace's first steered pod, or None."""
        awaited, now = self._awaited.get(namespace), self._clock.now()
        return now - awaited.since if awaited and now < awaited.until else None

    def on_evicting(self, pod: Pod) -> None:
        """Make further evictions wait for this pod's replacement, unless steered pods are admitted there."""
        if self._unproven(pod.namespace):
            now = self._clock.now()
            self._awaited[pod.namespace] = _Awaited(controller_uid(pod), now, now + _REPLACED_WITHIN)

    def on_not_evicted(self, pod: Pod) -> None:
        self._awaited.pop(pod.namespace, None)

    async def store_refusals(self) -> None:
        """Post an Event for each new refusal, and forget what has expired. It is run every second."""
        now = self._clock.now()
        self._awaited = {namespace: a for namespace, a in self._awaited.items() if now < a.until}
        for namespace, (refusal, pod, store_at, _) in list(self._unstored.items()):
            if now < store_at or namespace not in self._unstored:
                continue
            self._unstored[namespace] = _Unstored(refusal, pod, store_at, in_force=True)
            for release_term in (False, True):
                self._evidence.pop((namespace, release_term), None)
            if now < refusal.until and not refusal_in(self._store, namespace, now):
                reason = EventReason.STEERING_REFUSED
                body = event_body(pod.ref, namespace, reason, refusal.message, now, warning=True)
                body["metadata"]["annotations"] = {REFUSED_UNTIL: format_time(refusal.until)}
                try:
                    created = await self._runtime.writer.create(EVENTS, body, any_replica=True)
                except ApiError as error:  # This replica goes by its own memory meanwhile.
                    report("admission", error)
                    continue
                sources.EVENTS.put(self._store, created)
                metrics.REFUSALS.inc()
                log.warning("%s %s: %s", namespace, reason, printable(refusal.message))
            self._unstored.pop(namespace, None)

    async def _is_over_quota(self, pod: Pod) -> bool:
        if (quotas := self._quotas.get(pod.namespace)) is None:
            self._quotas[pod.namespace] = []  # The reviews of a burst do not all ask.
            quotas = self._quotas[pod.namespace] = await self._look_up(_QUOTAS, pod.namespace)
        return any(exceeds_quota(pod, quota) for quota in quotas)

    async def _last_error(self, pod: Pod, last_try: float) -> str:
        """Return the message of the controller's newest FailedCreate event, if it has a recent one."""
        fields = f"involvedObject.uid={controller_uid(pod)},reason=FailedCreate"
        events = await self._look_up(EVENTS, pod.namespace, fields) if pod.controller and last_try else []
        newest = max(events, key=lambda event: int(event["metadata"]["resourceVersion"]), default={})
        recent = parse_time(newest.get("lastTimestamp")) > last_try - _EVENT_LAG
        return str(newest.get("message", "")) if recent else ""

    async def _look_up(self, resource: Resource, namespace: str, fields: str = "") -> list[Json]:
        """List a resource, or return nothing if that fails or would hold up the review."""
        with contextlib.suppress(ApiError, TimeoutError):
            async with asyncio.timeout(_LOOKUP_SECONDS):
                return await self._runtime.client.items(resource, namespace, fields=fields)
        return []

    def _pod_changed(self, old: Pod | None, new: Pod | None) -> None:
        if new is None:
            return
        namespace = new.namespace
        if names.EXCLUSIONS in new.annotations and not (
            old and old.annotations.get(names.EXCLUSIONS) == new.annotations[names.EXCLUSIONS]
        ):
            self._steered_at[namespace] = max(self._steered_at.get(namespace, 0.0), new.created_at)
            self._awaited.pop(namespace, None)
        if old is not None:
            return
        if not is_patched(new):
            self._unchanged_pod_appeared(new)
        elif evidence := self._evidence.get((namespace, bool(new.exclusions.release))):
            if evidence.suspected:
                self._unstored.pop(namespace, None)
            evidence.on_patched_appeared(new, self._clock.now())

    def _unchanged_pod_appeared(self, pod: Pod) -> None:
        now = self._clock.now()
        if (awaited := self._awaited.get(pod.namespace)) and awaited.controller == controller_uid(pod):
            # If another replica has let it through as a control, that replica's Event is about to come.
            self._awaited[pod.namespace] = awaited._replace(until=min(awaited.until, now + _STORE_AFTER + 3))
        for evidence in filter(None, (self._evidence.get((pod.namespace, kind)) for kind in (False, True))):
            verdict = evidence.on_unchanged_appeared(pod, now)
            if verdict is not Verdict.NOTHING_YET:
                self._stop(
                    pod, evidence.denial, store_after=_STORE_AFTER, in_force=verdict is Verdict.REFUSED
                )
