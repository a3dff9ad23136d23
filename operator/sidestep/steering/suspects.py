"""Nodes that several workloads avoid while they run elsewhere. This is only ever reported."""

from collections import Counter

from sidestep.model.store import Store
from sidestep.steering.avoidance import is_current


def suspect_nodes(store: Store, now: float) -> dict[str, int]:
    """Each suspect node, with the number of workloads that avoid it."""
    counts = Counter(
        record.name
        for detour in store.detours
        for record in detour.nodes
        if record.expires_at > now and record.runs_elsewhere and is_current(record, store)
    )
    return {name: count for name, count in counts.items() if count >= store.defaults.suspect_after}
