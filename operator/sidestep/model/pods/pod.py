"""The record of a pod."""

import re
import sys
import zlib
from functools import lru_cache
from operator import itemgetter

import msgspec

from sidestep.model.base import names
from sidestep.model.base.record import (
    Json,
    Labels,
    Record,
    Ref,
    clip,
    controller_of,
    identity,
    our_annotations,
    shared,
)
from sidestep.model.base.times import parse_time
from sidestep.model.base.version import NEWEST, Version
from sidestep.model.pods import kueue
from sidestep.model.pods.containers import (
    Trouble,
    first_start,
    is_created,
    only_init_ran,
    parse_trouble,
    statuses_of,
    troubles_of,
)
from sidestep.model.pods.exclusions import Exclusions, parse_exclusions
from sidestep.model.pods.placement import Placement, parse_placement
from sidestep.model.pods.requests import Resources, cached_requests
from sidestep.model.pods.tools import tool_group, with_annotations

HAS_NODE_NAME = "it was created with a nodeName"
_NAME = itemgetter("name")


class PodClaim(msgspec.Struct, frozen=True, gc=False):
    """A DRA claim that a pod uses. One from a template has no name until it has been made."""

    name: str
    template: str = ""


class Pod(Record, frozen=True, kw_only=True, gc=False):
    labels: Labels = {}
    # Our own, and those that a policy's `groupBy` reads.
    annotations: Labels = {}
    controller: Ref | None = None
    # For a pod without a controller, a digest of its images, which stands in as its revision.
    images: str = ""
    created_at: float = 0.0
    deleted_at: float = 0.0

    node: str = ""
    # Why steering has no say in where this pod runs, if so.
    exempt: str = ""
    gates: tuple[str, ...] = ()
    placement: Placement = Placement()
    requests: Resources = {}
    priority: int = 0
    preempts: bool = True
    host_network: bool = False
    runtime_class: str = ""
    volume_claims: tuple[str, ...] = ()
    # The storage classes of its generic ephemeral volumes; None is the default class.
    ephemeral_classes: tuple[str | None, ...] = ()
    claims: tuple[PodClaim, ...] = ()
    # The extended resources in `requests` for which the scheduler has allocated DRA devices.
    dra_resources: tuple[str, ...] = ()
    in_pod_group: bool = False

    phase: str = "Pending"
    reason: str = ""
    message: str = ""
    # The reason and message of the condition PodScheduled=False.
    unscheduled: Trouble | None = None
    bound_at: float = 0.0
    # Whether a kubelet has reported on it.
    kubelet_reported: bool = False
    has_sandbox: bool = False
    # The runtime has created one of its containers, which may not have started.
    has_container: bool = False
    # When a container first ran, an init container too; 0 if none has.
    started_at: float = 0.0
    troubles: tuple[Trouble, ...] = ()

    # Its Job has not counted it yet.
    job_tracked: bool = False
    index_failures: int = 0
    # The drivers of its inline CSI volumes.
    inline_csi_drivers: tuple[str, ...] = ()
    restart_policy: str = "Always"
    has_fs_group: bool = False
    # When it last turned Ready; 0 while it is not.
    ready_since: float = 0.0
    was_ready: bool = False
    # Its init containers have all succeeded, and no other container has run.
    only_init_ran: bool = False
    # Its images without their tags, by which one-off Jobs are known to run the same program.
    program: str = ""
    # The name that a known tool's labels give it, such as "airflow/sales/load".
    tool_group: str = ""

    @property
    def short_uid(self) -> str:
        """The start of its UID, by which Detours, NodeHealths and the history list counted pods."""
        return self.uid[:8]

    @property
    def finished(self) -> bool:
        return self.phase in ("Succeeded", "Failed")

    @property
    def live(self) -> bool:
        return not self.finished and not self.deleted_at

    @property
    def waiting(self) -> bool:
        """Bound to a node, where nothing in it has run."""
        return bool(self.node) and self.live and not self.started_at

    @property
    def exclusions(self) -> Exclusions:
        return parse_exclusions(self.annotations.get(names.EXCLUSIONS))

    @property
    def revision(self) -> str:
        uid = self.controller.uid if self.controller else self.images
        template = self.labels.get("controller-revision-hash")
        return f"{uid}/{template}" if template else uid

    @property
    def ref(self) -> Ref:
        return Ref("v1", "Pod", self.name, self.uid)


