"""The kopf handlers: a change to a pod, a node or a ResourceClaim that may need a decision enters here.

One call stores all the events that were read together, which wait in `runtime/feed.py`. The Store's listeners
queue the work that each change calls for, so no handler waits for the API. Only `on.event` is used, because
kopf's other handlers write to the objects that they handle. Pod events are stored without a call if
`is_routine` accepts them all. Every other resource is followed by `runtime/informer.py`.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import kopf

from sidestep.model.base.names import EXCLUSIONS
from sidestep.model.base.record import Json
from sidestep.model.cluster.claim import Claim
from sidestep.model.cluster.node import Node
from sidestep.model.pods.pod import Pod, without_field_managers
from sidestep.runtime.feed import Feed
from sidestep.runtime.reflector import Reflector

# One resource's feeds by namespace, or a single one under "". kopf passes this to a handler as `param`.
Feeds = Mapping[str, Feed]
_STARTING = ("ContainerCreating", "PodInitializing")


async def on_pod_event(namespace: str, param: Feeds, **_: Any) -> None:
    """Store the changed pods. Steering then looks for failures and gates, and claims at reservations."""
    await param[namespace].store_waiting()


async def on_node_event(param: Feeds, **_: Any) -> None:
    """Store the changed nodes. Steering then revisits workloads that avoid them, and capacity recounts."""
    await param[""].store_waiting()


async def on_resource_claim_event(namespace: str, param: Feeds, **_: Any) -> None:
    """Store the changed ResourceClaims. Claims then looks for reservations of pods that are gone."""
    await param[namespace].store_waiting()


def is_routine(pod: Json) -> bool:
    """Return whether the pod is simply waiting, starting, running or leaving, with no failure, gate or claim.

    This only chooses the way in. A wrong yes loses nothing, since the pod is parsed and stored all the same.
    """
    spec, status = pod.get("spec") or {}, pod.get("status") or {}
    if spec.get("schedulingGates") or spec.get("resourceClaims"):
        return False
    if "deletionTimestamp" in pod["metadata"] and status.get("containerStatuses"):
        return True  # Most containers exit with an error when they are stopped.
    if status.get("phase") == "Failed":
        return False
    if not spec.get("nodeName"):
        # The scheduler adds a condition when it finds no node. That matters only if we have excluded some.
        return not (status.get("conditions") and EXCLUSIONS in (pod["metadata"].get("annotations") or ()))
    for key in ("initContainerStatuses", "containerStatuses"):
        for container in status.get(key) or ():
            state = container.get("state") or {}
            if "waiting" in state and state["waiting"].get("reason") not in _STARTING:
                return False
            if "terminated" in state and state["terminated"].get("exitCode"):
                return False
    return True


def subscribe(registry: kopf.OperatorRegistry, reflectors: Sequence[Reflector]) -> list[Feed]:
    """Register the handlers with kopf, and return a Feed for each reflector that they serve.

    They are not decorated, because only discovery tells which version of ResourceClaims is served, if any.
    """
    handlers: dict[type, Any] = {Pod: on_pod_event, Node: on_node_event, Claim: on_resource_claim_event}
    feeds: list[Feed] = []
    for kind, handler in handlers.items():
        if fed := [reflector for reflector in reflectors if reflector.source.kind is kind]:
            group, version, plural = fed[0].source.resource[:3]
            param = {
                m.namespace: Feed(m, is_routine, trim=without_field_managers) if kind is Pod else Feed(m)
                for m in fed
            }
            feeds += param.values()
            kopf.on.event(group=group, version=version, plural=plural, param=param, registry=registry)(
                handler
            )
    return feeds
