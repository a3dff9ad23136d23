"""The quota feature's metrics."""

from prometheus_client import Counter, Gauge

VERDICTS = Counter(
    "sidestep_quota_verdicts_total",
    "Workloads judged against quota, dry runs aside: admitted, refused, warned of a shortage, or unreadable.",
    ["kind", "verdict"],
)
RESERVATIONS = Gauge("sidestep_quota_reservations", "Entries in all QuotaLedgers.")
UNRESERVED = Counter(
    "sidestep_quota_unreserved_total",
    "Workloads admitted without a reservation, because the ledger was full or could not be written.",
)
