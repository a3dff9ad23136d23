"""Finds and removes the scheduling gates and labels that Sidestep has put on pods and nodes."""

import asyncio
from collections.abc import AsyncIterator
from typing import NamedTuple

from sidestep.kube import resources
from sidestep.kube.client import ApiError, Client
from sidestep.kube.resources import NODES, PODS, Resource
from sidestep.model.names import NODE_LABEL, OUR_GATES
from sidestep.model.record import Json
from sidestep.model.times import parse_time

_SPARK = ("sparkoperator.k8s.io", "v1beta2")
_WITH_TEMPLATES = (
    resources.DEPLOYMENTS,
    resources.STATEFUL_SETS,
    resources.REPLICA_SETS,
    resources.JOBS,
    resources.CRON_JOBS,
    Resource("apps", "v1", "daemonsets", "DaemonSet"),
    Resource("", "v1", "replicationcontrollers", "ReplicationController"),
    Resource("", "v1", "podtemplates", "PodTemplate"),
    Resource(*_SPARK, "sparkapplications", "SparkApplication"),
    Resource(*_SPARK, "scheduledsparkapplications", "ScheduledSparkApplication"),
)
KINDS_SEARCHED = frozenset(resource.kind for resource in _WITH_TEMPLATES)
_MAX_PASSES = 10


class Trace(NamedTuple):
    """An object that carries a Sidestep gate or label, and the merge patch that removes it."""

    resource: Resource
    namespace: str
    name: str
    what: str
    patch: Json
    # The kind and name of a pod's controller.
    owner: tuple[str, str] | None = None
    created_at: float = 0.0

    def __str__(self) -> str:
        return f"{self.what} from {named(self.resource.kind, self.namespace, self.name)}"


def named(kind: str, namespace: str, name: str) -> str:
    return f"{kind.lower()}/{name}" + (f" in {namespace}" if namespace else "")


async def gated_pods(client: Client) -> list[Trace]:
    """Return the pods that wait at one of Sidestep's scheduling gates."""
    found = []
    # A gated pod has no node yet, so only unscheduled pods are listed.
    async for pod in _each(client, PODS, fields="spec.nodeName="):
        meta, gates = pod["metadata"], pod["spec"].get("schedulingGates") or []
        ours = [gate["name"] for gate in gates if gate["name"] in OUR_GATES]
        if ours and not meta.get("deletionTimestamp"):
            # The patch replaces the whole list. Without the resourceVersion, it could bring back a gate that
            # another controller has just removed.
            patch = {
                "metadata": {"resourceVersion": meta["resourceVersion"]},
                "spec": {"schedulingGates": [gate for gate in gates if gate["name"] not in OUR_GATES]},
            }
            what, created = f"the gate {', '.join(ours)}", parse_time(meta["creationTimestamp"])
            found.append(Trace(PODS, meta["namespace"], meta["name"], what, patch, _controller(pod), created))
    return found


async def labelled_nodes(client: Client) -> list[Trace]:
    patch = {"metadata": {"labels": {NODE_LABEL: None}}}
    return [
        Trace(NODES, "", node["metadata"]["name"], f"the label {NODE_LABEL}", patch)
        async for node in _each(client, NODES, labels=NODE_LABEL)
    ]


async def all_traces(client: Client) -> list[Trace]:
    return [*await gated_pods(client), *await labelled_nodes(client)]


async def sweep(client: Client) -> tuple[list[Trace], list[str]]:
    """Remove every gate and label. Return what was removed, and a message for each failure.

    One failure does not stop the rest.
    """
    removed: list[Trace] = []
    refused: dict[str, str] = {}
    slots = asyncio.Semaphore(8)

    async def remove(trace: Trace) -> None:
        try:
            async with slots:
                await client.patch(trace.resource, trace.namespace, trace.name, trace.patch)
            removed.append(trace)
        except ApiError as error:
            if not error.overtaken:  # After a conflict, the next pass tries again.
                refused[str(trace)] = f"cannot remove {trace}: {error}"

    for _ in range(_MAX_PASSES):
        if not (traces := [trace for trace in await all_traces(client) if str(trace) not in refused]):
            return sorted(removed, key=str), list(refused.values())
        await asyncio.gather(*map(remove, traces))
    return removed, ["new gated pods keep coming; fix their templates and run this again", *refused.values()]


async def gated_templates(client: Client) -> tuple[list[str], list[str]]:
    """Return the objects whose new pods would carry a Sidestep gate, and a message for each failed search."""
    found, problems = [], []
    for resource in _WITH_TEMPLATES:
        try:
            async for body in _each(client, resource):
                if _has_gate(body.get("spec") or body.get("template")) and _makes_pods(resource, body):
                    found.append(
                        named(resource.kind, body["metadata"]["namespace"], body["metadata"]["name"])
                    )
        except ApiError as error:
            if error.status != 404:
                problems.append(f"cannot search {resource}: {error}")
    return found, problems


def _makes_pods(resource: Resource, body: Json) -> bool:
    """Return False for a finished Job, and for a ReplicaSet whose template is a copy of its Deployment's."""
    if resource == resources.REPLICA_SETS:
        return (_controller(body) or ("", ""))[0] != "Deployment"
    if resource == resources.JOBS:
        conditions = (body.get("status") or {}).get("conditions") or ()
        return not any(c["type"] in ("Complete", "Failed") and c["status"] == "True" for c in conditions)
    return True


def _has_gate(root: object) -> bool:
    """Search for a Sidestep gate at any depth, since each kind keeps its pod templates in another field."""
    pending = [root]
    while pending:
        if isinstance(value := pending.pop(), dict):
            gates = value.get("schedulingGates")
            if isinstance(gates, list) and any({"name": name} in gates for name in OUR_GATES):
                return True
            pending += value.values()
        elif isinstance(value, list):
            pending += value
    return False


def _controller(body: Json) -> tuple[str, str] | None:
    owners = body["metadata"].get("ownerReferences") or ()
    return next(((owner["kind"], owner["name"]) for owner in owners if owner.get("controller")), None)


async def _each(client: Client, resource: Resource, **selectors: str) -> AsyncIterator[Json]:
    async for page in client.pages(resource, **selectors):
        for body in page["items"] or ():
            yield body
