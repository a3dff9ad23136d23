"""Decides which avoided nodes a pod is required to stay off, and which it only prefers to avoid."""

from collections.abc import Iterable
from typing import NamedTuple

from sidestep.evidence.suspects import is_current
from sidestep.model import kueue
from sidestep.model.detour import Detour
from sidestep.model.pod import Pod
from sidestep.model.record import some
from sidestep.model.store import Store
from sidestep.model.workload import PodWorkload
from sidestep.scheduling.eligibility import Eligible
from sidestep.scheduling.fit import has_room, places_needed
from sidestep.steering.core.node_match import has_label
from sidestep.steering.core.pod_checks import PodChecks
from sidestep.steering.core.quarantines import (
    covers,
    domain_of,
    eligible_among,
    nodes_with_devices,
    steering_quarantines,
    target_of,
)

_KEEP_ONE = "it must keep one eligible node"
_NONE_ELIGIBLE = "no node is eligible just now"
_KARPENTER = "no other node is known to have room, and Karpenter adds none for a pod that names a hostname"


class Avoidance(NamedTuple):
    """The nodes, and the domains as KEY=VALUE, that a pod's required and preferred affinity will exclude."""

    required: tuple[str, ...] = ()
    preferred: tuple[str, ...] = ()
    # Why the preferred ones are not required.
    why: str = ""

    def __str__(self) -> str:
        parts = [f"required to avoid {some(sorted(self.required))}"] if self.required else []
        if self.preferred:
            parts.append(f"only asked to avoid {some(sorted(self.preferred))}, because {self.why}")
        return "; ".join(parts) or "free to go anywhere"


def choose(
    pod: Pod,
    subject: PodWorkload,
    detour: Detour | None,
    store: Store,
    now: float,
    *,
    keeping: tuple[str, ...] = (),
    need_room: str = "",
    ahead: int = 0,
    checks: PodChecks | None = None,
) -> Avoidance:
    """Split the quarantines and the workload's records into required and preferred exclusions.

    The pod always stays schedulable, and quarantines are required first. `keeping` is what the pod already
    has as required, which cannot be undone. `need_room` is a reason to require a node only if the others have
    free room, after `ahead` evicted siblings have taken theirs.
    """
    recorded = [r.name for r in detour.avoided(now) if is_current(r, store)] if detour else []
    quarantines = steering_quarantines(pod, subject, store, now)
    if pod.exempt or not (quarantines or set(recorded).difference(keeping)):
        return Avoidance(keeping)

    checks = checks or PodChecks(store)
    constraints, eligible = checks.nodes_for(pod, recorded)
    usable = [q for q in quarantines if eligible.could_use(q.domain or q.name)]
    if pod.claims and not recorded:
        constraints, eligible = checks.nodes_for(pod, nodes_with_devices(usable, store))
    closed = [*dict.fromkeys(map(target_of, usable))]
    domains = [target for target in (*closed, *keeping) if domain_of(target)]
    # A node of an avoided domain needs no term of its own.
    closed = [t for t in closed if t not in keeping and (t in domains or not covers(domains, t, store))]
    settled = {*keeping, *closed}
    own = [name for name in recorded if name not in settled and not covers(domains, name, store)]

    def lacks_room(needed: int, targets: Iterable[str]) -> bool:
        excluded = eligible_among((*keeping, *targets), eligible)
        return not has_room(pod, ahead + needed, constraints, eligible, excluded, store)

    why = ""
    if store.karpenter:
        by_hostname = {t for t in closed if t not in domains and not has_label(t, store)}
        if by_hostname and lacks_room(1, closed):
            closed, why = [target for target in closed if target not in by_hostname], _KARPENTER
    if not (closed or own):
        return Avoidance(keeping, (), why)

    doubt = pod.placement.opaque or constraints.doubt
    if kueue.may_narrow(pod.gates, pod.labels):
        doubt = "Kueue may yet narrow its nodes"
    if doubt:
        return Avoidance(keeping, (*closed, *own), f"its eligible nodes cannot be known: {doubt}")

    firm = _leaving_one(closed, keeping, eligible)
    added: list[str] = []
    if own:
        percent = (
            100 if detour and _free_of_percentage(pod, detour, now) else subject.settings.max_avoided_percent
        )
        # What is kept counts towards the percentage, unless a quarantine accounts for it.
        quarantined = {target_of(q) for q in quarantines}.intersection(keeping)
        added, limited_by = _within_percent(own, keeping, (*quarantined, *firm), eligible, percent)
        why = why or limited_by
    if len(firm) < len(closed):
        why = _KEEP_ONE if eligible.count(up_to=1) else _NONE_ELIGIBLE

    # A pod that cannot be replaced had better wait for room than be lost on a quarantined node.
    room_for_all = bool(need_room)
    if added and not need_room and (block := checks.irreplaceable(pod, subject, with_siblings=True)):
        need_room = f"it could not be replaced later ({block.message})"
    if (added or firm) and need_room:
        needed = places_needed(pod, subject, store)
        if lacks_room(needed, (*firm, *added)):
            whom = f"{ahead + needed} pods" if ahead + needed > 1 else "it"
            why = f"the other eligible nodes are not known to have room for {whom}, and {need_room}"
            added = []
            if room_for_all and lacks_room(needed, firm):
                firm = []
    required = {*firm, *added}
    return Avoidance((*keeping, *firm, *added), tuple(t for t in (*closed, *own) if t not in required), why)


def _free_of_percentage(pod: Pod, detour: Detour, now: float) -> bool:
    """Check whether the revision has started since its failures, or the pod may replace one that we evict."""
    moving = now < detour.moving_until and any(record.revision == pod.revision for record in detour.nodes)
    return moving or pod.revision in detour.proven


def _leaving_one(targets: list[str], keeping: tuple[str, ...], eligible: Eligible) -> list[str]:
    """Return the targets that can be required, taken in order, so that an eligible node is left."""

    def leaves_one(chosen: Iterable[str]) -> bool:
        excluded = len(eligible_among((*keeping, *chosen), eligible))
        return eligible.count(up_to=excluded + 1) > excluded

    if leaves_one(targets):
        return targets
    chosen: list[str] = []
    left = set(eligible) - eligible_among(keeping, eligible)
    for target in targets:
        if len(covered := eligible_among((target,), eligible) & left) < len(left):
            chosen.append(target)
            left -= covered
    return chosen


def _within_percent(
    nodes: list[str], keeping: tuple[str, ...], quarantined: tuple[str, ...], eligible: Eligible, percent: int
) -> tuple[list[str], str]:
    """Return the nodes that can be required on the workload's own evidence, and why no more can.

    The percentage is of the eligible nodes that are not `quarantined`.
    """
    closed = eligible_among(quarantined, eligible)
    candidates = [name for name in nodes if name in eligible]
    kept = len(eligible_among(keeping, eligible) - closed)
    # Stop counting once there are enough eligible nodes to require every candidate.
    enough = (len(candidates) + kept) * 100 // max(percent, 1) + 1
    count = eligible.count(up_to=len(closed) + enough) - len(closed)
    limit = min(count - 1, max(1, count * percent // 100))
    added = candidates[: max(0, limit - kept)]
    if count > kept:
        # Excluding a cordoned or tainted node costs nothing, and it may come back still broken.
        added += [name for name in nodes if name not in eligible]
    if not count:
        return added, _NONE_ELIGIBLE
    if limit >= count - 1:
        return added, _KEEP_ONE
    return (
        added,
        f"at most {percent}% of its eligible nodes are excluded until a pod of its revision has started",
    )
