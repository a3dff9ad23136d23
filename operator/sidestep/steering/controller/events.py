"""Steering's events: what was learned, done and not done."""

from sidestep.model.modes import Mode
from sidestep.model.record import Ref
from sidestep.model.times import format_duration
from sidestep.runtime.writer import Writer
from sidestep.steering.controller import metrics
from sidestep.steering.core.evictions import Eviction
from sidestep.steering.core.plan import Plan
from sidestep.steering.core.snapshot import Member, Snapshot


def _about(found: Member) -> Ref:
    """A group is no object, so its events go to the pod's top owner or the pod."""
    return found.subject.chain[-1].ref if found.subject.chain else found.pod.ref


def plan(writer: Writer, snapshot: Snapshot, decided: Plan) -> None:
    before, after = snapshot.detour, decided.detour
    rounds = {(record.name, record.since) for record in before.nodes}
    begun = {record.name: record for record in after.nodes if (record.name, record.since) not in rounds}
    delays = {b.revision: b for b in after.backoffs if b not in before.backoffs}
    for found in decided.counted:
        pod, enforce = found.pod, found.subject.mode == Mode.ENFORCE
        metrics.FAILURES.labels(found.subject.mode.name.lower()).inc()
        if record := begun.pop(pod.node, None):
            span = format_duration(record.expires_at - record.since)
            text = f"{'Avoiding' if enforce else 'Would avoid'} node {pod.node} for {span}"
            reason = "NodeAvoided" if enforce else "WouldAvoidNode"
            cause = f"pod {pod.name} failed there: {record.reason}: {record.message}"
            writer.event(_about(found), pod.namespace, reason, f"{text}; {cause}", warning=True)
        if (backoff := delays.pop(pod.revision, None)) and enforce:
            text = (
                f"Pods are rejected on nodes that they cannot avoid; new ones wait {backoff.delay_seconds}s"
            )
            writer.event(_about(found), pod.namespace, "BackingOff", text, warning=True)

    reasons = set()
    for eviction in decided.evictions:
        if (block := eviction.obstacle) and block.reason not in reasons:
            reasons.add(block.reason)
            pod, observed = eviction.member.pod, block.reason == str(Mode.OBSERVE)
            text = eviction.held_back_by(block)
            reason = "WouldEvictPod" if observed else "EvictionBlocked"
            writer.event(_about(eviction.member), pod.namespace, reason, text, warning=not observed)


def evicted(writer: Writer, eviction: Eviction) -> None:
    pod = eviction.member.pod
    writer.event(
        _about(eviction.member), pod.namespace, "PodEvicted", f"Evicted pod {pod.name}, {eviction.why}"
    )
