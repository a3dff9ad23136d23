"""What a pod's state says about its node."""

from collections.abc import Sequence

import msgspec

from sidestep.model.containers import NEVER_RAN
from sidestep.model.event import PULLING, PodEvent
from sidestep.model.pod import Pod
from sidestep.model.policy import Verdict

# The events that go with a container that cannot be pulled, created or started.
_CONTAINER_EVENTS = frozenset({"Failed", "BackOff", "ErrImageNeverPull", "InspectFailed"})


class Evidence(msgspec.Struct, frozen=True, kw_only=True):
    verdict: Verdict
    rule: str
    reason: str
    message: str = ""
    # It counts once it has stood from `since` for `after` seconds.
    since: float = 0.0
    after: float = 0.0
    # A state that lasts, and not something that happened once.
    stuck: bool = False

    @property
    def due(self) -> float:
        return self.since + self.after

    @property
    def blames(self) -> bool:
        return self.verdict != Verdict.IGNORE


def troubled_since(pod: Pod, events: Sequence[PodEvent]) -> float | None:
    """When a container's trouble began, which its status omits. None until a pull's failure is reported."""
    reported = [event.first_at for event in events if event.reason in _CONTAINER_EVENTS]
    if not reported and any(event.reason == PULLING for event in events):
        return None
    ran_until = [t.at for t in pod.troubles if t.reason not in NEVER_RAN]
    return max(pod.bound_at, min(reported, default=0.0), *ran_until)
