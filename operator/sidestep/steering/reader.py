"""Gathers a workload's pods with their owners, for the operator and for `explain` alike."""

import contextlib
import time
from collections.abc import Iterable

from msgspec.structs import replace

from sidestep.kube import sources
from sidestep.kube.client import ApiError, Client
from sidestep.kube.owners import ANY_AGE, FRESH, Owners
from sidestep.kube.resources import NAMESPACES, POLICIES
from sidestep.kube.webhooks import covers, steering_scope
from sidestep.model.detour import GROUP_KIND, Detour, detour_name
from sidestep.model.modes import Mode
from sidestep.model.names import POLICY, WORKLOAD_GROUP
from sidestep.model.optin import first, sources_of
from sidestep.model.pod import Pod, parse_pod
from sidestep.model.policy import Policy
from sidestep.model.record import Json, Ref
from sidestep.model.store import Store
from sidestep.model.workload import PodWorkload, came_gated, subject_of
from sidestep.steering.core.evictions import NOT_EVICTED, REFUSED, namespace_brake
from sidestep.steering.core.reasons import Block
from sidestep.steering.core.snapshot import Member, Snapshot, member


def relatives(store: Store, namespace: str, workload: Ref, seeds: Iterable[Pod]) -> list[Pod]:
    """The seeds and every pod that could share their workload, less those that failed without starting."""
    pods = {pod.uid: pod for pod in seeds}
    for controller in {workload.uid, *(pod.controller.uid for pod in pods.values() if pod.controller)}:
        pods.update((pod.uid, pod) for pod in store.pods_by_controller[controller])
    if workload.kind == GROUP_KIND:
        pods.update((pod.uid, pod) for pod in store.pods_by_group[namespace, workload.name])
    # An owner reference can name a UID from any namespace.
    return [p for p in pods.values() if p.namespace == namespace and (p.started_at or p.phase != "Failed")]


async def members_of(
    pods: Iterable[Pod], owners: Owners, store: Store, now: float, *, max_age: float = FRESH
) -> list[Member]:
    subjects: dict[object, PodWorkload] = {}
    found = []
    for pod in list(pods):
        key = (pod.controller or pod.uid, id(pod.annotations), came_gated(pod))
        if key not in subjects:
            # A finished pod's owners, such as a CronJob's old Jobs, are not worth reading anew.
            age = ANY_AGE if pod.phase == "Succeeded" else max_age
            subjects[key] = subject_of(
                pod, await owners.chain(pod.namespace, pod.controller, max_age=age), store, now
            )
        found.append(member(pod, subjects[key], store))
    return found


async def brake_in(namespace: str, owners: Owners, store: Store, now: float) -> Block | None:
    pods = [pod for pod in store.pods.within(namespace) if pod.node and pod.live]
    return namespace_brake(await members_of(pods, owners, store, now, max_age=6 * FRESH), now)


def _template(owner: Ref, body: Json) -> Json:
    """Only the built-in kinds are known to keep a pod template there."""
    spec = (body.get("spec") or {}) if owner.group in ("", "apps", "batch") else {}
    template: Json = ((spec.get("jobTemplate") or {}).get("spec") or spec).get("template") or {}
    return template


def _stored_refusal(detour: Detour, pods: list[Pod]) -> dict[str, tuple[Block, float]]:
    """Only the operator knows that an eviction was tried and refused."""
    return {
        pod.uid: (Block(c.reason, c.message.partition(NOT_EVICTED)[2].rstrip(".")), 0.0)
        for c in detour.conditions
        if c.reason in ("RateLimited", REFUSED)
        for pod in pods
    }


class WorkloadReader:
    def __init__(self, client: Client, namespace: str) -> None:
        self.store = Store()
        # What the user may not read.
        self.unread: list[str] = []
        self._client = client
        self._namespace = namespace
        self._owners = Owners(client)

    async def read(self, *wanted: sources.Source, namespace: str = "") -> None:
        for source in wanted:
            try:
                await sources.fill(self._client, self.store, [source], namespace)
            except ApiError as error:
                if error.status != 403:
                    raise
                self.unread.append(str(source.resource) + ("" if namespace else " of the whole cluster"))

    async def members(self) -> list[Member]:
        """Every pod of the namespace."""
        await sources.fill(self._client, self.store, [sources.PODS, sources.DETOURS], self._namespace)
        await self.read(sources.EVENTS, namespace=self._namespace)
        await self.read(sources.POLICIES)
        with contextlib.suppress(ApiError):
            if body := await self._client.get(NAMESPACES, "", self._namespace):
                sources.NAMESPACES.put(self.store, body)
        return await self._members(list(self.store.pods))

    async def stand_in(self, owner: Ref) -> Member:
        """A pod as `owner` would make it, for a workload that has none just now."""
        template: Json = {"metadata": {"annotations": {WORKLOAD_GROUP: owner.name}}}
        if owner.kind != GROUP_KIND:
            resource = await self._client.find(owner.api_version, owner.kind)
            body = await self._client.get(resource, self._namespace, owner.name) if resource else None
            template = _template(owner, body or {})
        pod = parse_pod(
            {**template, "metadata": {**(template.get("metadata") or {}), "namespace": self._namespace}}
        )
        return (await self._members([pod if owner.kind == GROUP_KIND else replace(pod, controller=owner)]))[0]

    async def _members(self, pods: list[Pod]) -> list[Member]:
        members = await members_of(pods, self._owners, self.store, time.time())
        if not any(entry.startswith(str(POLICIES)) for entry in self.unread):
            return members
        # A policy that the user may not read must not be said to be missing.
        for pod, subject, _ in members:
            places = sources_of([("", pod.annotations)], subject.chain, pod.namespace, self.store)
            if named := first(places, POLICY):
                self.store.policies.put(Policy(name=named[1].strip(), uid=named[1].strip()))
        return await members_of(pods, self._owners, self.store, time.time())

    def detour(self, workload: Ref) -> Detour:
        name = detour_name(workload)
        found = self.store.detours.named(self._namespace, name)
        return found or Detour(namespace=self._namespace, name=name, workload=workload)

    async def snapshot(self, workload: Ref, pods: list[Pod]) -> Snapshot:
        detour = self.detour(workload)
        await self.read(sources.NODES)
        await self.read(*sources.STORAGE, *await sources.dra_sources(self._client), namespace=self._namespace)
        if detour.nodes:
            await self.read(sources.PODS)  # For the room on other nodes.
        # For tenants, who may not read it from the operator's Lease.
        if any("set by --mode" in condition.message for condition in detour.conditions):
            self.store.mode = min(self.store.mode, Mode[detour.mode.upper()])
        webhook = all(condition.reason != "NoSteeringPath" for condition in detour.conditions)
        with contextlib.suppress(ApiError):
            webhook = covers(await steering_scope(self._client), self._namespace, self.store)
        return Snapshot(
            store=self.store,
            detour=detour,
            members=await self._members(pods),
            stored_at={record.name: record.since for record in detour.nodes},
            webhook=webhook,
            refused=_stored_refusal(detour, pods),
            brake=await brake_in(self._namespace, self._owners, self.store, time.time()),
        )
