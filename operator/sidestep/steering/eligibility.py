"""The nodes on which a pod could run."""

import itertools
from collections.abc import Collection, Iterable, Iterator

from sidestep.model.node import Node
from sidestep.model.placement import Placement
from sidestep.model.pod import Pod
from sidestep.model.quantity import ONE
from sidestep.model.requests import Resources
from sidestep.model.selectors import labels_match, node_matches
from sidestep.model.store import Store
from sidestep.steering.reach import Reach


class Eligible:
    """A set of node names, worked out only as far as it is asked: most questions end after a few nodes."""

    def __init__(self, pod: Pod, reach: Reach, store: Store) -> None:
        def suits(node: Node) -> bool:
            return (
                _admits(node, pod.placement)
                and _fits(pod.requests, node, {})
                and _reaches(node, reach, store)
            )

        self._suits = suits
        self._store = store
        self._known: dict[str, bool] = {}
        self._found: list[str] = []
        # Safe to keep, since the Store drops this object when a node comes or goes.
        self._rest = (node.name for node in store.nodes if suits(node))

    def __contains__(self, name: str) -> bool:
        if name not in self._known:
            node = self._store.nodes.named("", name)
            self._known[name] = node is not None and self._suits(node)
        return self._known[name]

    def __iter__(self) -> Iterator[str]:
        position = 0
        while self.count(up_to=position + 1) > position:
            yield self._found[position]
            position += 1

    def count(self, *, up_to: int) -> int:
        self._found += itertools.islice(self._rest, max(0, up_to - len(self._found)))
        return min(len(self._found), up_to)


def eligible_nodes(pod: Pod, reach: Reach, store: Store) -> Eligible:
    """Leaves aside Sidestep's own exclusions, and whatever runs on the nodes just now."""
    key = (pod.placement, tuple(pod.requests.items()), reach)
    eligible: Eligible | None = store.node_queries.get(key)
    if eligible is None:
        eligible = store.node_queries[key] = Eligible(pod, reach, store)
    return eligible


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
