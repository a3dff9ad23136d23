"""Which nodes may be probed, and which of them could run a given probe."""

from collections.abc import Iterable

from sidestep.model.base.names import PROBE_LABEL, QUARANTINE_TAINT, UNPROVEN_TAINT
from sidestep.model.base.quantity import ONE
from sidestep.model.cluster.device_class import DeviceClass
from sidestep.model.cluster.node import Node
from sidestep.model.crds.health_settings import POOL_LABELS, ZONE_LABEL
from sidestep.model.store.store import Store
from sidestep.nodehealth.core.probes import Probe, admin_probes

# node-readiness-controller and NodeHealthCheck's remediators add these for a condition, until it clears.
_READINESS_TAINTS, _OUT_OF_SERVICE = "readiness.k8s.io/", "node.kubernetes.io/out-of-service"
_START_UP_TAINTS = (
    "node.kubernetes.io/not-ready",
    "node.kubernetes.io/unreachable",
    "node.kubernetes.io/network-unavailable",
    "node.cloudprovider.kubernetes.io/uninitialized",
    "node.cluster.x-k8s.io/uninitialized",
    "karpenter.sh/unregistered",
    "startup-taint.cluster-autoscaler.kubernetes.io/",
    "ignore-taint.cluster-autoscaler.kubernetes.io/",
    _READINESS_TAINTS,
)
# Cilium and several CSI drivers end their start-up taints with this.
_AGENT_NOT_READY = "/agent-not-ready"
_DELETION_TAINTS = (
    "ToBeDeletedByClusterAutoscaler",
    "karpenter.sh/disrupted",
    "karpenter.sh/disruption",
    _OUT_OF_SERVICE,
    "node.cloudprovider.kubernetes.io/shutdown",
)


_GPU_MODEL_LABELS = ("nvidia.com/gpu.product", "cloud.google.com/gke-accelerator")
# Taints that come and go with a node's state, and so say nothing of its pool.
_PASSING_TAINTS = ("node.kubernetes.io/", QUARANTINE_TAINT, *_START_UP_TAINTS, *_DELETION_TAINTS)

Pool = tuple[tuple[str, str], ...]


def pool_labels(node: Node, keys: Iterable[str] = POOL_LABELS) -> Pool:
    """Return the labels that name the node's pool; by default those that its provider sets."""
    return tuple(sorted((key, node.labels[key]) for key in keys if key in node.labels))


def pool_of(node: Node, probe: Probe, store: Store) -> Pool:
    """Return what the nodes share that a check should find alike.

    A pool that is isolated on purpose may have no label that Sidestep knows, but nearly always has a taint.
    """
    keys = {*POOL_LABELS, *store.defaults.node_health.domain_labels, "kubernetes.io/arch"} - {ZONE_LABEL}
    keys.update(_GPU_MODEL_LABELS if probe.check == "gpu" else ())
    taints = ((taint.key, taint.value) for taint in node.taints if not taint.key.startswith(_PASSING_TAINTS))
    return (*pool_labels(node, keys), *sorted(taints))


def why_not_probed(node: Node, store: Store, *, even_cordoned: bool = False) -> str:
    """Return why a probe on this node would prove nothing or do harm; empty if it may be probed."""
    keys = [taint.key for taint in node.taints if taint.key != UNPROVEN_TAINT]
    if node.our_conditions:  # Such a taint may be there for our condition, which only a probe can clear.
        keys = [key for key in keys if not key.startswith((_READINESS_TAINTS, _OUT_OF_SERVICE))]
    if not node.ready:
        return "it is not Ready"
    if node.deleting or any(key in _DELETION_TAINTS for key in keys):
        return "it is being deleted"
    for key in keys:
        if key.startswith(_START_UP_TAINTS) or key.endswith(_AGENT_NOT_READY):
            return f"it still has the start-up taint {key}"
    if node.cordoned and not even_cordoned:
        return "it is cordoned"
    if _is_virtual(node):
        selecting = (p for p in admin_probes(store.defaults) if p.admin and p.admin.node_selector)
        if not any(probe.selects(node) for probe in selecting):
            return "it is a virtual node, where each pod costs money"
    return ""


def _is_virtual(node: Node) -> bool:
    return (
        node.labels.get("type") == "virtual-kubelet"
        or node.labels.get("eks.amazonaws.com/compute-type") == "fargate"
        or any(taint.key == "virtual-kubelet.io/provider" for taint in node.taints)
    )


def could_run(probe: Probe, node: Node, store: Store) -> bool:
    """Check that the probe is meant for this node, and that the node has devices of the kind it asks for.

    Only the scheduler can tell whether a DRA device is of a class, so any such device is taken to be.
    """
    has_dra = bool(store.slices_by_node[node.name])
    return (
        probe.selects(node)
        and all(node.allocatable.get(name) or has_dra for name in probe.scope.resources)
        and (has_dra or not probe.scope.device_classes)
    )


def lists_device(probe: Probe, node: Node, store: Store) -> bool:
    """Check that the node has, or has lost, the device that a device probe asks for."""
    if probe.scope.device_classes:
        return bool(store.slices_by_node[node.name])
    backed = (
        name
        for device_class in store.table(DeviceClass)
        for name in (
            device_class.extended_resource,
            f"deviceclass.resource.kubernetes.io/{device_class.name}",
        )
    )
    resource = probe.scope.resources[0]
    return resource in node.allocatable or (bool(store.slices_by_node[node.name]) and resource in backed)


def free_devices(node: Node, resource: str, store: Store, *, once_stopped: bool = False) -> int:
    """Count the devices that no user's pod holds; with `once_stopped`, also those of pods being deleted."""
    if resource not in node.allocatable:  # DRA provides it, so only the scheduler can tell.
        return 1
    pods = (pod for pod in store.pods_on_node[node.name] if pod.live or not once_stopped)
    held = sum(pod.requests.get(resource, 0) for pod in pods if PROBE_LABEL not in pod.labels)
    return (node.allocatable[resource] - held) // ONE


def may_be_scaled_down(node: Node, store: Store) -> bool:
    """Check whether the node is empty and an autoscaler might remove it, which a new pod would put off."""
    if not (node.unneeded or "karpenter.sh/nodepool" in node.labels):
        return False
    return is_idle(node, store)


def is_idle(node: Node, store: Store) -> bool:
    """Check that the node has no pods but probes, DaemonSets' and static ones."""
    return all(
        PROBE_LABEL in pod.labels or (pod.controller and pod.controller.kind in ("DaemonSet", "Node"))
        for pod in store.pods_on_node[node.name]
    )
