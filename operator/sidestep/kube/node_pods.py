"""Reads other namespaces' pods for `sidestep explain`, and only as many as the decision depends on.

A decision asks whether some nodes have room, and whether any pod has a lower priority. It usually needs the
pods of one or two nodes, where the cluster may have 150,000.
"""

import asyncio
import itertools
from collections.abc import Callable, Collection, Sequence

from sidestep.kube import sources
from sidestep.kube.client import ApiError, Client
from sidestep.kube.resources import PODS, Resource
from sidestep.model.base.record import Json
from sidestep.model.pods.requests import Resources
from sidestep.model.store.store import Store

_UNFINISHED = "status.phase!=Succeeded,status.phase!=Failed"
# Past this many nodes, as on a full cluster, one listing is quicker than a request for each.
_MAX_NODES = 200
# The pods of this many nodes show whether that listing would be far too long.
_SAMPLE_NODES = 20
# If it would, only this many are read of those that were asked about. Most stay unknown whatever it is.
_FIRST_NODES = 50
_READS_AT_ONCE = 10
# Two or three seconds of listing.
MOST_PODS = 10_000
_PRIORITY_CLASSES = Resource("scheduling.k8s.io", "v1", "priorityclasses", "PriorityClass", namespaced=False)
# Probes last a second or two, so their class does not show that pods of a low priority are running.
_PROBE_CLASS = "sidestep-probe"


class ReadTrackingStore(Store):
    """A Store that notes what it has been asked about the pods of the whole cluster.

    A listing of all namespaces stops after `most_pods`.
    """

    def __init__(self, *, most_pods: float = MOST_PODS) -> None:
        super().__init__()
        self.most_pods = most_pods
        # In the order of asking.
        self.nodes_asked: dict[str, None] = {}
        self.nodes_read: set[str] = set()
        self.priority_asked = False
        self.has_all_pods = False
        # Whether the cluster has more than `most_pods`, and whether nodes were left unread because of it.
        self.too_many_pods = False
        self.sampled = False

    def left_unread(self, node: str) -> bool:
        return self.sampled and node not in self.nodes_read

    def held_on(self, node: str) -> Resources:
        """Return what the node's pods request. One that was left unread counts as full, as in `has_room`."""
        self.nodes_asked[node] = None
        record = self.nodes.named("", node)
        return record.allocatable if record and self.left_unread(node) else super().held_on(node)

    @property
    def lowest_priority(self) -> int:
        self.priority_asked = True
        return super().lowest_priority


async def read_room(
    client: Client, store: ReadTrackingStore, priorities: Sequence[int], decide: Callable[[], object]
) -> None:
    """Repeat `decide`, and read the pods that it has asked about, until it asks about no others.

    `priorities` are those of the pods that are being decided on. If it asks about many nodes of a cluster
    with too many pods, only the first are read.
    """

    def found_lower() -> bool:
        return store.lowest_priority < min(priorities)

    def unread_nodes() -> set[str]:
        wanted = itertools.islice(store.nodes_asked, _FIRST_NODES if store.sampled else _MAX_NODES)
        return set(wanted) - store.nodes_read

    priority_read = not priorities
    store.nodes_asked.clear()
    while not store.has_all_pods:
        decide()
        if store.priority_asked and not priority_read:
            priority_read = True
            if not found_lower() and await _may_be_lower(client, max(priorities)):
                await _read_all(client, store, found_lower)
        elif len(store.nodes_asked) > _MAX_NODES and not store.sampled:
            # Twice the limit, since it is only an estimate.
            store.too_many_pods = store.too_many_pods or await _estimate(client, store) > 2 * store.most_pods
            await _read_all(client, store, lambda: False)
            store.sampled = store.too_many_pods
        elif unread := unread_nodes():
            await _read_nodes(client, store, unread)
        else:
            return


async def _estimate(client: Client, store: ReadTrackingStore) -> float:
    """Estimate the number of the cluster's unfinished pods, by reading those of some evenly spread nodes."""
    nodes = sorted(node.name for node in store.nodes)
    if not (sample := nodes[:: max(1, len(nodes) // _SAMPLE_NODES)]):
        return 0
    await _read_nodes(client, store, sample)
    return sum(len(store.pods_on_node[node]) for node in sample) * len(nodes) / len(sample)


async def _read_nodes(client: Client, store: ReadTrackingStore, nodes: Collection[str]) -> None:
    """Read the pods of those nodes that have not been read, a few nodes at a time."""
    unread = iter(set(nodes) - store.nodes_read)

    async def read() -> None:
        for node in unread:
            # Only the API server's cache has an index by node. etcd would be read whole for each.
            async for page in client.pages(PODS, fields=f"spec.nodeName={node},{_UNFINISHED}", cached=True):
                _put(page, store)
            store.nodes_read.add(node)

    for error in await asyncio.gather(*(read() for _ in range(_READS_AT_ONCE)), return_exceptions=True):
        if error:
            raise error


async def _read_all(client: Client, store: ReadTrackingStore, enough: Callable[[], bool]) -> None:
    """List the cluster's unfinished pods, until there are `enough` or too many."""
    if store.too_many_pods:
        return
    count = 0
    async for page in client.pages(PODS, fields=_UNFINISHED):
        count += _put(page, store)
        store.has_all_pods = not page["metadata"].get("continue")
        if store.has_all_pods or enough():
            return
        if count >= store.most_pods:
            store.too_many_pods = True
            return


def _put(page: Json, store: Store) -> int:
    for body in page["items"] or ():
        sources.PODS.put(store, body)
    return len(page["items"] or ())


async def _may_be_lower(client: Client, priority: int) -> bool:
    """Return whether the PriorityClasses allow a pod of a lower priority. A pod without a class has 0."""
    try:
        classes = await client.items(_PRIORITY_CLASSES)
    except ApiError as error:
        if error.status != 403:
            raise
        return True
    return min([0, *(c["value"] for c in classes if c["metadata"]["name"] != _PROBE_CLASS)]) < priority
