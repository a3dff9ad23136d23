"""The nodes on which a pod could run."""

from collections.abc import Collection, Iterable

from sidestep.model.node import Node
from sidestep.model.placement import Placement
from sidestep.model.pod import Pod
from sidestep.model.quantity import ONE
from sidestep.model.requests import Resources
from sidestep.model.selectors import labels_match, node_matches
from sidestep.model.store import Store
from sidestep.steering.reach import Reach


def eligible_nodes(pod: Pod, reach: Reach, store: Store) -> frozenset[str]:
    """Leaves aside Sidestep's own exclusions, and whatever runs on the nodes just now."""
    key = (pod.placement, tuple(pod.requests.items()), reach)
    if (names := store.node_queries.get(key)) is None:
        names = store.node_queries[key] = frozenset(
            node.name
            for node in store.nodes
            if _admits(node, pod.placement) and _fits(pod.requests, node, {}) and _reaches(node, reach, store)
        )
    return names


def has_room(pod: Pod, eligible: Iterable[str], excluded: Collection[str], store: Store) -> bool:
    """Whether the pod could be bound now to an eligible node that is not excluded, preempting nobody."""
    for name in eligible:
        node = store.nodes.named("", name)
        if name in excluded or node is None or not _fits(pod.requests, node, store.held_on(name)):
            continue
        # Anti-affinity, spread and host ports mostly set a pod against others of its kind.
        if not (
            pod.placement.choosy
            and any(other.placement == pod.placement for other in store.pods_on_node[name])
        ):
            return True
    return False


def _admits(node: Node, placement: Placement) -> bool:
    return (
        node.ready
        and not node.cordoned
        and labels_match(placement.labels, node.labels)
        and node_matches(placement.affinity, node.name, node.labels)
        and all(any(t.tolerates(taint) for t in placement.tolerations) for taint in node.taints)
    )


def _fits(requests: Resources, node: Node, held: Resources) -> bool:
    return all(
        not amount or amount <= node.allocatable.get(name, 0) - held.get(name, 0)
        for name, amount in (*requests.items(), ("pods", ONE))
    )


def _reaches(node: Node, reach: Reach, store: Store) -> bool:
    return all(node_matches(selector, node.name, node.labels) for selector in reach.selectors) and (
        not reach.drivers or any(s.driver in reach.drivers for s in store.slices_by_node[node.name])
    )
