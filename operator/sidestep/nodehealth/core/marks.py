"""The optional taint and conditions on quarantined nodes: which should be there, and the patches for them."""

from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

from sidestep.model.base.modes import Mode
from sidestep.model.base.names import (
    CANNOT_PROVIDE_DEVICES,
    CANNOT_START_PODS,
    FAILS_CHECKS,
    QUARANTINE_TAINT,
    UNPROVEN_TAINT,
)
from sidestep.model.base.record import Json
from sidestep.model.base.selectors import Taint
from sidestep.model.cluster.node import Node, node_condition
from sidestep.model.crds.nodehealth import (
    ALL_CHECKS,
    Basis,
    Fault,
    NodeHealth,
    Result,
    Scope,
    State,
    Status,
    check_of,
    combined,
)
from sidestep.model.pods.pod import Pod
from sidestep.model.store.store import Store
from sidestep.nodehealth.core.targets import Pool, pool_labels
from sidestep.nodehealth.verdict.node_verdict import quarantine_mode
from sidestep.nodehealth.verdict.quarantine import in_scope, quarantines
from sidestep.scheduling.eligibility import eligible_nodes, slots
from sidestep.scheduling.topology import reach_of


class Marks(NamedTuple):
    taint: bool = False
    conditions: tuple[str, ...] = ()
    # It has the start-up taint, which Sidestep only ever removes.
    unproven: bool = False


NO_MARKS = Marks()
_TAINT = Taint(QUARANTINE_TAINT, "NoSchedule")
# The value of a quarantine taint that took the start-up taint's place. It stays whatever `taint` says.
_SWAPPED = "unproven"
_WITHDRAWN = "Withdrawn", "Sidestep no longer asks for this repair."


def marks_on(node: Node) -> Marks:
    return Marks(
        any(taint.key == QUARANTINE_TAINT for taint in node.taints), node.our_conditions, node.unproven
    )


def keeps_start_up_taint(
    node: Node, store: Store, now: float, awaits_verdict: Callable[[Node], bool]
) -> bool:
    enforcing = quarantine_mode(store, now) is Mode.ENFORCE and NodeHealth not in store.unserved
    return node.unproven and enforcing and awaits_verdict(node)


def wanted_marks(store: Store, now: float) -> dict[str, Marks]:
    """Return the marks of each node that should have any. Only faults that probes have shown earn one."""
    settings = store.defaults.node_health
    if quarantine_mode(store, now) is not Mode.ENFORCE:
        return {}
    in_force = quarantines(store, now)
    domains = [quarantine for quarantine in in_force if quarantine.domain]
    wanted: dict[str, Marks] = {}
    tainted: set[str] = set()
    pools = _usable_by_pool(store) if settings.taint and in_force else {}
    host_network = _host_network_pods(store) if pools else []
    for quarantine in in_force:
        node, record = store.nodes.named("", quarantine.name), store.node_health.named("", quarantine.name)
        faults = [fault for fault in record.status.faults if fault.basis is Basis.PROBE] if record else []
        if not (node and record and faults):
            continue
        scope = combined(fault.scope for fault in faults)
        # Karpenter launches no other node while it expects a start-up taint to go.
        if any(
            t.key == UNPROVEN_TAINT or (t.key, t.value) == (QUARANTINE_TAINT, _SWAPPED) for t in node.taints
        ) or (
            settings.taint
            and scope.every_pod
            and _has_usable_peer(node, tainted, pools)
            and not any(_needs_node(pod, node, scope, store) for pod in host_network)
        ):
            tainted.add(node.name)
        conditions: tuple[str, ...] = ()
        # Replacing a node of a bad zone or pool would not help.
        if settings.node_condition and not any(domain.covers(node) for domain in domains):
            due = [fault for fault in faults if _needs_repair(fault, record.status, node, store)]
            conditions = (_condition_for(due),) if due else ()
        if node.name in tainted or conditions:
            wanted[node.name] = Marks(node.name in tainted, conditions)
    return wanted


def _condition_for(faults: list[Fault]) -> str:
    """Return the condition for the gravest of these faults."""
    of_node = [fault for fault in faults if fault.scope.every_pod]
    if not of_node:
        return CANNOT_PROVIDE_DEVICES
    return FAILS_CHECKS if all(check_of(fault.name) for fault in of_node) else CANNOT_START_PODS


