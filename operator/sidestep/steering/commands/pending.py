"""Reads what `sidestep explain` needs to say why pods are Pending.

The Store holds what the operator needs. The rest is read here, each part only if the answer depends on it.
"""

import contextlib
from collections.abc import Collection

from sidestep.kube import resources, sources
from sidestep.kube.client import ApiError
from sidestep.kube.resources import Resource
from sidestep.model.base.record import Json, Record, Ref, clip, controller_of
from sidestep.model.cluster.claim import Claim
from sidestep.model.cluster.device_class import DeviceClass
from sidestep.model.cluster.device_slice import DeviceSlice
from sidestep.model.cluster.node import Node
from sidestep.model.cluster.volumes import StorageClass, Volume, VolumeClaim
from sidestep.model.pods.pod import Pod
from sidestep.scheduling.causes import Cause
from sidestep.scheduling.origins import Origin
from sidestep.scheduling.pending import Details, Diagnosis, closed_by_sidestep, diagnose, room_matters_on
from sidestep.scheduling.pod_rules import parse_rules
from sidestep.scheduling.volume_binding import ClaimState, parse_claim_state
from sidestep.steering.commands.neighbours import NeighbourReader
from sidestep.steering.core import pending_notes
from sidestep.steering.core.missing_pods import is_known_controller, last_seen
from sidestep.steering.reader import WorkloadReader

LIMIT_RANGES = Resource("", "v1", "limitranges", "LimitRange")
_CSI_DRIVERS = Resource("storage.k8s.io", "v1", "csidrivers", "CSIDriver", namespaced=False)
_UNREAD_ANTI_AFFINITY = "the anti-affinity of the pods that were not read"
_KINDS: dict[str, type[Record]] = {
    "nodes": Node,
    "pods": Pod,
    "persistentvolumeclaims": VolumeClaim,
    "persistentvolumes": Volume,
    "storageclasses": StorageClass,
    "resourceclaims": Claim,
    "resourceslices": DeviceSlice,
    "deviceclasses": DeviceClass,
}


async def diagnose_pods(reader: WorkloadReader, pods: Collection[Pod]) -> dict[str, Diagnosis]:
    """Return the diagnosis of each pod by its name. They share a namespace, whose snapshot was taken."""
    if not pods:
        return {}
    inquiry = _PendingReader(reader, next(iter(pods)).namespace)
    return {pod.name: pending_notes.gated(pod) if pod.gates else await inquiry.diagnose(pod) for pod in pods}


async def controller_body(reader: WorkloadReader, namespace: str, ref: Ref | None) -> Json | None:
    """Return a built-in controller, unless it is gone or forbidden. The explanation says so elsewhere."""
    if not (ref and is_known_controller(ref)):
        return None
    resource = await reader.client.find(ref.api_version, ref.kind)
    return await reader.get(resource, namespace, ref.name) if resource else None


