"""Matches one rule of a policy against a pod."""

from collections.abc import Sequence

from sidestep.model.containers import Trouble
from sidestep.model.event import PULLING, PodEvent
from sidestep.model.pod import Pod
from sidestep.model.policy import Rule, Settings
from sidestep.steering.evidence import Evidence, troubled_since

# Users' patterns are tried on a bounded amount of text, however many events a pod has.
_MAX_EVENTS = 16


def by_rule(rule: Rule, pod: Pod, events: Sequence[PodEvent], settings: Settings) -> Evidence | None:
    own = [Trouble(pod.reason, pod.message)] if pod.reason or pod.message else []
    # What came before the pod's latest progress is over, and so are exits caused by its deletion.
    progress = max(pod.bound_at, pod.started_at, *(e.at for e in events if e.reason == PULLING))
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
    since: float | None = found.at
    if stuck and found in troubles:
        since = troubled_since(pod, events)
    elif stuck:
        since = max(pod.bound_at, min((e.first_at for e in events if e.reason == found.reason), default=0.0))
    if since is None:
        return None
    default = settings.stuck_after if stuck else 0.0
    return Evidence(
        verdict=rule.verdict,
        rule=f"the rule {rule.name}",
        reason=found.reason or rule.name,
        message=found.message or (f"exit code {found.exit_code}" if found.exit_code else ""),
        since=since,
        after=0.0 if pod.finished else default if rule.after is None else rule.after,
        stuck=stuck,
    )
