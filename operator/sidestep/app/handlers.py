"""The kopf handlers: every change to a pod, a node or a ResourceClaim enters the operator here.

Each passes the event to its Mirror. That updates the Store, whose listeners queue the work that the change
calls for, so no handler waits for the API. Only `on.event` is used, because kopf's other handlers write to
the objects that they handle. Every other resource is followed by `runtime/informer.py`.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import kopf

from sidestep.model.claim import Claim
from sidestep.model.node import Node
from sidestep.model.pod import Pod
from sidestep.runtime.mirror import Mirror

# One resource's mirrors by namespace, or a single one under "". kopf passes this to a handler as `param`.
Mirrors = Mapping[str, Mirror]


async def on_pod_event(event: Any, namespace: str | None, param: Mirrors, **_: Any) -> None:
    """Store the pod. Steering then checks it for a failure or a gate, and claims checks its reservations."""
    _mirror(param, namespace).on_event(event["type"], event["object"])


async def on_node_event(event: Any, param: Mirrors, **_: Any) -> None:
    """Store the node. Steering then revisits the workloads that avoid it, and capacity counts it anew."""
    param[""].on_event(event["type"], event["object"])


async def on_resource_claim_event(event: Any, namespace: str | None, param: Mirrors, **_: Any) -> None:
    """Store the ResourceClaim. Claims then checks whether it is reserved for pods that are gone."""
    _mirror(param, namespace).on_event(event["type"], event["object"])


def subscribe(registry: kopf.OperatorRegistry, mirrors: Sequence[Mirror]) -> list[Mirror]:
    """Register the handlers with kopf, and return the mirrors that they feed.

    They are not decorated, because only discovery tells which version of ResourceClaims is served, if any.
    """
    handlers: dict[type, Any] = {Pod: on_pod_event, Node: on_node_event, Claim: on_resource_claim_event}
    for kind, handler in handlers.items():
        if fed := [mirror for mirror in mirrors if mirror.source.kind is kind]:
            group, version, plural = fed[0].source.resource[:3]
            param = {mirror.namespace: mirror for mirror in fed}
            kopf.on.event(group=group, version=version, plural=plural, param=param, registry=registry)(
                handler
            )
    return [mirror for mirror in mirrors if mirror.source.kind in handlers]


def _mirror(mirrors: Mirrors, namespace: str | None) -> Mirror:
    return mirrors.get("") or mirrors[namespace or ""]
