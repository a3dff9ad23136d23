"""The mutating webhook on pods/status, which takes the Job's finalizer off a pod that is retried for free."""

from typing import Protocol

from cachetools import TTLCache

from sidestep.kube.client import ApiError
from sidestep.model.base import names
from sidestep.model.base.modes import Mode
from sidestep.model.base.record import Json
from sidestep.model.workloads.workload import workload_of
from sidestep.runtime.admission import ADMIT, Answer
from sidestep.runtime.manager import HasClient, HasClock, HasOwners, HasStore, retry_delay
from sidestep.steering.controller.retry_ledgers import RetryLedgers
from sidestep.steering.controller.webhook import owner_chain
from sidestep.steering.core import free_retries
from sidestep.steering.core.cache import DetourCache
from sidestep.steering.core.free_retries import FinalWrite, Outcome, Verdict
from sidestep.steering.core.patches import annotation_fits

# A kubelet repeats a write that was refused every 10 s. The API server's own repeats come at once.
_REPEATED_AFTER = 5.0
# A pod that we ended would otherwise still be waiting, so one passing error must not cost it its retry.
_ENDED_POD_REPEATED_AFTER = 45.0
# This leaves time to write the ledger.
_LOOKUP_SECONDS = 3.5
# The waits between tries, where the API server names none. The review's own time limit ends them too.
_PAUSES = (0.1, 0.5)


class _Runtime(HasClient, HasClock, HasOwners, HasStore, Protocol):
    """The parts of the Runtime that this module uses."""


class RetryWebhook:
    def __init__(self, runtime: _Runtime, detour_cache: DetourCache, ledgers: RetryLedgers) -> None:
        self._runtime = runtime
        self._cache = detour_cache
        self._ledgers = ledgers
        # When each pod's final status was first patched.
        self._patched_at: TTLCache[str, float] = TTLCache(10_000, 3600, runtime.clock.monotonic)

    async def review(self, request: Json) -> Answer:
        """Answer the write that fails a Job's pod with a free retry, or with the reason for the charge."""
        store, clock = self._runtime.store, self._runtime.clock
        write = None if request.get("dryRun") else free_retries.final_write(request, store, clock.now())
        if write is None:
            return ADMIT
        # An admission policy may refuse the patched write, and must not keep the kubelet from reporting.
        reason = free_retries.moved(write)
        patience = _ENDED_POD_REPEATED_AFTER if reason else _REPEATED_AFTER
        if clock.monotonic() > self._patched_at.get(write.pod.uid, clock.monotonic()) + patience:
            return ADMIT
        if reason:
            verdict: Verdict | None = Verdict(Outcome.FREE, reason)
        else:
            verdict = await self._decide_despite_errors(write)
        if not (patch := _patch(request["object"]["metadata"], verdict) if verdict else []):
            return ADMIT
        self._patched_at.setdefault(write.pod.uid, clock.monotonic())
        return Answer(patch=patch)

    async def _decide_despite_errors(self, write: FinalWrite) -> Verdict | None:
        """Decide, and try again after a passing error: the kubelet makes this write only once."""
        for pause in _PAUSES:
            try:
                return await self._decide(write)
            except (ApiError, TimeoutError) as error:
                if isinstance(error, ApiError) and not error.transient:
                    raise
                await self._runtime.clock.sleep(retry_delay(error, pause))
        return await self._decide(write)

    async def _decide(self, write: FinalWrite) -> Verdict | None:
        """Return the verdict once the ledger has it, or None if the pod is to be left as it is."""
        store, clock, pod = self._runtime.store, self._runtime.clock, write.pod
        if not free_retries.could_be_free(write, store, clock.now()):
            return None
        workload = workload_of(
            pod, await owner_chain(self._runtime, pod, _LOOKUP_SECONDS), store, clock.now()
        )
        detour = self._cache.latest((pod.namespace, workload.ref))
        verdict = free_retries.judge(write, workload, detour, store, clock.now())
        if retry := free_retries.entry_for(pod, verdict, store, clock.now()):
            await self._ledgers.append(pod, retry)
        if workload.mode is not Mode.ENFORCE:
            return None
        ledger = free_retries.ledger_of(pod, store)
        if verdict.outcome is Outcome.FREE and not (
            ledger and ledger.holds(pod.uid, free_retries.cap_of(workload))
        ):
            why = free_retries.used_up(pod, workload, store) or "its free retry could not be stored"
            return Verdict(Outcome.CHARGED, why)
        return verdict


def _patch(meta: Json, verdict: Verdict) -> list[Json]:
    """Return the JSON patch. An invalid one would fail the kubelet's write, whatever the failure policy."""
    free = verdict.outcome is Outcome.FREE
    ours = (names.ENDING, names.FREE_RETRY, names.CHARGED)
    annotations = {key: value for key, value in (meta.get("annotations") or {}).items() if key not in ours}
    annotations[names.FREE_RETRY if free else names.CHARGED] = verdict.why
    if not annotation_fits(annotations):
        return []
    patch: list[Json] = [{"op": "add", "path": "/metadata/annotations", "value": annotations}]
    if free:
        kept = [finalizer for finalizer in meta["finalizers"] if finalizer != names.JOB_FINALIZER]
        patch.append({"op": "replace", "path": "/metadata/finalizers", "value": kept})
    return patch
