"""Ends a Job's stuck pod by a deadline, once its free retry is as good as certain."""

from typing import Protocol

from cachetools import TTLCache

from sidestep.kube.client import ApiError
from sidestep.kube.resources import PODS
from sidestep.kube.webhooks import PROBE_ANSWER, RETRY_PROBE
from sidestep.model.base.errors import SidestepError
from sidestep.model.base.record import Json
from sidestep.model.pods.event import PodEvent
from sidestep.runtime.manager import HasClient, HasClock, HasStore, HasSynced, HasWriter
from sidestep.steering.controller.retry_ledgers import RetryLedgers
from sidestep.steering.core import deadlines, free_retries
from sidestep.steering.core.free_retries import Outcome, Verdict
from sidestep.steering.core.snapshot import Member


class _Runtime(HasClient, HasClock, HasStore, HasSynced, HasWriter, Protocol):
    """The parts of the Runtime that this module uses."""


class NotFree(SidestepError):
    """The pod cannot be moved for free after all. The text completes "The pod is not evicted: ..."."""


class Deadlines:
    def __init__(self, runtime: _Runtime, ledgers: RetryLedgers) -> None:
        self._runtime = runtime
        self._ledgers = ledgers
        # When each pod's failure was last reported, if lately. An event's own time is by its node's clock.
        self._reported_at: TTLCache[tuple[str, str], float] = TTLCache(
            10_000, deadlines.REPORTS_EVERY, runtime.clock.monotonic
        )
        runtime.store.events.listen(self._event_changed)

    def _event_changed(self, old: PodEvent | None, new: PodEvent | None) -> None:
        runtime = self._runtime
        pod = runtime.store.pods.get(new.pod_uid) if new and runtime.synced.is_set() else None
        if (
            new
            and pod
            and pod.job_tracked
            and not runtime.store.outages.under_way
            and deadlines.shows_failure(new)
            and deadlines.leaves_time(new, runtime.store)
        ):
            self._reported_at[new.namespace, new.pod_uid] = runtime.clock.now()

    def is_time(self, found: Member) -> bool:
        """Check whether the pod's kubelet has just reported the failure or, once it stops that, a probe has.

        A report from before the pod was due may be of a passing error, after which the runtime froze.
        """
        pod, now = found.pod, self._runtime.clock.now()
        if (reported_at := self._reported_at.get((pod.namespace, pod.uid))) is None:
            return deadlines.probe_just_failed(found, self._runtime.store, now)
        is_due = found.evidence is not None and reported_at >= found.evidence.due
        return is_due and now < reported_at + deadlines.JUST_AFTER

    async def reserve(self, found: Member) -> bool:
        """Try the deadline as a dry run, and reserve the free retry. Return False if the ledger is full.

        Only our webhook on pods/status answers that dry run, which shows that the API server reaches it.
        """
        (pod, workload, _, _), store = found, self._runtime.store
        trial = self._patch(found)
        trial["metadata"]["annotations"][RETRY_PROBE] = "asked"
        assert workload.job
        verdict = Verdict(Outcome.FREE, _reason(found), free_retries.would_fail(pod, workload.job, store))
        try:
            answer = await self._runtime.client.request(
                "PATCH",
                PODS.path(pod.namespace, pod.name),
                trial,
                params={"dryRun": "All"},
                headers={"Content-Type": "application/merge-patch+json"},
            )
            if answer["metadata"]["annotations"].get(RETRY_PROBE) != PROBE_ANSWER:
                raise NotFree("the API server gets no answer from the webhook that grants free retries")
            if retry := free_retries.entry_for(pod, verdict, store, self._runtime.clock.now()):
                await self._ledgers.append(pod, retry)
        except ApiError as error:
            if error.status not in (400, 403, 422):
                raise
            raise NotFree(f"the API server refused its deadline or its free retry: {error}") from None
        ledger = free_retries.ledger_of(pod, store)
        return ledger is not None and ledger.holds(pod.uid, free_retries.cap_of(workload))

    async def set(self, found: Member) -> bool:
        """Set the deadline. Return False if the rate limit on evictions holds it back."""
        return await self._runtime.writer.evict(found.pod, by_patch=self._patch(found))

    def _patch(self, found: Member) -> Json:
        return deadlines.patch(found.pod, _reason(found), self._runtime.clock.now())


def _reason(found: Member) -> str:
    return (found.evidence.reason if found.evidence else "") or "Stuck"