def _host_network_pods(store: Store) -> list[Pod]:
    """Return the pods with `hostNetwork` that our taint would keep off a node."""
    return [
        pod
        for pod in store.pods
        if pod.host_network
        and not pod.finished
        and not any(toleration.tolerates(_TAINT) for toleration in pod.placement.tolerations)
    ]


def _needs_node(pod: Pod, node: Node, scope: Scope, store: Store) -> bool:
    """Check whether the pod would run on the node despite its faults, and has nowhere else to go.

    A DaemonSet's pod, which may be the network plugin's own, is not even made again under the taint.
    """
    if pod.node:
        needs = pod.node == node.name and pod.controller is not None and pod.controller.kind == "DaemonSet"
        return needs and not in_scope(pod, scope, store)
    return (
        bool(pod.unscheduled and pod.live and not pod.gates)
        and not in_scope(pod, scope, store)
        and slots(pod.requests, node, store.held_on(node.name)) > 0
        and eligible_nodes(pod, reach_of(pod, [], store), store).could_use(node.name)
    )


def _needs_repair(fault: Fault, status: Status, node: Node, store: Store) -> bool:
    """Check that the fault was shown again after `repairAfter`, and the node has not begun to pass."""
    # A check pod in which nothing failed is one run, under the name of the whole pod.
    names = {fault.name, ALL_CHECKS} if check_of(fault.name) and fault.scope.every_pod else {fault.name}
    runs = (run for run in status.probes if run.name in names and run.result is not Result.INCONCLUSIVE)
    failing = next((run.result is Result.FAILED for run in runs), False)
    confirmed = fault.confirmed_at >= fault.since + store.defaults.node_health.repair_after
    return confirmed and (failing or bool(node.our_conditions))


def _usable_by_pool(store: Store) -> dict[Pool, list[Node]]:
    """Return the nodes that take new pods, by pool. The pool with no labels holds all of them."""
    pools: dict[Pool, list[Node]] = {}
    for node in store.nodes:
        if node.ready and not (node.cordoned or node.deleting):
            for pool in {pool_labels(node), ()}:
                pools.setdefault(pool, []).append(node)
    return pools


def _has_usable_peer(node: Node, tainted: set[str], pools: dict[Pool, list[Node]]) -> bool:
    """Check that the node's pool, or the cluster if it has none, keeps a usable node without our taint.

    A node with a taint that this one lacks, such as a control plane's, cannot take this one's pods.
    """
    return any(
        other.name != node.name
        and other.name not in tainted
        and all(taint.key == QUARANTINE_TAINT or taint in node.taints for taint in other.taints)
        for other in pools.get(pool_labels(node), ())
    )


def taint_patch(node: Json, marks: Marks) -> Json | None:
    """Return the merge patch that leaves just these taints of ours; None if the node is right already.

    A patch replaces the whole list, so it holds only for this version of the node.
    """
    taints = node["spec"].get("taints") or []
    unwanted = {QUARANTINE_TAINT: not marks.taint, UNPROVEN_TAINT: not marks.unproven}
    kept = [taint for taint in taints if not unwanted.get(taint["key"])]
    if marks.taint and all(taint["key"] != QUARANTINE_TAINT for taint in kept):
        value = {"value": _SWAPPED} if len(kept) < len(taints) else {}
        kept.append({"key": QUARANTINE_TAINT, "effect": "NoSchedule", **value})
    if kept == taints:
        return None
    version = {"resourceVersion": node["metadata"]["resourceVersion"]}
    return {"metadata": version, "spec": {"taints": kept}}


def conditions_patch(present: Iterable[str], wanted: Collection[str], status: Status, now: float) -> Json:
    """Return the strategic merge patch of a node's status that leaves just the `wanted` of ours True."""
    why = status.reason, status.message
    why_not = why if status.state is State.HEALTHY and status.reason else _WITHDRAWN
    changed = [node_condition(kind, True, *why, now) for kind in wanted]
    changed += [node_condition(kind, False, *why_not, now) for kind in present if kind not in wanted]
    return {"status": {"conditions": changed}}
