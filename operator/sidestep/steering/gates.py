"""What to do with pods that wait behind a scheduling gate, ours or anyone's."""

from typing import NamedTuple

from sidestep.model import names
from sidestep.model.detour import Detour
from sidestep.model.modes import Mode
from sidestep.model.pod import Pod
from sidestep.model.store import Store
from sidestep.steering.avoidance import Avoidance, choose
from sidestep.steering.backoff import MAX_DELAY, holds_back
from sidestep.steering.snapshot import Member


class Adjustment(NamedTuple):
    pod: Pod
    # None leaves its affinity as it is.
    avoidance: Avoidance | None
    lift: frozenset[str]


def held_until(found: Member, detour: Detour) -> float:
    """When a back-off lets our gates on the pod lift; 0 for at once."""
    pod, subject, _ = found
    backoff = holds_back(detour, pod, subject)
    if backoff and not names.OUR_GATES.isdisjoint(pod.gates) and subject.mode == Mode.ENFORCE:
        return pod.created_at + min(backoff.delay_seconds, MAX_DELAY)
    return 0.0


def adjust(found: Member, detour: Detour, store: Store, now: float) -> Adjustment | None:
    pod, subject, _ = found
    if not (pod.gates and pod.live) or held_until(found, detour) > now:
        return None
    lift, present = names.OUR_GATES.intersection(pod.gates), pod.exclusions
    if subject.mode == Mode.ENFORCE:
        avoidance = choose(pod, subject, detour, store, now, keeping=present.required)
        if (set(avoidance.required), set(avoidance.preferred)) != (
            set(present.required),
            set(present.preferred),
        ):
            return Adjustment(pod, avoidance, lift)
    return Adjustment(pod, None, lift) if lift else None
