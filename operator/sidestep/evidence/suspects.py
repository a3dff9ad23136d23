"""Nodes that several workloads avoid while they run elsewhere. This is only ever reported."""

from collections import Counter

from sidestep.model.detour import NodeRecord
from sidestep.model.store import Store


def suspect_nodes(store: Store, now: float) -> dict[str, int]:
    """Each suspect node, with the number of workloads that avoid it."""
    counts = Counter(
        record.name
        for detour in store.detours
        for record in detour.nodes
        if record.expires_at > now and record.runs_elsewhere and is_current(record, store)
    )
    return {name: count for name, count in counts.items() if count >= store.defaults.suspect_after}


def is_current(record: NodeRecord, store: Store) -> bool:
    """A node that was deleted or re-created has lost its record."""
    node = store.nodes.named("", record.name)
    return node is not None and record.node_uid in (node.uid, "")
