"""Which pods to replace, and why not the others."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from sidestep.evidence.suspects import is_current
from sidestep.model.detour import Detour
from sidestep.model.modes import Mode
from sidestep.model.pod import Pod
from sidestep.model.policy import Verdict
from sidestep.model.record import some
from sidestep.model.store import Store
from sidestep.model.workload import came_gated
from sidestep.scheduling.eligibility import eligible_nodes
from sidestep.scheduling.fit import has_room, places_needed
from sidestep.scheduling.topology import reach_of
from sidestep.steering.core import replacement
from sidestep.steering.core.avoidance import Avoidance, choose
from sidestep.steering.core.reasons import Block
from sidestep.steering.core.records import SETTLE
from sidestep.steering.core.replacement import irreplaceable
from sidestep.steering.core.snapshot import Member, Snapshot

STUCK, STRANDED = "stuck", "stranded"
REFUSED = "EvictionRefused"
# `explain` reads a refusal back from the stored condition, after these words.
NOT_EVICTED = "is not evicted: "
# After a replacement has come unsteered, how long until another eviction is tried.
_UNSTEERED_PAUSE = 300.0
# How long a replacement can take to appear: the Job controller's longest back-off.
REPLACED_WITHIN = 600.0
_INHERITED = Block(
    "InheritedExclusion",
    "the exclusion is older than the pod, so it was copied into the template; remove it there",
)


class Eviction(NamedTuple):
    member: Member
    cause: str
    why: str
    # None if it may go ahead, at `not_before`.
    block: Block | None
    not_before: float = 0.0
    # Why the last try failed. It is tried again at `not_before`.
    refusal: Block | None = None

    @property
    def obstacle(self) -> Block | None:
        return self.block or self.refusal

    def held_back_by(self, block: Block) -> str:
        return f"Pod {self.member.pod.name} is {self.why}, and {NOT_EVICTED}{block.message}"

    @property
    def costly(self) -> bool:
        return _costs_a_retry(self.member)


def _costs_a_retry(found: Member) -> bool:
    job = found.subject.job
    return job is not None and replacement.costs_a_retry(job, found.pod)


def for_stuck(stuck: Iterable[Member], detour: Detour, snapshot: Snapshot, now: float) -> list[Eviction]:
    """Each that goes ahead takes room from the next, so those only observed, or refused before, come last."""

    def stays(found: Member) -> tuple[bool, bool]:
        block, _ = snapshot.refused.get(found.pod.uid, (None, 0.0))
        return found.subject.opt_in.mode != Mode.ENFORCE, block is not None and block.reason == REFUSED

    result, ahead = [], 0
    for found in sorted(stuck, key=stays):
        eviction = _stuck(found, ahead, detour, snapshot, now)
        ahead += not eviction.block
        result.append(eviction._replace(block=eviction.block or _mode(found)))
    return result


def _stuck(found: Member, ahead: int, detour: Detour, snapshot: Snapshot, now: float) -> Eviction:
    pod, subject, evidence = found
    block = (
        (Block("PodHasRun", "something in it has run") if pod.started_at else None)
        or irreplaceable(pod, subject, snapshot.store)
        or _would_hang(found, snapshot.store)
        or revision_brake(pod, detour, snapshot)
        or snapshot.brake
        or _unsteered(pod, detour, snapshot, now)
    )
    counts_on_room = False
    if not block:
        need_room = _need_room(found, snapshot.store)
        avoidance = choose(pod, subject, detour, snapshot.store, now, need_room=need_room, ahead=ahead)
        # A waiting sibling may never come. It counts while we are replacing some, or if a hop costs a retry.
        with_siblings = now < detour.last_eviction_at + REPLACED_WITHIN or _costs_a_retry(found)
        block = _would_not_move(pod, avoidance) or _would_hop(
            found, avoidance, ahead, snapshot.store, with_siblings=with_siblings
        )
        counts_on_room = bool(need_room or avoidance.preferred)
    why = f"stuck on {pod.node} ({evidence.reason if evidence else pod.reason})"
    settled = snapshot.stored_at.get(pod.node, math.inf) + SETTLE
    if counts_on_room:
        # The replacements of the last evictions take their room first.
        settled = max(settled, detour.last_eviction_at + SETTLE)
    return Eviction(found, STUCK, why, block, max(settled, evidence.due if evidence else 0.0))


def for_stranded(found: Member, detour: Detour, snapshot: Snapshot, now: float) -> Eviction | None:
    """A pod that our own exclusion keeps unschedulable. The brakes do not apply to undoing our own work."""
    pod, subject, _ = found
    store, required = snapshot.store, pod.exclusions.required
    if not (required and pod.live and pod.unscheduled) or pod.node or pod.gates:
        return None
    active = {record.name for record in detour.avoided(now) if is_current(record, store)}
    eligible = eligible_nodes(pod, reach_of(pod, list(required), store), store)
    if freed := [name for name in required if name not in active and name in eligible]:
        why = f"unschedulable, and still kept off {some(sorted(freed))}, which is no longer avoided"
    elif eligible.count(up_to=1) and all(name in required for name in eligible):
        why = "unschedulable, since every node that is still eligible is one that it must avoid"
    else:
        return None
    ends = [record.expires_at for record in detour.ended if record.name in freed]
    inherited = freed and pod.created_at > max([snapshot.known_since, *ends]) + SETTLE
    block = (_INHERITED if inherited else None) or irreplaceable(pod, subject, store) or _mode(found)
    return Eviction(found, STRANDED, why, block, max([pod.created_at + 1, *ends]) + SETTLE)


def one_costly_at_a_time(evictions: list[Eviction], snapshot: Snapshot) -> list[Eviction]:
    busy: dict[str, bool] = {}
    result = []
    for eviction in evictions:
        if not eviction.block and eviction.costly:
            job = eviction.member.subject.chain[0].ref.uid
            if job not in busy:
                busy[job] = replacement.failures_in_flight(
                    snapshot.store.pods_by_controller[job], snapshot.evicted
                )
            eviction = eviction._replace(block=replacement.UNCOUNTED if busy[job] else None)
            busy[job] = True
        result.append(eviction)
    return result


def _mode(found: Member) -> Block | None:
    opt_in = found.subject.opt_in
    if opt_in.mode == Mode.ENFORCE:
        return None
    return Block(
        str(opt_in.mode), f"the mode is {opt_in.mode}, set by {opt_in.decided_by}; Enforce would evict it"
    )


def _would_hang(found: Member, store: Store) -> Block | None:
    """Only its kubelet can finish a pod's deletion, and some replacements wait for that."""
    pod, owner = found.pod, found.subject.chain[0]
    node = store.nodes.named("", pod.node)
    if pod.taken_up and node and node.ready:
        return None
    if owner.ref.is_a("apps", "StatefulSet") or (owner.job and owner.job.waits_for_failed):
        return Block("KubeletSilent", f"its kubelet is silent, and {owner.ref} would wait for it to end")
    if any(not claim.template for claim in pod.claims):
        return Block(
            "KubeletSilent", "its kubelet is silent, so it would keep the claim that its replacement needs"
        )
    return None