def parse_pod(body: Json, *, version: Version = NEWEST, keep: frozenset[str] = frozenset()) -> Pod:
    """Parse a pod. Of the annotations that are not ours, only those in `keep` are kept."""
    meta, spec, status = body["metadata"], body.get("spec") or {}, body.get("status") or {}
    annotations = our_annotations(meta)
    controller = controller_of(meta)
    conditions = {c["type"]: c for c in status.get("conditions") or ()}
    scheduled = conditions.get("PodScheduled") or {}
    containers = statuses_of(status)
    created_at = parse_time(meta.get("creationTimestamp"))
    # A kubelet whose clock is behind reports times from before the pod existed.
    bound_at = max(parse_time(scheduled.get("lastTransitionTime") or status.get("startTime")), created_at)
    started_at = first_start(status, containers, conditions.get("ContainersReady", {}), bound_at)
    gates = tuple(map(_NAME, spec.get("schedulingGates") or ()))
    volume_claims, ephemeral_classes, inline_csi_drivers = _volumes(spec)
    index_failures = (meta.get("annotations") or {}).get("batch.kubernetes.io/job-index-failure-count", "")
    ready = conditions.get("Ready") or {}
    is_ready, ready_changed = ready.get("status") == "True", parse_time(ready.get("lastTransitionTime"))
    return Pod(
        **identity(body),
        labels=shared(meta.get("labels")),
        annotations=with_annotations(annotations, meta, keep) if keep else annotations,
        tool_group=tool_group(meta),
        controller=controller,
        images="" if controller else _images(spec),
        created_at=created_at,
        deleted_at=parse_time(meta.get("deletionTimestamp")),
        node=sys.intern(spec.get("nodeName") or ""),
        exempt=_exemption(meta, controller),
        gates=gates,
        placement=parse_placement(spec, annotations.get(names.EXCLUSIONS)),
        requests=cached_requests(spec, status, version),
        priority=spec.get("priority") or 0,
        preempts=spec.get("preemptionPolicy") != "Never",
        host_network=bool(spec.get("hostNetwork")),
        runtime_class=sys.intern(spec.get("runtimeClassName") or ""),
        volume_claims=volume_claims,
        ephemeral_classes=ephemeral_classes,
        claims=_claims(spec, status),
        dra_resources=_dra_resources(status),
        in_pod_group=bool((spec.get("schedulingGroup") or {}).get("podGroupName")),
        phase=sys.intern(status.get("phase") or "Pending"),
        reason=sys.intern(clip(status.get("reason") or "", 128)),
        message=sys.intern(clip(status.get("message") or "")),
        unscheduled=parse_trouble(scheduled) if scheduled.get("status") == "False" else None,
        bound_at=bound_at,
        kubelet_reported=bool(containers or status.get("startTime")),
        has_sandbox=conditions.get("PodReadyToStartContainers", {}).get("status") == "True",
        has_container=any(map(is_created, containers)),
        started_at=started_at and max(started_at, bound_at),
        troubles=troubles_of(containers),
        job_tracked=names.JOB_FINALIZER in (meta.get("finalizers") or ()),
        index_failures=int(index_failures[:10]) if index_failures.isdecimal() else 0,
        program=_program(tuple([container.get("image", "") for container in spec.get("containers") or ()])),
        inline_csi_drivers=inline_csi_drivers,
        restart_policy=sys.intern(spec.get("restartPolicy") or "Always"),
        has_fs_group=(spec.get("securityContext") or {}).get("fsGroup") is not None,
        ready_since=(ready_changed or bound_at) if is_ready else 0.0,
        # A kubelet sets Ready to False as it takes the pod up, so a later change means that it was True.
        was_ready=is_ready or ready_changed > (parse_time(status.get("startTime")) or bound_at) + 1,
        only_init_ran=only_init_ran(status),
    )


def _volumes(spec: Json) -> tuple[tuple[str, ...], tuple[str | None, ...], tuple[str, ...]]:
    """Return the pod's claims, the storage classes of its ephemeral volumes, and its inline CSI drivers."""
    claims, classes, drivers = [], [], []
    for volume in spec.get("volumes") or ():
        if claim := volume.get("persistentVolumeClaim"):
            claims.append(claim["claimName"])
        if ephemeral := volume.get("ephemeral"):
            classes.append(ephemeral["volumeClaimTemplate"]["spec"].get("storageClassName"))
        if csi := volume.get("csi"):
            drivers.append(sys.intern(csi["driver"]))
    return tuple(claims), tuple(classes), tuple(drivers)


@lru_cache(maxsize=256)
def _program(images: tuple[str, ...]) -> str:
    untagged = (re.sub(r"(:[^/@:]*)?(@.*)?$", "", image[:512], count=1) for image in images)
    return sys.intern(clip(",".join(untagged), 128))


def _images(spec: Json) -> str:
    images = " ".join(container.get("image", "") for container in spec.get("containers") or ())
    return sys.intern(f"images-{zlib.crc32(images.encode()):08x}")


def _exemption(meta: Json, controller: Ref | None) -> str:
    annotations = meta.get("annotations") or {}
    if controller and controller.kind == "DaemonSet":
        return "it belongs to a DaemonSet"
    if "kubernetes.io/config.mirror" in annotations:
        return "it is a mirror pod"
    if names.PROBE_LABEL in (meta.get("labels") or ()):
        return "it is one of Sidestep's probes"
    if kueue.placed_by_topology(meta):
        return "Kueue's topology-aware scheduling places it"
    # A binding leaves no field manager, so a manager of nodeName means that it came with the pod.
    for entry in meta.get("managedFields") or ():
        if "f:nodeName" in (entry.get("fieldsV1") or {}).get("f:spec", ()):
            return HAS_NODE_NAME
    return ""


def without_field_managers(encoded: bytes) -> bytes:
    """Cut `managedFields` out of a pod as the API server encodes it, unless `_exemption` would use them.

    They are half of the cost of decoding a pod. Quotes inside a string are escaped, so no text can match.
    """
    start = encoded.find(b',"managedFields":[{')
    end = encoded.find(b'}]},"spec":{', start) if start > 0 else -1
    if end < 0 or encoded.find(b'"f:nodeName"', start, end) > 0:
        return encoded
    return encoded[:start] + encoded[end + 2 :]


def _dra_resources(status: Json) -> tuple[str, ...]:
    if not (claim := status.get("extendedResourceClaimStatus")):
        return ()
    return tuple(sorted({sys.intern(entry["resourceName"]) for entry in claim.get("requestMappings") or ()}))


def _claims(spec: Json, status: Json) -> tuple[PodClaim, ...]:
    if not spec.get("resourceClaims"):
        return ()
    made = {
        entry["name"]: entry.get("resourceClaimName") for entry in status.get("resourceClaimStatuses") or ()
    }
    return tuple(
        PodClaim(
            c.get("resourceClaimName") or made.get(c["name"]) or "", c.get("resourceClaimTemplateName") or ""
        )
        for c in spec["resourceClaims"]
    )
