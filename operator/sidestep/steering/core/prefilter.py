"""Whether a pod is worth a look, judged before its owners, and so its policy, are known."""

from sidestep.evidence.classify import judge
from sidestep.evidence.rules import SILENT
from sidestep.evidence.types import Evidence
from sidestep.model import names
from sidestep.model.pod import Pod
from sidestep.model.policy import DEFAULTS
from sidestep.model.store import Store


def held_by_us(pod: Pod) -> bool:
    """It waits behind our gate, or is unschedulable with our exclusion."""
    stranded = pod.unscheduled and not pod.node and pod.exclusions.required
    return pod.live and bool(stranded or not names.OUR_GATES.isdisjoint(pod.gates))


def suspicion(pod: Pod, store: Store) -> Evidence | None:
    """The evidence that falls due first under any policy."""
    events = store.events_by_pod[pod.namespace, pod.uid]
    if pod.started_at and not (pod.troubles or pod.reason or events):
        return None
    policies = (DEFAULTS, *(policy.settings for policy in store.policies))
    found = (judge(pod, events, settings) for settings in policies)
    return min((e for e in found if e and e.blames), key=lambda evidence: evidence.due, default=None)


def patience(evidence: Evidence, now: float) -> float:
    """Every pod is silent for a moment after its binding, so that is not worth a look-up yet."""
    return evidence.due - now if evidence.rule == SILENT else 0.0
