"""Decides, from the pods that do and do not appear in one namespace, whether our patch is what is refused.

A webhook never learns what became of a pod, and Sidestep may not create pods there, not even as a dry run.
So once two patched pods are missing, the next is let through unchanged, as a control. If that one appears,
the patch is under suspicion, but so is any fault that has just ended. Patched pods must therefore go missing
again, and a second control must appear. One patched pod that appears clears all suspicion.

Why a bare pod failed cannot be seen. One that fails for another reason can cost a later pod its steering,
and such failures just before both controls stop steering needlessly. Pods are then admitted unchanged.
"""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from sidestep.model.pods.pod import Pod
from sidestep.steering.core.missing_pods import is_built_in_refusal, is_denial

# A pod that has not appeared after this many seconds is missing. A Job tries again after 1 s.
_MISSING_AFTER = 0.9
# A control that has not appeared after this long never will.
_CONTROL_LASTS = 5.0
# A controller that fails for reasons of its own gets no control for this long.
_REST = 30.0
# A pod that comes within this time of its creator's last is a prompt retry: a Job's third try takes 2 s.
_PROMPT = 3.0
_MAX_CREATORS = 200


class Verdict(Enum):
    """What the appearance of a control has shown."""

    NOTHING_YET = auto()
    # The very pod that was refused a moment ago. That will do if no further pod comes to settle it.
    REFUSED_UNLESS_DISPROVED = auto()
    REFUSED = auto()


@dataclass
class _Creator:
    """A controller at one revision, or the pods without a controller that have the same images."""

    bare: bool
    # When its first two pods that are still outstanding were patched.
    patched_at: list[float] = field(default_factory=list)
    last_at: float = 0.0
    last_name: str = ""
    # When it last gave reason to think that its pods fail unchanged too. They then count only for itself.
    excused_at: float | None = None


class _Control(NamedTuple):
    at: float
    creator: str
    # Whether the patch was under suspicion when it was let through.
    second: bool
    same_pod: bool


@dataclass
class PatchEvidence:
    """One namespace's outstanding patched pods and controls.

    A pod under review may have no name yet, so `prefix` is its name or else its `generateName`.
    """

    # A control has appeared where patched pods had not, and no patched pod has appeared since.
    suspected: bool = False
    # The last denial that a controller has reported.
    denial: str = ""
    _admitted_at: float = 0.0
    _creators: dict[str, _Creator] = field(default_factory=dict)
    # By the controller's UID and the prefix.
    _controls: dict[tuple[str, str], _Control] = field(default_factory=dict)

    def concerns(self, pod: Pod) -> bool:
        """Check whether this pod, should it go missing, would add to what is already against the patch."""
        return self.suspected or bool(self._outstanding(pod))

    def last_try(self, pod: Pod) -> float:
        """Return when the pod's creator last tried, or 0 if it has no pod outstanding."""
        own = self._creators.get(pod.revision)
        return own.last_at if own and own.patched_at else 0.0

    def is_control(self, pod: Pod, prefix: str, now: float) -> bool:
        """Check whether this pod has just been made a control. A pod may be reviewed twice."""
        control = self._controls.get((controller_uid(pod), prefix))
        return control is not None and now < control.at + _MISSING_AFTER

    def needs_control(self, pod: Pod, now: float) -> bool:
        own = self._creators.get(pod.revision)
        if own and not own.bare and own.excused_at is not None and now < own.excused_at + _REST:
            return False
        # Under suspicion nothing is waited for, so that a burst loses only one more pod.
        again = self.suspected and own is not None and bool(own.patched_at)
        # In a storm many pods are merely slow, and a control is likely to land on a bad node.
        # A controller that is known to try again can afford to wait until its own pods are missing.
        missing = (own.patched_at if own else []) if _tries_again(pod) else self._outstanding(pod)
        return again or sum(at <= now - _MISSING_AFTER for at in missing) >= 2

    def start_control(self, pod: Pod, prefix: str, error: str, now: float) -> bool:
        """Make the pod a control, unless `error`, its controller's last, points to another cause.

        An unfamiliar error only puts the control off, so that no pod is refused for ever.
        """
        own, denied = self._creator(pod), is_denial(error)
        first_doubt = own.excused_at is None and not self.suspected
        other_cause = bool(error) and not denied and (first_doubt or is_built_in_refusal(error))
        if not other_cause:
            retried = len(own.patched_at) == 2 and own.last_at > max(now - _PROMPT, self._admitted_at)
            same_pod = retried and (
                denied if pod.controller else bool(pod.name) and pod.name == own.last_name
            )
            alone = all(c.excused_at is None or now > c.last_at + 2 * _REST for c in self._creators.values())
            self._controls = {key: c for key, c in self._controls.items() if now < c.at + _CONTROL_LASTS}
            control = _Control(now, pod.revision, self.suspected, same_pod and alone)
            self._controls[controller_uid(pod), prefix] = control
            self.denial = error if denied else self.denial
        # If the control appears, this is forgotten.
        own.patched_at, own.excused_at, own.last_at = [], now, now
        return not other_cause

    def on_patched(self, pod: Pod, now: float) -> None:
        own = self._creator(pod)
        own.patched_at, own.last_at, own.last_name = [*own.patched_at, now][:2], now, pod.name

    def on_patched_appeared(self, pod: Pod, now: float) -> None:
        """Clear all suspicion. Other controllers keep their own count, since their patches may differ."""
        self.suspected, self.denial, self._admitted_at = False, "", now
        self._controls.clear()
        self._creators.pop(pod.revision, None)
        # A later webhook may have changed a bare pod's images, so it is not known whose this was.
        for key, creator in list(self._creators.items()):
            if creator.bare and creator.excused_at is None:
                del self._creators[key]
            elif creator.bare:
                creator.patched_at = []

    def on_unchanged_appeared(self, pod: Pod, now: float) -> Verdict:
        uid = controller_uid(pod)
        key = next((key for key in self._controls if key[0] == uid and pod.name.startswith(key[1])), None)
        if key is None or now >= (control := self._controls.pop(key)).at + _CONTROL_LASTS:
            return Verdict.NOTHING_YET
        self._creators.pop(control.creator, None)
        if control.second:
            return Verdict.REFUSED
        if not self.suspected:
            self.suspected = True
            for creator in self._creators.values():  # Only what goes missing from now on counts.
                creator.patched_at = []
        return Verdict.REFUSED_UNLESS_DISPROVED if control.same_pod else Verdict.NOTHING_YET

    def _outstanding(self, pod: Pod) -> list[float]:
        """Return when the pods that count for this one were patched.

        Those of other creators count too, since some never try twice.
        """
        return [
            at
            for key, creator in self._creators.items()
            for at in creator.patched_at
            if key == pod.revision or (creator.excused_at is None and at > self._admitted_at)
        ]

    def _creator(self, pod: Pod) -> _Creator:
        """Return the pod's creator, which becomes the last to be forgotten."""
        creator = self._creators.pop(pod.revision, None) or _Creator(bare=not pod.controller)
        if len(self._creators) >= _MAX_CREATORS:
            del self._creators[next(iter(self._creators))]
        self._creators[pod.revision] = creator
        return creator


def _tries_again(pod: Pod) -> bool:
    return pod.controller is not None and pod.controller.group in ("apps", "batch")


def controller_uid(pod: Pod) -> str:
    return pod.controller.uid if pod.controller else ""
