"""Works out that a namespace's admission rules refuse steered pods, and says for how long steering stops.

Sidestep may not create pods there, not even as a dry run. So when steered pods do not appear, it lets one
pod through unchanged, as a trial. If that one appears, the patch was the cause. The conclusion is stored
as an Event in that namespace, where every replica and every command can read it.
"""

from collections.abc import MutableMapping
from dataclasses import dataclass, field
from typing import NamedTuple

from sidestep.model import names
from sidestep.model.event import PodEvent
from sidestep.model.pod import Pod
from sidestep.model.store import Store
from sidestep.model.times import format_time, parse_time
from sidestep.steering.core.reasons import Block, BlockReason

# The seconds for which steering stops: at first, and at most. Each repeat lasts four times as long.
FIRST_STOP, LONGEST_STOP = 120.0, 1800.0
# A trial begins this long after the first missing pod, if its controller has reported a denial or has not.
# A ReplicaSet tries again after 1.3, 2.6 and 5.1 s, and a Job after 1, 3 and 7 s.
_TRIAL_AFTER_DENIAL, _TRIAL_OTHERWISE = 0.9, 2.5
_TRIAL_LASTS = 2.0
# The most creators whose tries are kept. Three are enough for a trial, so some can be taken out again.
_MAX_CREATORS = 32
# Longer than a controller's longest wait between two tries, which is 1,000 s.
REMEMBER_FOR = 1200.0
# In place of a controller's UID, the key of the `Missing` that stands for all controllers of a namespace.
WHOLE_NAMESPACE = ""
# What a FailedCreate event says when a webhook, a policy or validation has refused the pod. Any other error
# may pass by itself, and a trial at the next try would then blame our patch.
_DENIALS = ("denied the request", "denied request", "is invalid")
# What it says when an unchanged pod would have failed too.
_UNRELATED = (
    "exceeded quota",
    "failed quota",
    "insufficient quota",
    "status unknown for quota",
    "quota evaluation timed out",
    "cannot be fulfilled on resourcequotas",
    "already exists",
    "failed calling webhook",
    "error looking up service account",
    "violates PodSecurity",
)
# What a LimitRange says. A denial is free text, in which the same words may be about our patch.
_LIMIT_RANGE = ("usage per Container", "usage per Pod", "limit to request ratio per ")
_PREFIX = "Nothing is steered or evicted in this namespace until "


class Refusal(NamedTuple):
    """A time in which a namespace is not steered, since its admission rules refuse steered pods."""

    since: float
    until: float
    message: str

    @property
    def block(self) -> Block:
        text = f"admission rules refuse steered pods here, so steering stops until {format_time(self.until)}"
        return Block(BlockReason.STEERING_REFUSED, text)


def _parse(event: PodEvent) -> Refusal:
    try:
        until = parse_time(event.message.removeprefix(_PREFIX).partition(",")[0])
    except ValueError:
        until = 0.0
    return Refusal(event.first_at, min(until, event.first_at + LONGEST_STOP), event.message)


def last_refusal(store: Store, namespace: str) -> Refusal | None:
    """Return the namespace's newest stored refusal. Tenants can write Events, but only in their own."""
    newest = max(store.refusal_events[namespace], key=lambda event: event.version, default=None)
    return _parse(newest) if newest else None


def refusal_in(store: Store, namespace: str, now: float) -> Refusal | None:
    """Return the stored refusal that is in force in the namespace, if any."""
    refusal = last_refusal(store, namespace)
    return refusal if refusal and now < refusal.until else None


def next_refusal(last: Refusal | None, error: str, now: float) -> Refusal:
    """Return a refusal that begins now. `error` is what the API server said, if that is known."""
    repeats = last is not None and last.until <= now < last.until + LONGEST_STOP
    span = 4 * (last.until - last.since) if last and repeats else FIRST_STOP
    until = now + min(max(span, FIRST_STOP), LONGEST_STOP)
    said = error.partition("is forbidden: ")[2] or error
    cause = said or "steered pods did not appear, and an unchanged one did"
    return Refusal(now, until, f"{_PREFIX}{format_time(until)}, as admission refuses steered pods: {cause}")


def is_patched(pod: Pod) -> bool:
    """Check whether the pod has our exclusions or our back-off gate."""
    return names.EXCLUSIONS in pod.annotations or names.BACKOFF_GATE in pod.gates


