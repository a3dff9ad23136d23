"""Reads other namespaces' pods for `sidestep explain`, and only as many as the decision depends on.

A decision asks whether some nodes have room, and whether any pod has a lower priority. It usually needs the
pods of one or two nodes, where the cluster may have 150,000.
"""

from collections.abc import Callable, Sequence

from sidestep.kube import sources
from sidestep.kube.client import ApiError, Client
from sidestep.kube.resources import PODS, Resource
from sidestep.model.requests import Resources
from sidestep.model.store import Store

_UNFINISHED = "status.phase!=Succeeded,status.phase!=Failed"
# Past this many nodes, as on a full cluster, one listing is quicker than a request for each.
_MAX_NODES = 200
_PRIORITY_CLASSES = Resource("scheduling.k8s.io", "v1", "priorityclasses", "PriorityClass", namespaced=False)
# Probes last a second or two, so their class does not show that pods of a low priority are running.
_PROBE_CLASS = "sidestep-probe"


class QuestionedStore(Store):
    """A Store that notes what it has been asked about the pods of the whole cluster."""

    def __init__(self) -> None:
        super().__init__()
        self.nodes_asked: set[str] = set()
        self.nodes_read: set[str] = set()
        self.priority_asked = False
        self.has_all_pods = False

    def held_on(self, node: str) -> Resources:
        self.nodes_asked.add(node)
        return super().held_on(node)

    @property
    def lowest_priority(self) -> int:
        self.priority_asked = True
        return super().lowest_priority


async def read_room(
    client: Client, store: QuestionedStore, priorities: Sequence[int], decide: Callable[[], object]
) -> None:
    """Repeat `decide`, and read the pods that it has asked about, until it asks about no others.

    `priorities` are those of the pods that are being decided on.
    """

    async def read(fields: str, enough: Callable[[], bool] = lambda: False) -> None:
        async for page in client.pages(PODS, fields=fields):
            for body in page["items"] or ():
                sources.PODS.put(store, body)
            if enough():
                break

    def found_lower() -> bool:
        return store.lowest_priority < min(priorities)

    priority_read = not priorities
    while not store.has_all_pods:
        decide()
        if store.priority_asked and not priority_read:
            priority_read = True
            if not found_lower() and await _may_be_lower(client, max(priorities)):
                await read(_UNFINISHED, found_lower)
        elif len(store.nodes_asked) > _MAX_NODES:
            await read(_UNFINISHED)
            store.has_all_pods = True
        elif unread := store.nodes_asked - store.nodes_read:
            for node in unread:
                await read(f"spec.nodeName={node},{_UNFINISHED}")
            store.nodes_read |= unread
        else:
            return


async def _may_be_lower(client: Client, priority: int) -> bool:
    """Return whether the PriorityClasses allow a pod of a lower priority. A pod without a class has 0."""
    try:
        classes = await client.items(_PRIORITY_CLASSES)
    except ApiError as error:
        if error.status != 403:
            raise
        return True
    return min([0, *(c["value"] for c in classes if c["metadata"]["name"] != _PROBE_CLASS)]) < priority
