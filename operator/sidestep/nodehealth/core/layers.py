"""Names the broken layer of each quarantined node, for the alert that tells people about it."""

from typing import NamedTuple

from sidestep.model.crds.nodehealth import Basis, Reason
from sidestep.model.store.store import Store
from sidestep.nodehealth.verdict.node_verdict import NodeVerdict
from sidestep.nodehealth.verdict.quarantine import quarantines
from sidestep.nodehealth.verdict.wording import check_for, meaning

# This bounds the series that name nodes, however large the cluster.
MOST_NAMED = 50


class Named(NamedTuple):
    """The labels of one quarantine's series. Either `node` or `domain` is empty."""

    node: str
    domain: str
    layer: str
    reason: str
    problem: str


def oldest_quarantines(store: Store, now: float) -> dict[Named, float]:
    """Return the ages of the oldest quarantines that no admin has set."""
    found = {}
    for q in [q for q in quarantines(store, now) if q.basis is not Basis.ADMIN][:MOST_NAMED]:
        layer, problem = broken_layer(q)
        found[Named("" if q.domain else q.name, str(q.domain or ""), layer, q.reason, problem)] = (
            now - q.since
        )
    return found


def broken_layer(quarantine: NodeVerdict) -> tuple[str, str]:
    """Return the layer that the quarantine's reason belongs to, and what that means for pods."""
    reason = quarantine.reason
    if problem := meaning(reason):
        return check_for(reason) or "disk", problem
    if reason == Reason.PODS_CRASH:
        return "containers", "pods keep crashing"
    fault = next((fault for fault in quarantine.faults if fault.reason == reason), None)
    scope = fault.scope if fault else quarantine.scope
    if fault and fault.name.startswith("probe:"):
        return "probe", "a probe of your own fails"
    if scope.pod_network:
        return "network", "pods get no network"
    if scope.resources or scope.device_classes:
        return "devices", "pods cannot get their devices"
    if scope.csi_drivers:
        return "volumes", "pods cannot get their volumes"
    return "kubelet", "pods cannot start"
