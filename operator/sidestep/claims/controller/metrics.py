"""Metrics of the claim reconciler."""

from prometheus_client import Counter, Gauge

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
