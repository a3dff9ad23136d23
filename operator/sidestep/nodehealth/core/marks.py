"""The optional taint and conditions on quarantined nodes: which should be there, and the patches for them."""

from collections.abc import Iterable
from typing import NamedTuple

from sidestep.evidence.quarantine import quarantine_mode, quarantines
from sidestep.model.health_settings import POOL_LABELS
from sidestep.model.modes import Mode
from sidestep.model.names import CANNOT_PROVIDE_DEVICES, CANNOT_START_PODS, QUARANTINE_TAINT
from sidestep.model.node import Node
from sidestep.model.nodehealth import Basis, Fault, Result, Status
from sidestep.model.record import Json, clip
from sidestep.model.store import Store
from sidestep.model.times import format_time


class Marks(NamedTuple):
    taint: bool = False
    conditions: tuple[str, ...] = ()


NO_MARKS = Marks()
_Pool = tuple[tuple[str, str], ...]


def marks_on(node: Node) -> Marks:
    return Marks(any(taint.key == QUARANTINE_TAINT for taint in node.taints), node.our_conditions)


def wanted_marks(store: Store, now: float) -> dict[str, Marks]:
    """Return the marks of each node that should have any. Only faults that probes have shown earn one."""
    settings = store.defaults.node_health
    if quarantine_mode(store, now) is not Mode.ENFORCE or not (settings.taint or settings.node_condition):
        return {}
    in_force = quarantines(store, now)
    domains = [quarantine for quarantine in in_force if quarantine.domain]
    wanted: dict[str, Marks] = {}
    tainted: set[str] = set()
    pools = _usable_by_pool(store) if settings.taint and in_force else {}
    for quarantine in in_force:
        node, record = store.nodes.named("", quarantine.name), store.node_health.named("", quarantine.name)
        faults = [fault for fault in record.status.faults if fault.basis is Basis.PROBE] if record else []
        if not (node and record and faults):
            continue
        if (
            settings.taint
            and any(f.scope.every_pod for f in faults)
            and _has_usable_peer(node, tainted, pools)
        ):
            tainted.add(node.name)
        conditions: tuple[str, ...] = ()
        # Replacing a node of a bad zone or pool would not help.
        if settings.node_condition and not any(domain.covers(node) for domain in domains):
            due = [fault for fault in faults if _needs_repair(fault, record.status, node, store)]
            if due:
                conditions = (
                    CANNOT_START_PODS if any(f.scope.every_pod for f in due) else CANNOT_PROVIDE_DEVICES,
                )
        wanted[node.name] = Marks(node.name in tainted, conditions)
    return wanted


def _needs_repair(fault: Fault, status: Status, node: Node, store: Store) -> bool:
    """Check that the fault was shown again after `repairAfter`, and the node has not begun to pass."""
    runs = (run for run in status.probes if run.name == fault.name and run.result is not Result.INCONCLUSIVE)
    failing = next((run.result is Result.FAILED for run in runs), False)
    confirmed = fault.confirmed_at >= fault.since + store.defaults.node_health.repair_after
    return confirmed and (failing or bool(node.our_conditions))


def _pool_of(node: Node) -> _Pool:
    return tuple((key, node.labels[key]) for key in POOL_LABELS if key in node.labels)


def _usable_by_pool(store: Store) -> dict[_Pool, list[Node]]:
    """Return the nodes that take new pods, by pool. The pool with no labels holds all of them."""
    pools: dict[_Pool, list[Node]] = {}
    for node in store.nodes:
        if node.ready and not (node.cordoned or node.deleting):
            for pool in {_pool_of(node), ()}:
                pools.setdefault(pool, []).append(node)
    return pools


def _has_usable_peer(node: Node, tainted: set[str], pools: dict[_Pool, list[Node]]) -> bool:
    """Check that the node's pool, or the cluster if it has none, keeps a usable node without our taint.

    A node with a taint that this one lacks, such as a control plane's, cannot take this one's pods.
    """
    return any(
        other.name != node.name
        and other.name not in tainted
        and all(taint.key == QUARANTINE_TAINT or taint in node.taints for taint in other.taints)
        for other in pools.get(_pool_of(node), ())
    )


def taint_patch(node: Json, *, tainted: bool) -> Json | None:
    """Return the merge patch that adds or removes our taint; None if the node is right already.

    A patch replaces the whole list, so it holds only for this version of the node.
    """
    taints = node["spec"].get("taints") or []
    others = [taint for taint in taints if taint["key"] != QUARANTINE_TAINT]
    if (len(others) < len(taints)) == tainted:
        return None
    ours = [{"key": QUARANTINE_TAINT, "effect": "NoSchedule"}] if tainted else []
    version = {"resourceVersion": node["metadata"]["resourceVersion"]}
    return {"metadata": version, "spec": {"taints": [*others, *ours]}}


def conditions_patch(present: Iterable[str], wanted: Iterable[str], status: Status, now: float) -> Json:
    """Return the strategic merge patch of a node's status that leaves it with just the `wanted` of ours."""
    at = format_time(now)
    added = [
        {
            "type": kind,
            "status": "True",
            "reason": status.reason,
            "message": clip(status.message),
            "lastHeartbeatTime": at,
            "lastTransitionTime": at,
        }
        for kind in wanted
    ]
    kept = {condition["type"] for condition in added}
    removed = [{"type": kind, "$patch": "delete"} for kind in present if kind not in kept]
    return {"status": {"conditions": [*added, *removed]}}