def _unsteered(pod: Pod, detour: Detour, snapshot: Snapshot, now: float) -> Block | None:
    if not snapshot.reaches(pod):
        return Block("NoSteeringPath", "neither our webhook nor our gate would steer its replacement")
    if not came_gated(pod) and _missed_webhook(pod, detour, now):
        return Block("ReplacementNotSteered", "it replaced an evicted pod, yet the webhook did not steer it")
    return None


def _need_room(found: Member, store: Store) -> str:
    pod, subject, _ = found
    if pod.preempts and pod.priority > store.lowest_priority:
        return "it could preempt other pods"
    return "it could not be replaced again" if irreplaceable(pod, subject, store, already_spent=1) else ""


def _would_not_move(pod: Pod, avoidance: Avoidance) -> Block | None:
    if pod.node in avoidance.required:
        return None
    return Block("WouldNotMove", f"its replacement could not be kept off {pod.node}, because {avoidance.why}")


def _would_hop(
    found: Member, avoidance: Avoidance, ahead: int, store: Store, *, with_siblings: bool
) -> Block | None:
    """The scheduler falls back on a node that the pod is only asked to avoid."""
    if not avoidance.preferred:
        return None
    pod, subject, _ = found
    avoided = {*avoidance.required, *avoidance.preferred}
    reach = reach_of(pod, sorted(avoided), store)
    eligible = eligible_nodes(pod, reach, store)
    if not any(name in eligible for name in avoidance.preferred):
        return None
    if store.partial:  # Room is not known, so any other node will do.
        needed, way_out = 1, not avoided.issuperset(eligible)
    else:
        needed = ahead + (places_needed(pod, subject, store) if with_siblings else 1)
        way_out = has_room(pod, needed, reach, eligible, avoided, store)
    if way_out:
        return None
    whom = f"{needed} pods" if needed > 1 else "it"
    return Block("NoBetterNode", f"the nodes on which its workload has not failed have no room for {whom}")


def _missed_webhook(pod: Pod, detour: Detour, now: float) -> bool:
    last = detour.last_eviction_at
    known = any(r.name == pod.node and r.since + 1 <= pod.created_at for r in detour.nodes)
    return (
        known
        and not pod.exclusions.nodes
        and last - SETTLE <= pod.created_at
        and now < last + _UNSTEERED_PAUSE
    )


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
