"""The nodes on which a pod could run."""

import itertools
from collections.abc import Iterator

from sidestep.model.node import Node
from sidestep.model.placement import Placement
from sidestep.model.pod import Pod
from sidestep.model.quantity import ONE
from sidestep.model.requests import Resources
from sidestep.model.selectors import labels_match, node_matches
from sidestep.model.store import Store
from sidestep.scheduling.topology import NodeConstraints


class Eligible:
    """A set of node names, worked out only as far as it is asked: most questions end after a few nodes."""

    def __init__(self, pod: Pod, reach: NodeConstraints, store: Store) -> None:
        def suits(node: Node) -> bool:
            return (
                _admits(node, pod.placement)
                and slots(pod.requests, node, {}) > 0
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


def eligible_nodes(pod: Pod, reach: NodeConstraints, store: Store) -> Eligible:
    """Leaves aside Sidestep's own exclusions, and whatever runs on the nodes just now."""
    key = (pod.placement, tuple(pod.requests.items()), reach)
    return store.about_nodes(key, lambda: Eligible(pod, reach, store))


def _admits(node: Node, placement: Placement) -> bool:
    return (
        node.ready
        and not node.cordoned
        and labels_match(placement.labels, node.labels)
        and node_matches(placement.affinity, node.name, node.labels)
        and all(any(t.tolerates(taint) for t in placement.tolerations) for taint in node.taints)
    )


def slots(requests: Resources, node: Node, held: Resources) -> int:
    """How many more pods of this size the node takes."""
    sizes = (*requests.items(), ("pods", ONE))
    return max(
        0,
        min((node.allocatable.get(name, 0) - held.get(name, 0)) // size for name, size in sizes if size > 0),
    )


def _reaches(node: Node, reach: NodeConstraints, store: Store) -> bool:
    return all(node_matches(selector, node.name, node.labels) for selector in reach.selectors) and (
        not reach.drivers or any(s.driver in reach.drivers for s in store.slices_by_node[node.name])
    )
