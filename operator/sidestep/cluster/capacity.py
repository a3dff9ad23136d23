"""What capacity reads from the cluster."""

from collections.abc import Sequence

from sidestep.capacity.stored import StoredCapacity, parse_stored
from sidestep.cluster.client import ApiError, Client
from sidestep.cluster.resources import NODES, Resource
from sidestep.cluster.sources import Source
from sidestep.model.errors import SidestepError
from sidestep.model.names import GROUP

CLUSTER_CAPACITIES = Resource(GROUP, "v1alpha1", "clustercapacities", "ClusterCapacity", namespaced=False)
STORED = Source(CLUSTER_CAPACITIES, StoredCapacity, parse_stored)


async def forbidden(client: Client, sources: Sequence[Source], namespace: str = "") -> list[str]:
    """Those that the user may not list. Asking first names all missing rights before a long read."""
    refused = []
    for source in sources:
        try:
            await client.request("GET", source.resource.path(namespace), params={"limit": "1"})
        except ApiError as error:
            if error.status == 403:
                refused.append(str(source.resource))
            elif error.status != 404:
                raise
    return refused


async def matching_nodes(client: Client, selector: str) -> set[str]:
    """The API server judges the selector, so that it means what it means to kubectl."""
    try:
        pages = client.pages(NODES, labels=selector)
        return {item["metadata"]["name"] async for page in pages for item in page["items"] or ()}
    except ApiError as error:
        raise selector_error(selector, error) from None


def selector_error(selector: str, error: ApiError) -> SidestepError:
    if selector and error.status == 400:
        return SidestepError(f"{selector[:80]!r} is not a label selector: {error}")
    return error
