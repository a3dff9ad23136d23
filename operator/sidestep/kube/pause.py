"""Reads and sets `sidestep pause`. It is stored in a Lease that no manifest holds, so GitOps leaves it."""

import math

from sidestep.kube.client import ApiError, Client
from sidestep.kube.resources import LEASES
from sidestep.model.times import format_time, parse_time

NAME = "sidestep-pause"
_UNTIL = "sidestep.dev/paused-until"


async def paused_until(client: Client, namespace: str) -> float:
    """Return when the pause ends: 0 if there is none, and infinity if it has no end."""
    lease = await client.get(LEASES, namespace, NAME)
    if lease is None:
        return 0.0
    try:
        return parse_time((lease["metadata"].get("annotations") or {}).get(_UNTIL)) or math.inf
    except ValueError:
        return math.inf


async def pause(client: Client, namespace: str, until: float | None) -> None:
    annotations = {_UNTIL: format_time(until) if until else ""}
    try:
        await client.create(
            LEASES, {"metadata": {"name": NAME, "namespace": namespace, "annotations": annotations}}
        )
    except ApiError as error:
        if error.status != 409:
            raise
        await client.patch(LEASES, namespace, NAME, {"metadata": {"annotations": annotations}})


async def resume(client: Client, namespace: str) -> bool:
    """End the pause. Return False if there was none."""
    return await client.delete(LEASES, namespace, NAME)
