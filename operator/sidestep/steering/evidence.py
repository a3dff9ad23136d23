"""What a pod's state says about its node."""

from collections.abc import Iterable, Sequence

import msgspec

from sidestep.model.event import PULLING, PodEvent
from sidestep.model.pod import Pod, Trouble
from sidestep.model.policy import Rule, Settings, Verdict
from sidestep.steering import builtin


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

    @property
    def rejection(self) -> bool:
        """Its controller will try again at once, and again."""
        return not self.stuck and self.rule in (builtin.REJECTED, builtin.PROVIDER_FAILED)


def judge(pod: Pod, events: Iterable[PodEvent], settings: Settings) -> Evidence | None:
    """None where there is nothing to judge: a healthy, unbound or exempt pod, or one that merely crashes."""
    if pod.exempt or not pod.node or pod.phase == "Succeeded" or (pod.deleted_at and not pod.reason):
        return None
    ordered = sorted(events, key=lambda event: (event.at, event.version))
    for rule in settings.rules:
        if evidence := _by_rule(rule, pod, ordered, settings):
            return evidence
    if pod.phase == "Failed":
        return _failed(pod)
    if pod.deleted_at:
        return None
    return _by_container(pod, settings) or (_waiting(pod, ordered, settings) if pod.waiting else None)


def _says(rule: Rule, reasons: frozenset[str], reason: str, message: str) -> bool:
    return (not reasons or reason in reasons) and (rule.message is None or bool(rule.message(message)))


def _failed(pod: Pod) -> Evidence | None:
    for rule in builtin.FAILED:
        if _says(rule, rule.pod_reasons, pod.reason, pod.message):
            return Evidence(
                verdict=rule.verdict, rule=rule.name, reason=pod.reason or "Rejected", message=pod.message
            )
    if pod.reason and not pod.started_at and not pod.troubles:
        return Evidence(verdict=Verdict.AVOID, rule=builtin.REJECTED, reason=pod.reason, message=pod.message)
    return _by_container(pod, None)


def _by_container(pod: Pod, settings: Settings | None) -> Evidence | None:
    """Without `settings` the pod has failed for good, and there is nothing to wait for."""
    for rule in builtin.CONTAINERS if pod.troubles else ():
        for trouble in pod.troubles:
            if trouble.reason in rule.container_reasons and not trouble.recovered:
                return _evidence(rule.verdict, rule.name, trouble, pod.bound_at, settings)
    return None


def _evidence(
    verdict: Verdict, rule: str, what: Trouble | PodEvent, since: float, settings: Settings | None
) -> Evidence:
    return Evidence(
        verdict=verdict,
        rule=rule,
        reason=what.reason,
        message=what.message,
        since=since,
        after=settings.stuck_after if settings else 0.0,
        stuck=settings is not None,
    )


def _waiting(pod: Pod, events: Sequence[PodEvent], settings: Settings) -> Evidence | None:
    if virtual := (Trouble(pod.reason, pod.message) if pod.reason == "ProviderFailed" else pod.unscheduled):
        return _evidence(Verdict.AVOID, builtin.PROVIDER_FAILED, virtual, pod.bound_at, settings)
    if pod.has_sandbox or pod.troubles:
        return None
    words = [(rule, event) for event in events if (rule := _event_rule(event))]
    # The kubelet's general time-out follows whatever really went wrong, a missing Secret too.
    words = [word for word in words if word[0].name != builtin.VOLUME_TIMEOUT] or words
    if words:
        rule, event = words[-1]
        # Time spent waiting through no fault of the node is not held against it.
        excused = max((e.at for r, e in words if r.verdict == Verdict.IGNORE), default=0.0)
        return _evidence(rule.verdict, rule.name, event, max(pod.bound_at, excused), settings)
    if not pod.taken_up:
        silence = Trouble("KubeletSilent", "the kubelet has not reported on the pod")
        return _evidence(Verdict.AVOID, builtin.SILENT, silence, pod.bound_at, settings)
    return None


def _event_rule(event: PodEvent) -> Rule | None:
    return next(
        (rule for rule in builtin.EVENTS if _says(rule, rule.event_reasons, event.reason, event.message)),
        None,
    )


# Users' patterns are tried on a bounded amount of text, however many events a pod has.
_MAX_EVENTS = 16


def _by_rule(rule: Rule, pod: Pod, events: Sequence[PodEvent], settings: Settings) -> Evidence | None:
    own = [Trouble(pod.reason, pod.message)] if pod.reason or pod.message else []
    # What came before the pod's latest progress is over, and so are exits caused by its deletion.
    progress = max(pod.started_at, max((e.at for e in events if e.reason == PULLING), default=0.0))
    warnings = [
        Trouble(e.reason, e.message, at=e.at) for e in events if e.reason != PULLING and e.at >= progress
    ]
    warnings = warnings[: -_MAX_EVENTS - 1 : -1]
    troubles = [] if pod.deleted_at else list(pod.troubles)

    groups = []
    if rule.container_reasons:
        groups.append([t for t in troubles if t.reason in rule.container_reasons])
    if rule.exit_codes:
        groups.append([t for t in troubles if t.exit_code in rule.exit_codes])
    if rule.event_reasons:
        groups.append([t for t in warnings if t.reason in rule.event_reasons])
    if rule.pod_reasons:
        groups.append([t for t in own if t.reason in rule.pod_reasons])
    if not all(groups):
        return None
    candidates = [t for group in groups for t in group] if groups else [*own, *troubles, *warnings]
    found = next((t for t in candidates if rule.message is None or rule.message(t.message)), None)
    if found is None:
        return None

    stuck = pod.live and (pod.waiting or not found.at)
    default = settings.stuck_after if stuck else 0.0
    return Evidence(
        verdict=rule.verdict,
        rule=f"the rule {rule.name}",
        reason=found.reason or rule.name,
        message=found.message or (f"exit code {found.exit_code}" if found.exit_code else ""),
        since=pod.bound_at if stuck else found.at,
        after=0.0 if pod.finished else default if rule.after is None else rule.after,
        stuck=stuck,
    )
