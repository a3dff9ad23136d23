"""Decides which avoided nodes a pod is required to stay off, and which it only prefers to avoid."""

from typing import NamedTuple

from sidestep.evidence.suspects import is_current
from sidestep.model.detour import Detour
from sidestep.model.pod import Pod
from sidestep.model.record import some
from sidestep.model.store import Store
from sidestep.model.workload import PodWorkload
from sidestep.scheduling.fit import has_room, places_needed
from sidestep.steering.core.pod_checks import PodChecks

_KUEUE_GATE = "kueue.x-k8s.io/admission"


class Avoidance(NamedTuple):
    """The nodes that a pod's required and preferred node affinity will exclude."""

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
    """Split the workload's avoided nodes into required and preferred, so that the pod stays schedulable.

    `keeping` are nodes that the pod already has as required, which cannot be undone. `need_room` is a reason
    to require a node only if the others have free room, after `ahead` evicted siblings have taken theirs.
    """
    avoided = [record.name for record in detour.avoided(now) if is_current(record, store)] if detour else []
    undecided = [name for name in avoided if name not in keeping]
    if not (detour and undecided) or pod.exempt:
        return Avoidance(keeping)

    checks = checks or PodChecks(store)
    constraints, eligible = checks.nodes_for(pod, avoided)
    doubt = pod.placement.opaque or constraints.doubt
    if _KUEUE_GATE in pod.gates:
        doubt = "Kueue may yet narrow its nodes"
    if doubt:
        return Avoidance(keeping, tuple(undecided), f"its eligible nodes cannot be known: {doubt}")

    percent = subject.settings.max_avoided_percent
    candidates = [name for name in undecided if name in eligible]
    kept = sum(name in eligible for name in keeping)
    # Stop counting once there are enough eligible nodes to require every candidate.
    count = eligible.count(up_to=(len(candidates) + kept) * 100 // max(percent, 1) + 1)
    limit = count - 1
    if pod.revision not in detour.proven:
        limit = min(limit, max(1, count * percent // 100))
    added = candidates[: max(0, limit - kept)]
    if count > kept:
        # Excluding a cordoned or tainted node costs nothing, and it may come back still broken.
        added += [name for name in undecided if name not in eligible]

    if not count:
        why = "no node is eligible just now"
    elif limit >= count - 1:
        why = "it must keep one eligible node"
    else:
        why = f"at most {percent}% of its eligible nodes are excluded until a pod of its revision has started"
    if not need_room and (block := checks.irreplaceable(pod, subject, with_siblings=True)):
        need_room = f"it could not be replaced later ({block.message})"
    if added and need_room:
        needed = ahead + places_needed(pod, subject, store)
        if not has_room(pod, needed, constraints, eligible, {*keeping, *added}, store):
            whom = f"{needed} pods" if needed > 1 else "it"
            why = f"the other eligible nodes are not known to have room for {whom}, and {need_room}"
            added = []
    required = set(added)
    return Avoidance((*keeping, *added), tuple(name for name in undecided if name not in required), why)
