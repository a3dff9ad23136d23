"""Finds suspect nodes: those that several workloads avoid while they run elsewhere.

Sidestep only reports these nodes, and never acts on them.
"""

from collections import Counter

from sidestep.model.detour import NodeRecord
from sidestep.model.store import Store


def suspect_nodes(store: Store, now: float) -> dict[str, int]:
    """Return each suspect node, with the number of workloads that avoid it while they run elsewhere."""
    counts = Counter(
        record.name
        for detour in store.detours
        for record in detour.nodes
        if record.expires_at > now and record.runs_elsewhere and is_current(record, store)
    )
    return {name: count for name, count in counts.items() if count >= store.defaults.suspect_after}


def is_current(record: NodeRecord, store: Store) -> bool:
    """Check that the record's node still exists, and has not been re-created under the same name."""
    node = store.nodes.named("", record.name)
    return node is not None and record.node_uid in (node.uid, "")
