"""The record of the IncidentHistory: the counts over time, and the detours that have no quarantine."""

import msgspec

from sidestep.failures.loss import Loss
from sidestep.model.base import names
from sidestep.model.base.record import Json, Record, identity
from sidestep.model.base.times import dump_times, load_times

NAME = "cluster"
MINUTE, HOUR, DAY = 60, 3600, 86400
KEPT_FOR = 30 * DAY
# Counts are kept by the minute for at least this long, and then by the hour.
MINUTES_KEPT_FOR = 3 * HOUR
MAX_DETOURS = 500
MAX_WORKLOADS = 5
MAX_UNDECIDED = 1000
MAX_CHECKPOINT = 5000


class _Part(msgspec.Struct, frozen=True, kw_only=True, gc=False, rename="camel", omit_defaults=True):
    """A part of the IncidentHistory, whose fields are stored in camel case."""


class Counts(_Part, frozen=True, kw_only=True):
    """What happened in the minute or hour that begins `at`. Each pod is counted once."""

    at: float
    pods_lost: int = 0
    # Of the lost pods, those that enforcing would have kept away.
    pods_avoidable: int = 0
    pods_steered: int = 0
    evictions: int = 0
    free_retries: int = 0
    jobs_saved: int = 0
    # Of the saved Jobs, those that only would have been, under Enforce.
    jobs_saved_observed: int = 0

    def plus(self, other: "Counts") -> "Counts":
        figures = (name for name in self.__struct_fields__ if name != "at")
        return Counts(at=self.at, **{name: getattr(self, name) + getattr(other, name) for name in figures})


class DetourIncident(_Part, frozen=True, kw_only=True):
    """A time in which workloads of one namespace avoided one node on their own evidence."""

    node: str
    namespace: str
    since: float
    # When the last of their records expires, which may be in the future.
    until: float
    workloads: tuple[str, ...] = ()
    reason: str = ""
    mode: str = ""
    # Only the pods that no quarantine of the node has counted.
    pods_lost: int = 0
    pods_avoidable: int = 0
    pods_steered: int = 0
    # The pods that a quarantine counts as lost, and that only this detour shows to be avoidable.
    quarantine_avoidable: int = 0


class Checkpoint(_Part, frozen=True, kw_only=True):
    """What has been counted. It is stored with the counts, so that a new leader counts nothing twice."""

    at: float = 0.0
    # By a digest of their identity: the failures of each Detour's record, and the lost pods of each open
    # quarantine with how many of those were avoidable.
    failures: dict[str, int] = {}
    quarantines: dict[str, tuple[int, int]] = {}
    # Some Detours' records did not fit.
    truncated: bool = False
    # All steered pods created before this time, and of the later ones those with these short UIDs.
    steered_until: float = 0.0
    steered: tuple[str, ...] = ()
    # All entries of RetryLedgers up to this time.
    retried_until: float = 0.0
    # The pods that only a Detour has counted, and that a quarantine may yet count.
    undecided: tuple[Loss, ...] = ()


class Status(_Part, frozen=True, kw_only=True):
    # Both are oldest first.
    counts: tuple[Counts, ...] = ()
    detours: tuple[DetourIncident, ...] = ()
    # Detours that ended up to this time may have been dropped for room. Their pods stay in `counts`.
    dropped_until: float = 0.0
    # The last time at which a pod may have been missed or counted twice.
    inexact_at: float = 0.0
    checkpoint: Checkpoint = Checkpoint()


class IncidentHistory(Record, frozen=True, kw_only=True, gc=False):
    status: Status = Status()


def start_of(at: float, width: int) -> float:
    """Return the start of the minute, hour or other period of `width` seconds that holds this time."""
    return float(at // width * width)


_TIMES = frozenset(
    {"at", "since", "until", "createdAt", "steeredUntil", "retriedUntil", "droppedUntil", "inexactAt"}
)


def parse_history(body: Json) -> IncidentHistory:
    status = msgspec.convert(load_times(body.get("status") or {}, _TIMES), Status)
    return IncidentHistory(**identity(body), status=status)


def dump_history(status: Status) -> Json:
    return {
        "apiVersion": names.API_VERSION,
        "kind": "IncidentHistory",
        "metadata": {"name": NAME},
        "status": dump_times(status, _TIMES),
    }
