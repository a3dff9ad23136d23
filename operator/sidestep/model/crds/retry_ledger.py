"""The RetryLedger resource, which counts one Job's free retries for every replica and across restarts."""

import enum
from collections.abc import Iterable

import msgspec

from sidestep.model.base import names
from sidestep.model.base.record import Json, Record, Ref, identity
from sidestep.model.base.times import dump_times, load_times
from sidestep.model.crds.detour import detour_name

# No Job gets more, which keeps its ledger far below the size limit of an object.
MAX_FREE_RETRIES = 1000
_TIMES = frozenset({"at"})


class RetryState(enum.StrEnum):
    # It counts towards the cap, whatever becomes of the pod.
    RESERVED = "Reserved"
    # The pod has been seen to fail without being counted.
    USED = "Used"
    # The mode was only Observe, and Enforce would have saved the Job.
    OBSERVED = "Observed"
    # The Job had been saved, and its free retries did not last.
    CHARGED = "Charged"


class Retry(msgspec.Struct, frozen=True, kw_only=True, gc=False):
    """One failed pod of the Job."""

    pod: str = ""
    pod_uid: str = msgspec.field(name="podUID")
    node: str = ""
    reason: str = ""
    at: float = 0.0
    state: RetryState = RetryState.RESERVED
    # Counting the pod would have failed the Job.
    saves: bool = False

    @property
    def is_taken(self) -> bool:
        """Whether it counts towards the cap."""
        return self.state in (RetryState.RESERVED, RetryState.USED)


class RetryLedger(Record, frozen=True, kw_only=True, gc=False):
    """A Job's entries, oldest first. Two replicas can append the same pod, or one more than the cap."""

    job: Ref
    retries: tuple[Retry, ...] = ()
    # Its Job was deleted without a propagation policy, which by default leaves what the Job owns.
    orphaned: bool = False

    @property
    def taken(self) -> dict[str, Retry]:
        """By pod UID, oldest first, the entries that count towards the cap."""
        found: dict[str, Retry] = {}
        for retry in self.retries:
            if retry.is_taken:
                found.setdefault(retry.pod_uid, retry)
        return found

    def holds(self, pod_uid: str, cap: int) -> bool:
        """Check whether the pod has one of the first `cap` places."""
        return pod_uid in list(self.taken)[:cap]

    def has(self, state: RetryState) -> bool:
        return any(retry.state is state for retry in self.retries)


def parse_retry_ledger(body: Json) -> RetryLedger:
    retries = load_times((body.get("status") or {}).get("retries") or [], _TIMES)
    return RetryLedger(
        **identity(body),
        job=msgspec.convert(body["spec"]["job"], Ref),
        retries=msgspec.convert(retries, tuple[Retry, ...]),
        orphaned=not body["metadata"].get("ownerReferences"),
    )


def ledger_name(job: Ref) -> str:
    return detour_name(job)


def dump_retry(retry: Retry) -> Json:
    dumped: Json = dump_times(retry, _TIMES)
    return dumped


def new_ledger(namespace: str, job: Ref, retries: Iterable[Retry]) -> Json:
    """Return the object to create. The Job owns it, so that it is garbage-collected with that."""
    owner = msgspec.to_builtins(job)
    return {
        "apiVersion": names.API_VERSION,
        "kind": "RetryLedger",
        "metadata": {"name": ledger_name(job), "namespace": namespace, "ownerReferences": [owner]},
        "spec": {"job": owner},
        "status": {"retries": [dump_retry(retry) for retry in retries]},
    }
