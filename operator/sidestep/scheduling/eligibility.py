"""Finds the nodes on which a pod could run if they were empty."""

import itertools
from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from sidestep.model.base.names import QUARANTINE_TAINT
from sidestep.model.base.quantity import ONE
from sidestep.model.base.selectors import labels_match, node_matches
from sidestep.model.cluster.node import Node
from sidestep.model.crds.nodehealth import Domain
from sidestep.model.pods.placement import Placement
from sidestep.model.pods.pod import Pod
from sidestep.model.pods.requests import Resources
from sidestep.model.store.store import Store
from sidestep.scheduling.devices import offers_driver, split_requests, untainted_devices
from sidestep.scheduling.topology import NodeConstraints

# The prefixes of taints that only reflect a node's present state.
_PASSING_TAINTS = ("node.kubernetes.io/", QUARANTINE_TAINT)


class Eligible:
    """The names of the nodes that are eligible for a pod, as a lazy set.

    Nodes are checked only as far as a question needs, since most are answered after a few nodes.
    """

    def __init__(self, pod: Pod, reach: NodeConstraints, store: Store) -> None:
        def is_eligible(node: Node) -> bool:
            return (
                _accepts(node, pod.placement)
                and _is_large_enough(node, pod.requests, store)
                and _meets_constraints(node, reach, store)
            )

        self._is_eligible = is_eligible
        self._store = store
        self._known: dict[str, bool] = {}
        self._found: list[str] = []
        self._within: dict[Domain, frozenset[str]] = {}
        self._usable: dict[str | Domain, bool] = {}
        # The iterator stays valid, since the Store drops this object when a node is added or removed.
        self._unchecked = (node.name for node in store.nodes if is_eligible(node))

    def __contains__(self, name: str) -> bool:
        if name not in self._known:
            node = self._store.nodes.named("", name)
            self._known[name] = node is not None and self._is_eligible(node)
        return self._known[name]

    def among(self, names: Iterable[str]) -> set[str]:
        """Return those of the names that are of eligible nodes."""
        return {name for name in names if self._known.get(name) or name in self}

    def __iter__(self) -> Iterator[str]:
        position = 0
        while position < len(self._found) or self.count(up_to=position + 1) > position:
            yield self._found[position]
            position += 1

    def within(self, domain: Domain) -> frozenset[str]:
        """Return the eligible nodes of a zone or pool."""
        if domain not in self._within:
            self._within[domain] = frozenset(n.name for n in self._nodes_of(domain) if n.name in self)
        return self._within[domain]

    def could_use(self, place: str | Domain) -> bool:
        """Check whether the node, or one in the domain, would be eligible if it were Ready and uncordoned."""
        if place not in self._usable:
            self._usable[place] = any(self._is_eligible(_recovered(n)) for n in self._nodes_of(place))
        return self._usable[place]

    def _nodes_of(self, place: str | Domain) -> Iterator[Node]:
        if isinstance(place, Domain):
            yield from (node for node in self._store.nodes if node.labels.get(place.key) == place.value)
        elif node := self._store.nodes.named("", place):
            yield node

    def count(self, *, up_to: int) -> int:
        """Return the number of eligible nodes, counting no further than `up_to`."""
        self._found += itertools.islice(self._unchecked, max(0, up_to - len(self._found)))
        return min(len(self._found), up_to)


def eligible_nodes(pod: Pod, reach: NodeConstraints, store: Store) -> Eligible:
    """Return the nodes that are Ready, schedulable, large enough, and match the pod's constraints.

    Sidestep's own exclusions and the pods now on the nodes are ignored. Pods with the same constraints share
    one result until a node or a ResourceSlice changes.
    """
    key = (pod.placement, tuple(pod.requests.items()), reach)
    return store.about_nodes(key, lambda: Eligible(pod, reach, store))


def _recovered(node: Node) -> Node:
    taints = tuple(taint for taint in node.taints if not taint.key.startswith(_PASSING_TAINTS))
    return replace(node, ready=True, cordoned=False, taints=taints)


def _accepts(node: Node, placement: Placement) -> bool:
    """Check that the node is schedulable and matches the pod's nodeSelector, affinity and tolerations."""
    return (
        node.ready
        and not node.cordoned
        and labels_match(placement.labels, node.labels)
        and node_matches(placement.affinity, node.name, node.labels)
        and all(any(t.tolerates(taint) for t in placement.tolerations) for taint in node.taints)
    )


def slots(requests: Resources, node: Node, held: Resources) -> int:
    """Return how many more pods with these requests fit on a node whose pods already request `held`."""
    sizes = (*requests.items(), ("pods", ONE))
    return max(
        0,
        min((node.allocatable.get(name, 0) - held.get(name, 0)) // size for name, size in sizes if size > 0),
    )


def _is_large_enough(node: Node, requests: Resources, store: Store) -> bool:
    """Check that the pod would fit on the node if it were empty."""
    rest, devices = split_requests(requests, node, store)
    return slots(rest, node, {}) > 0 and all(
        untainted_devices(node.name, driver, store) >= count for driver, count in devices.items()
    )


def _meets_constraints(node: Node, reach: NodeConstraints, store: Store) -> bool:
    """Check that the pod's volumes and DRA devices are available on the node."""
    return all(node_matches(selector, node.name, node.labels) for selector in reach.selectors) and (
        not reach.drivers or offers_driver(node.name, reach.drivers, store)
    )
