"""Slows a revision down once steering has run out, so that rejections do not come by the thousand."""

from msgspec.structs import replace

from sidestep.model.detour import MAX_NODES, Backoff, Detour
from sidestep.model.pod import Pod
from sidestep.steering.avoidance import choose
from sidestep.steering.judge import rejected
from sidestep.steering.snapshot import Member, Snapshot
from sidestep.steering.subject import Subject

FIRST_DELAY = 10
MAX_DELAY = 300
# Without a rejection for this long, a back-off is forgotten.
LIFETIME = 3 * MAX_DELAY
_MAX_REVISIONS = 20


def holds_back(detour: Detour, pod: Pod, subject: Subject) -> Backoff | None:
    backoff = detour.backoff(pod.revision)
    return backoff if backoff and backoff.template == subject.template else None


def back_off(detour: Detour, counted: list[Member], snapshot: Snapshot, now: float) -> Detour:
    backoffs = {b.revision: b for b in detour.backoffs if now < b.since + LIFETIME and not _over(b, snapshot)}
    for pod, subject, _ in counted:
        if not rejected(pod):
            continue
        if current := backoffs.get(pod.revision):
            # Pods that were released together count as one try.
            if now >= current.since + current.delay_seconds - 1:
                delay = min(2 * current.delay_seconds, MAX_DELAY)
                backoffs[pod.revision] = replace(current, delay_seconds=delay, since=round(now, 3))
        elif (
            pod.node in pod.exclusions.preferred
            or len(detour.nodes) >= MAX_NODES
            or pod.node not in choose(pod, subject, detour, snapshot.store, now).required
        ):
            backoffs[pod.revision] = Backoff(
                revision=pod.revision,
                template=subject.template,
                delay_seconds=FIRST_DELAY,
                since=round(now, 3),
            )
    return replace(detour, backoffs=tuple(backoffs.values())[-_MAX_REVISIONS:])


def _over(backoff: Backoff, snapshot: Snapshot) -> bool:
    return any(
        pod.revision == backoff.revision
        and (subject.template != backoff.template or pod.started_at >= int(backoff.since))
        for pod, subject, _ in (*snapshot.members, *snapshot.failures)
    )
