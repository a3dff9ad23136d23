"""Finds the quarantines that steer a pod, and names the nodes and domains that they close.

Steering names a node by its name, and a domain by its label as `KEY=VALUE`, which no node can be called.
Both are called targets.
"""

import itertools
from collections.abc import Collection, Iterable

from msgspec.structs import replace

from sidestep.model.base.modes import Mode
from sidestep.model.crds.nodehealth import Domain, NodeHealth, State
from sidestep.model.pods.pod import Pod
from sidestep.model.store.store import Store
from sidestep.model.workloads.workload import PodWorkload
from sidestep.nodehealth.verdict.node_verdict import NodeVerdict
from sidestep.nodehealth.verdict.preferences import preferences_for
from sidestep.nodehealth.verdict.probed import faults_for, probes_enabled
from sidestep.nodehealth.verdict.quarantine import nodes_in, quarantines_for
from sidestep.scheduling.eligibility import Eligible, eligible_nodes
from sidestep.scheduling.topology import reach_of

_DRIVER_SAMPLE = 20


def target_of(quarantine: NodeVerdict) -> str:
    return str(quarantine.domain or quarantine.name)


def domain_of(target: str) -> Domain | None:
    """Return the domain that the target names, or None if it names a node."""
    key, is_label, value = target.partition("=")
    return Domain(key, value) if is_label else None


def domains_among(targets: Iterable[str]) -> dict[str, Domain]:
    """Return those of the targets that name a domain, each with that domain."""
    return {target: domain for target in targets if "=" in target and (domain := domain_of(target))}


def may_steer(store: Store) -> bool:
    """Check cheaply whether any quarantine, doubt or experiment might steer any pod."""
    has_records = (
        store.quarantine_records[True] or store.doubted_records[True] or store.health_by_program.keys()
    )
    return bool(has_records) and store.defaults.node_health.mode is Mode.ENFORCE


def changes_steering(old: NodeHealth | None, new: NodeHealth | None) -> bool:
    """Check whether this change of a record may start, end or alter a quarantine."""

    return _outline(old) != _outline(new)


def _outline(record: NodeHealth | None) -> object:
    closed = record is not None and record.status.state is State.QUARANTINED
    if record and (closed or record.spec.override or record.status.avoided_by):
        return record.spec, closed, record.status.scope, record.status.avoided_by
    return None


def steering_quarantines(pod: Pod, workload: PodWorkload, store: Store, now: float) -> list[NodeVerdict]:
    """Return the quarantines that steer the pod, or that would if its workload were not only observed.

    While node health only observes there are none, and each workload's own steering goes on.
    """
    if pod.exempt or workload.mode == Mode.DISABLED or not may_steer(store):
        return []
    return quarantines_for(pod, store, now, crashes=workload.settings.crashes)


def steering_preferences(pod: Pod, store: Store, now: float, *, crashes: Mode) -> list[str]:
    """Return the nodes that the pod should prefer to avoid for a doubt or an experiment."""
    return preferences_for(pod, store, now, crashes=crashes) if may_steer(store) and not pod.exempt else []


def might_be_steered(pod: Pod, store: Store, now: float) -> bool:
    """Check whether node health could steer the pod, before its owners and its policy are known."""
    if pod.exempt or pod.node or not may_steer(store):
        return False
    found = [q.domain or q.name for q in quarantines_for(pod, store, now, crashes=Mode.ENFORCE)]
    found += preferences_for(pod, store, now)
    if not found:
        return False
    eligible = eligible_nodes(pod, reach_of(pod, [], store), store)
    return any(map(eligible.could_use, found))


def quarantined_since(pod: Pod, workload: PodWorkload, store: Store, now: float) -> float | None:
    """Return since when the pod's own node has been quarantined for it, or None if it is not."""
    node = store.nodes.named("", pod.node)
    found = steering_quarantines(pod, workload, store, now) if node else ()
    return min((q.since for q in found if node and q.covers(node)), default=None)


def has_probe_fault(node: str, pod: Pod, store: Store, now: float) -> bool:
    """Check whether probes have found a fault of the node that concerns the pod, quarantined or not."""
    return probes_enabled(store) and bool(faults_for(replace(pod, node=node), store, now))


def nodes_with_devices(found: Iterable[NodeVerdict], store: Store) -> list[str]:
    """Return some quarantined nodes that offer DRA devices, from which to guess the driver that a pod needs.

    Without a guess every node would count as eligible, and the last one with such a device might be excluded.
    """
    groups = ((n.name for n in nodes_in(q.domain, store)) if q.domain else (q.name,) for q in found)
    offering = (name for group in groups for name in group if store.slices_by_node[name])
    return list(itertools.islice(offering, _DRIVER_SAMPLE))


def eligible_among(targets: Collection[str], eligible: Eligible) -> set[str]:
    """Return the eligible nodes that these targets cover."""
    return eligible.among(targets).union(*map(eligible.within, domains_among(targets).values()))


def covers(targets: Iterable[str], name: str, store: Store) -> bool:
    """Check whether one of the targets is this node, or a domain that it is in."""
    node = store.nodes.named("", name)
    return any(
        target == name or (node and (d := domain_of(target)) and node.labels.get(d.key) == d.value)
        for target in targets
    )