@dataclass
class Missing:
    """The patched pods of one controller, or of a whole namespace, of which none has appeared."""

    since: float
    last_at: float = 0.0
    # The UID of the last pod's controller, or "" if it had none.
    controller: str = ""
    # How many different controllers, or pods without one, have tried in turn.
    creators: int = 0
    # The controller's last error, unless that is known to be unrelated.
    error: str = ""
    trial_at: float = 0.0
    # The controller's UID, and the name or `generateName`, of each pod in the trial.
    trial_pods: set[tuple[str, str]] = field(default_factory=set)
    # An unchanged pod has gone missing too, so something else refuses pods, such as a quota.
    trial_failed: bool = False
    # A trial has been put off for a newcomer. That is done once, since some creators never try again.
    put_off: bool = False
    # The last error that was looked up would have failed an unchanged pod too.
    unrelated: bool = False
    # The controller's UID and the time, for the latest try of each of the last few creators.
    tries: list[tuple[str, float]] = field(default_factory=list)
    # The controllers' UIDs of the pods in the last trial that failed.
    failed_by: frozenset[str] = frozenset()

    def on_patched(self, controller: str, now: float) -> None:
        if self.trial_at:
            self.since, self.trial_at, self.trial_failed = now, 0.0, True
            self.failed_by = frozenset(uid for uid, _ in self.trial_pods)
            self.trial_pods.clear()
        self.creators += not controller or controller != self.controller
        self.controller, self.last_at = controller, now
        others = [entry for entry in self.tries if not controller or entry[0] != controller]
        self.tries = [*others, (controller, now)][-_MAX_CREATORS:]

    def without(self, controller: str, now: float) -> "Missing | None":
        """Return a namespace's entry without this controller's tries and old ones; None if empty."""
        others = [(uid, at) for uid, at in self.tries if uid != controller and now < at + REMEMBER_FOR]
        if len(others) == len(self.tries) and not self.has_tried_out(controller):
            return self
        if not others:
            return None
        rest = Missing(since=others[0][1], failed_by=self.failed_by - {controller})
        for other, at in others:
            rest.on_patched(other, at)
        rest.trial_failed = bool(rest.failed_by)
        rest.put_off = self.put_off and len(others) > 2 and rest.last_at >= rest.since + _TRIAL_AFTER_DENIAL
        return rest

    def has_tried_out(self, controller: str) -> bool:
        """Check whether this controller had an unchanged pod in the current trial or the last failed one."""
        return controller in self.failed_by or any(uid == controller for uid, _ in self.trial_pods)

    def in_trial(self, now: float) -> bool:
        return bool(self.trial_at) and now < self.trial_at + _TRIAL_LASTS

    def overdue(self, now: float) -> bool:
        """Check whether to look up the controller's error, and then to ask `starts_trial`."""
        return not self.trial_at and now >= self.since + _TRIAL_AFTER_DENIAL

    def starts_trial(self, error: str, now: float, *, newcomer: bool = False) -> bool:
        """Start a trial if it is time for one, given the controller's last error.

        `newcomer` says that the pod at hand is from another creator than the one that reported the error.
        """
        # One stall in etcd can use up the whole wait and fail a whole batch, so a later try must fail too.
        repeated = self.trial_failed or self.put_off or self.last_at >= self.since + _TRIAL_AFTER_DENIAL
        persists = now >= self.since + _TRIAL_OTHERWISE and (repeated or not error)
        self.unrelated = _is_unrelated(error)
        if self.unrelated:
            self.since, self.error = now, ""
        elif error and newcomer and not self.put_off:
            # The error may be about those workloads, and the newcomer's pod would then appear patched too.
            self.since, self.put_off = now, True
        elif _is_denial(error) or persists:
            self.trial_at, self.error = now, error
        return bool(self.trial_at)

    def is_trial_pod(self, pod: Pod) -> bool:
        controller = pod.controller.uid if pod.controller else ""
        return any(uid == controller and pod.name.startswith(name) for uid, name in self.trial_pods)

    @property
    def conclusive(self) -> bool:
        """Whether the appearance of a trial pod shows that our patch is refused."""
        return _is_denial(self.error) or not self.trial_failed


def expect_pod(known: MutableMapping[str, Missing], controller: str, now: float) -> None:
    """Note a patched pod in one namespace's entries: under its controller, and under `WHOLE_NAMESPACE`.

    A controller whose unchanged pods go missing too, or would, says nothing about our patch. So it is taken
    out of the namespace's entry. What other creators have added stays, or one failing CronJob could hide
    for ever that their pods are refused.
    """
    keys, whole = {controller, WHOLE_NAMESPACE}, known.get(WHOLE_NAMESPACE)
    if controller and whole and whole.has_tried_out(controller):
        known.setdefault(controller, Missing(since=now)).trial_failed = True
    if controller and (own := known.get(controller)) and (own.trial_at or own.trial_failed or own.unrelated):
        keys = {controller}
        known.pop(WHOLE_NAMESPACE, None)
        if whole and (rest := whole.without(controller, now)):
            known[WHOLE_NAMESPACE] = rest
    for key in keys:
        entry = known.get(key) or Missing(since=now)
        entry.on_patched(controller, now)
        known[key] = entry


def _is_denial(error: str) -> bool:
    return any(text in error for text in _DENIALS)


def _is_unrelated(error: str) -> bool:
    texts = _UNRELATED if _is_denial(error) else _UNRELATED + _LIMIT_RANGE
    return any(text in error for text in texts)