class _PendingReader:
    def __init__(self, reader: WorkloadReader, namespace: str) -> None:
        self._reader, self._store, self._namespace = reader, reader.store, namespace
        self._neighbours = NeighbourReader(reader, namespace)
        self._listings: dict[Resource, list[Json] | None] = {}
        self._has_all_claims = False

    async def diagnose(self, pod: Pod) -> Diagnosis:
        body = await self._reader.get(resources.PODS, pod.namespace, pod.name) if pod.uid else None
        if body and body["metadata"].get("uid") != pod.uid:
            body = None
        said = pending_notes.scheduler_message(pod, body)
        details = Details(
            rules=parse_rules(body) if body else None,
            neighbours=self._neighbours.pods,
            namespace_labels=self._neighbours.namespace_labels,
            claims=await self._claims(pod, body),
        )
        nodes = await self._read_room(pod, details)
        if nodes:
            await self._read_for_own_rules(details, nodes)

        def judge() -> Diagnosis:
            left = self._reader.left_unread(nodes)
            return diagnose(pod, self._store, self._unread(), details, unread_nodes=left)

        found = judge()
        if body and await self._read_near_anti_affinity(found):
            found = judge()
        # Any pod in the cluster may keep this one out of a zone, but the scheduler says so if one does.
        if (
            body
            and found.having(Cause.OTHER)
            and not found.waits
            and (not said or "existing pods anti" in said)
        ):
            if self._reader.too_many_pods:
                found = found._replace(unchecked=(_UNREAD_ANTI_AFFINITY, *found.unchecked))
            else:
                if not await self._read_all_anti_affinity():
                    details.unchecked.append(_UNREAD_ANTI_AFFINITY)
                found = judge()
        found = found._replace(scheduler_message=said)
        return await self._with_notes(pod, body, found) if body else found

    def _unread(self) -> set[type[Record]]:
        plurals = {entry.split()[0].partition(".")[0] for entry in self._reader.unread}
        return {k for plural, k in _KINDS.items() if plural in plurals or (k is Pod and self._store.partial)}

    async def _listing(self, resource: Resource) -> list[Json] | None:
        if resource not in self._listings:
            self._listings[resource] = await self._reader.items(resource, self._namespace)
        return self._listings[resource]

    async def _read_room(self, pod: Pod, details: Details) -> list[str]:
        """Return the nodes that could take the pod when empty, having read what their pods hold."""
        reader, store = self._reader, self._store
        # Not all may be read, and the nodes that Sidestep has closed tell whether it is the reason.
        closed = set(closed_by_sidestep(pod, store))
        nodes = sorted(
            room_matters_on(pod, store, self._unread(), details), key=lambda n: (n not in closed, n)
        )
        if Pod not in self._unread():
            await reader.read_room([], lambda: [store.held_on(name) for name in nodes])
        # Devices are held by the claims of every namespace.
        wants_devices = pod.claims or any("/" in name for name in pod.requests)
        is_read = self._has_all_claims or Claim in self._unread()
        if wants_devices and not is_read and any(store.slices_by_node[name] for name in nodes):
            await reader.read(*(await sources.dra_sources(reader.client))[:1])
            self._has_all_claims = True
        return nodes

    async def _read_for_own_rules(self, details: Details, nodes: list[str]) -> None:
        if not (rules := details.rules):
            return
        if rules.ports and not await self._neighbours.on_nodes(nodes):
            details.unchecked.append("the host ports of the pods that were not read")
        details.has_partners = all([await self._neighbours.selected_by(term) for term in rules.affinity])
        if not details.has_partners:
            details.unchecked.append("its pod affinity, since not all of the pods that it selects were read")
        if not all([await self._neighbours.selected_by(term) for term in rules.anti_affinity]):
            details.unchecked.append("its anti-affinity to the pods that were not read")

    def _may_repel(self, node: str) -> bool:
        return any(pod.placement.one_per_node for pod in self._store.pods_on_node[node])

    async def _read_near_anti_affinity(self, found: Diagnosis) -> bool:
        """Read the rules of pods in the namespace and on the nodes that are left. Return whether any were."""
        if not (left := found.having(Cause.OTHER, Cause.SIDESTEP)):
            return False
        in_namespace = any(
            p.node and p.placement.one_per_node for p in self._store.pods.within(self._namespace)
        )
        if in_namespace:
            await self._neighbours.in_namespace()
        if nodes := list(filter(self._may_repel, left)):
            await self._neighbours.on_nodes(nodes)
        return in_namespace or bool(nodes)

    async def _read_all_anti_affinity(self) -> bool:
        if Pod in self._unread():
            return False
        if self._reader.has_all_pods:
            return await self._neighbours.on_nodes(
                [n.name for n in self._store.nodes if self._may_repel(n.name)]
            )
        return await self._neighbours.everywhere()

    async def _claims(self, pod: Pod, body: Json | None) -> dict[str, ClaimState]:
        volumes = (body["spec"].get("volumes") or ()) if body else ()
        ephemeral = [f"{pod.name}-{volume['name']}" for volume in volumes if volume.get("ephemeral")]
        return {name: await self._claim(name) for name in (*pod.volume_claims, *ephemeral)}

    async def _claim(self, name: str) -> ClaimState:
        reader = self._reader
        # A pod's claimName may be any text, and the API server refuses some in a path.
        known = self._store.volume_claims.named(self._namespace, name)
        if not (known and (claim := await reader.get(resources.VOLUME_CLAIMS, self._namespace, name))):
            return ClaimState()
        if (state := parse_claim_state(claim)).phase != "Pending":
            return state
        state = parse_claim_state(claim, await self._listing(resources.VOLUMES))
        fields = f"involvedObject.uid={claim['metadata']['uid']},type=Warning"
        if events := await reader.items(resources.EVENTS, self._namespace, fields):
            state = state._replace(event=clip(max(events, key=last_seen).get("message") or ""))
        is_listed = self._store.storage_classes.named("", state.storage_class)
        if is_listed and (storage := await reader.get(resources.STORAGE_CLASSES, "", state.storage_class)):
            state = state._replace(binds_late=storage.get("volumeBindingMode") == "WaitForFirstConsumer")
            # No CSI driver's name has a slash.
            if "/" not in (provisioner := storage["provisioner"]):
                with contextlib.suppress(ApiError):
                    state = state._replace(
                        no_driver=not await reader.client.get(_CSI_DRIVERS, "", provisioner)
                    )
        return state

    async def _with_notes(self, pod: Pod, body: Json, found: Diagnosis) -> Diagnosis:
        reader, namespace = self._reader, self._namespace
        if pending_notes.is_unanswered(pod, found):
            scheduler = body["spec"].get("schedulerName") or pending_notes.DEFAULT_SCHEDULER
            name = "kube-scheduler" if scheduler == pending_notes.DEFAULT_SCHEDULER else scheduler
            lease = None
            with contextlib.suppress(ApiError):  # Not every schedulerName is valid as a Lease's name.
                lease = await reader.client.get(resources.LEASES, "kube-system", name)
            wait = pending_notes.no_answer(pod, scheduler, lease, reader.client.clock.now())
            found = found._replace(waits=(wait,))
        controller = await controller_body(reader, namespace, pod.controller)
        above = controller_of(controller["metadata"]) if controller else None
        deployment = (
            await controller_body(reader, namespace, above) if above and above.kind == "Deployment" else None
        )
        defaulted = "kubernetes.io/limit-ranger" in (body["metadata"].get("annotations") or ())
        limit_ranges = (
            await self._listing(LIMIT_RANGES) if defaulted and pending_notes.short_resources(found) else ()
        )
        origin = Origin(body, controller, deployment, tuple(limit_ranges or ()))
        return found._replace(notes=tuple(pending_notes.notes_on(pod, origin, found, self._store)))
