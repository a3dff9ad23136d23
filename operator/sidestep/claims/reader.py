"""Reads claims, and the pods around them, straight from the API server."""

from collections.abc import Collection

from sidestep.claims.core.report import Report, parse_report
from sidestep.claims.core.snapshot import mentioned
from sidestep.kube import resources, sources
from sidestep.kube.client import ApiError, Client, selector_error
from sidestep.kube.resources import Resource
from sidestep.kube.sources import Source
from sidestep.model.claim import Claim
from sidestep.model.names import GROUP
from sidestep.model.pod import Pod, parse_pod
from sidestep.model.store import Store

REPORTS = Source(
    Resource(GROUP, "v1alpha1", "resourceclaimreports", "ResourceClaimReport"), Report, parse_report
)


async def live_pods(client: Client, namespace: str, claims: Collection[Claim]) -> list[Pod]:
    """Every pod that could bear on these claims, as of a moment after they were read.

    It takes a list, since a pod that names a claim need not be named by it. A pod that cannot be parsed
    raises: to skip it would be to call it gone.
    """
    wanted = {name for claim in claims for name in mentioned(claim)}
    return [
        parse_pod(body)
        async for page in client.pages(resources.PODS, namespace)
        for body in page["items"] or ()
        if body["spec"].get("resourceClaims") or body["metadata"]["name"] in wanted
    ]


async def read_claims(
    client: Client, store: Store, claims: Source, namespace: str, *, labels: str = ""
) -> bool:
    """Fills the Store for a report. False if the user may not list nodes, which are then left out."""
    # Claims first: a pod that is missing from a later list is truly gone.
    try:
        bodies = await client.items(claims.resource, namespace, labels=labels)
    except ApiError as error:
        raise selector_error(labels, error) from None
    for body in bodies:
        claims.put(store, body)
    if not len(store.claims):
        return True
    await sources.fill(client, store, [sources.PODS], namespace)
    try:
        await sources.fill(client, store, [sources.NODES])
    except ApiError as error:
        if error.status != 403:
            raise
        return False
    return True
