"""Metrics of the claim reconciler."""

import enum

from prometheus_client import Counter, Gauge

from sidestep.claims.core.findings import REPAIRABLE, Reason


class AbandonCause(enum.StrEnum):
    """Why a repair was dropped: the values of the label `cause`."""

    OVERTURNED = "overturned"
    CONFLICT = "conflict"


FINDINGS = Gauge(
    "sidestep_claim_findings", "ResourceClaims with a finding now, by reason; 0 on a follower.", ["reason"]
)
REPAIRS = Counter(
    "sidestep_claim_repairs_total", "Findings on ResourceClaims repaired, by reason.", ["reason"]
)
ABANDONED = Counter(
    "sidestep_claim_repairs_abandoned_total",
    "Repairs dropped because a live read showed no need (overturned) or the claim had changed (conflict).",
    ["cause"],
)


def initialise() -> None:
    """Create every series at 0. Prometheus's `rate` misses the first increment of a series that is new."""
    for reason in Reason:
        FINDINGS.labels(reason)
    for reason in REPAIRABLE:
        REPAIRS.labels(reason)
    for cause in AbandonCause:
        ABANDONED.labels(cause)
