"""Signs that the fault is not one node's, so that moving pods would only churn them."""

from collections.abc import Iterable

from sidestep.model.detour import Detour
from sidestep.model.pod import Pod
from sidestep.model.policy import Verdict
from sidestep.steering.block import Block
from sidestep.steering.snapshot import Member, Snapshot

WIDESPREAD = 3
# Pods that are stuck but not yet counted show a spreading fault too.
_EARLY = 10.0


def namespace_brake(members: Iterable[Member], now: float) -> Block | None:
    """Takes the live, bound pods of a whole namespace."""
    steerable = [m for m in members if m.steerable]
    used = {m.pod.node for m in steerable}
    # A bad image tag says nothing about the cluster, but a pull that worked before does.
    running = {m.pod.revision for m in steerable if m.pod.started_at}
    stuck = {
        pod.node
        for pod, _, evidence in steerable
        if evidence
        and evidence.stuck
        and (evidence.verdict == Verdict.AVOID or (evidence.blames and pod.revision in running))
        and now >= evidence.since + min(evidence.after, _EARLY)
    }
    if len(stuck) >= WIDESPREAD and 2 * len(stuck) > len(used):
        return Block(
            "NamespaceBrake", f"this namespace's pods are stuck on {len(stuck)} of their {len(used)} nodes"
        )
    return None


def revision_brake(pod: Pod, detour: Detour, snapshot: Snapshot) -> Block | None:
    records = [
        r for r in (*detour.nodes, *detour.ended) if r.revision == pod.revision and not r.runs_elsewhere
    ]
    if len(records) < WIDESPREAD or any(
        m.pod.started_at and m.pod.revision == pod.revision for m in snapshot.members
    ):
        return None
    return Block("RevisionBrake", f"its revision has failed on {len(records)} nodes and started on none")
