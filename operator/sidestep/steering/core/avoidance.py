"""Which avoided nodes a pod is required to stay off, and which it only prefers to."""

from typing import NamedTuple

from sidestep.evidence.suspects import is_current
from sidestep.model.detour import Detour
from sidestep.model.pod import Pod
from sidestep.model.record import some
from sidestep.model.store import Store
from sidestep.model.workload import PodWorkload
from sidestep.scheduling.eligibility import eligible_nodes
from sidestep.scheduling.fit import has_room, places_needed
from sidestep.scheduling.topology import reach_of
from sidestep.steering.core.replacement import irreplaceable

_KUEUE_GATE = "kueue.x-k8s.io/admission"


class Avoidance(NamedTuple):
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
) -> Avoidance:
    """`keeping` are required already and cannot be taken back.

    `need_room` is a reason to insist on room, after `ahead` siblings that are being moved have had theirs.
    """
    avoided = [record.name for record in detour.avoided(now) if is_current(record, store)] if detour else []
    fresh = [name for name in avoided if name not in keeping]
    if not (detour and fresh) or pod.exempt:
        return Avoidance(keeping)

    reach = reach_of(pod, avoided, store)
    doubt = pod.placement.opaque or reach.doubt
    if _KUEUE_GATE in pod.gates:
        doubt = "Kueue may yet narrow its nodes"
    if doubt:
        return Avoidance(keeping, tuple(fresh), f"its eligible nodes cannot be known: {doubt}")

    eligible = eligible_nodes(pod, reach, store)
    percent = subject.settings.max_avoided_percent
    candidates = [name for name in fresh if name in eligible]
    kept = sum(name in eligible for name in keeping)
    # More eligible nodes than it takes to require them all would change nothing.
    count = eligible.count(up_to=(len(candidates) + kept) * 100 // max(percent, 1) + 1)
    cap = count - 1
    if pod.revision not in detour.proven:
        cap = min(cap, max(1, count * percent // 100))
    added = candidates[: max(0, cap - kept)]
    if count > kept:
        # A node that is cordoned or tainted just now costs nothing to exclude, and may come back unmended.
        added += [name for name in fresh if name not in eligible]

    if not count:
        why = "no node is eligible just now"
    elif cap >= count - 1:
        why = "it must keep one eligible node"
    else:
        why = f"at most {percent}% of its eligible nodes are excluded until a pod of its revision has started"
    if not need_room and (block := irreplaceable(pod, subject, store, with_siblings=True)):
        need_room = f"it could not be replaced later ({block.message})"
    if added and need_room:
        needed = ahead + places_needed(pod, subject, store)
        if not has_room(pod, needed, reach, eligible, {*keeping, *added}, store):
            whom = f"{needed} pods" if needed > 1 else "it"
            why = f"the other eligible nodes are not known to have room for {whom}, and {need_room}"
            added = []
    required = set(added)
    return Avoidance((*keeping, *added), tuple(name for name in fresh if name not in required), why)
