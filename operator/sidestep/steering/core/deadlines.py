"""Decides whether a Job's stuck pod can be ended by a deadline in place of an eviction, and when.

Its kubelet then fails it, and that final status earns it a free retry. But a deadline cannot be withdrawn,
and a kubelet looks at it only between two attempts to start the pod. If an attempt that is under way
succeeds, the pod is killed after its start, and the Job is charged. So a deadline is set only on a kubelet
that answers, just after a failure that leaves it time to see the deadline before the pod can start.
"""

import re

from sidestep.failures import rules
from sidestep.failures.types import CONTAINER_EVENTS
from sidestep.model.base import names
from sidestep.model.base.record import Json
from sidestep.model.base.times import format_time
from sidestep.model.crds.nodehealth import BUILT_IN, Reason, Result
from sidestep.model.crds.policy import RuleVerdict
from sidestep.model.pods.event import PodEvent
from sidestep.model.pods.pod import Pod
from sidestep.model.store.store import Store
from sidestep.nodehealth.verdict.probed import faults_for
from sidestep.steering.core import free_retries, replacement
from sidestep.steering.core.reasons import BlockReason
from sidestep.steering.core.snapshot import Member, Snapshot

# A kubelet tries again 10 s or more after a failure, and must have the deadline by then.
JUST_AFTER = 4.0
# A kubelet that has not reported a failure for this long has used up its 25 events about the pod.
REPORTS_EVERY = 20.0
# A volume is tried again after 0.5 s, doubling, and so from its ninth failure on only after 122 s.
_FAILURES_UNTIL_LONGEST_BACKOFF = 9
_VOLUME_NAME = re.compile(r'for volume "([^"]*)"')
# A kubelet that waits for a volume sees a deadline only after two minutes.
_ENDS_WITHIN = 150.0
# A failing volume, like a quarantined node's probe, is tried every two minutes at least.
_REPORTS_WITHIN = 150.0


def is_possible(found: Member, snapshot: Snapshot) -> bool:
    """Check whether a deadline would move the pod for free, where an eviction would not."""
    (pod, workload, evidence, _), store = found, snapshot.store
    job, node = workload.job, store.nodes.named("", pod.node)
    refusal, _ = snapshot.refused.get(pod.uid, (None, 0.0))
    return bool(
        job
        and snapshot.retry_webhook
        and pod.job_tracked
        and not (pod.started_at or pod.has_container or free_retries.ending_of(pod))
        and (pod.kubelet_reported and node and node.ready)
        and evidence
        and evidence.rule not in (rules.HUNG, rules.SILENT, rules.PROVIDER_FAILED)
        and not _may_be_slow(evidence.rule, evidence.message)
        and not (refusal and refusal.reason == BlockReason.FREE_RETRY_UNAVAILABLE)
        and not replacement.evicts_for_free(job, pod)
        and not replacement.deadline_could_fail(job)
        and not free_retries.ineligible(pod, workload, store)
        and not free_retries.used_up(pod, workload, store)
    )


def awaited_until(pod: Pod) -> float:
    """Return until when a pod with our deadline is left to its kubelet; 0 for any other pod.

    On a read-only disk the kubelet cannot finish, and after this time the rules for an eviction apply.
    """
    ending = free_retries.ending_of(pod)
    return ending.at + _ENDS_WITHIN if ending else 0.0


def is_overdue(found: Member, store: Store, now: float) -> bool:
    """Check whether the pod's kubelet has long stopped reporting the failure, which a deadline waits for."""
    pod = found.pod
    reports = (event.at for event in store.events_by_pod[pod.namespace, pod.uid] if shows_failure(event))
    return found.evidence is not None and now > max([found.evidence.due, *reports]) + _REPORTS_WITHIN


def _may_be_slow(rule: str, message: str) -> bool:
    """Check for a time-out of the runtime or a volume. A kubelet that waits for one sees no deadline.

    If the wait then ends well, it starts the pod before all else.
    """
    return rule != rules.IMAGE_FAILED and (rule == rules.VOLUME_TIMEOUT or rules.is_timeout(message))


def shows_failure(event: PodEvent) -> bool:
    """Check whether the event says that an attempt to start its pod has just failed."""
    rule = rules.for_event(event)
    return rule.verdict != RuleVerdict.IGNORE if rule else event.reason in CONTAINER_EVENTS


def leaves_time(event: PodEvent, store: Store) -> bool:
    """Check whether the kubelet would see a deadline set just after this failure before it starts the pod.

    Most failures end its attempt. A volume's does not: the attempt waits for 123 s while the volume is tried
    again and again, so the volume's next try must be as far off as that.
    """
    rule = rules.for_event(event)
    if not (rule and rule.name == rules.VOLUME_FAILED) or event.message.startswith("Unable to "):
        return True
    # An error that names its request is a new event each time.
    step = event.reason, _VOLUME_NAME.findall(event.message)[:1]
    events = store.events_by_pod[event.namespace, event.pod_uid]
    failures = sum(e.count for e in events if (e.reason, _VOLUME_NAME.findall(e.message)[:1]) == step)
    return failures >= _FAILURES_UNTIL_LONGEST_BACKOFF


def probe_just_failed(found: Member, store: Store, now: float) -> bool:
    """Check whether a probe that always fails on the pod's node has just done so again, with an error.

    An attempt at the pod may then be under way, but would fail alike. That is not so for a volume.
    """
    pod = found.pod
    if rules.step_of(found.evidence) == rules.VOLUME_FAILED:
        return False
    health = store.node_health.named("", pod.node)
    run = next((run for run in health.status.probes if run.name == BUILT_IN), None) if health else None
    return bool(
        run
        and run.result is Result.FAILED
        and run.reason != Reason.PROBE_TIMED_OUT
        and now - run.at < JUST_AFTER
        and any(fault.name == BUILT_IN and not fault.intermittent for fault in faults_for(pod, store, now))
    )


def patch(pod: Pod, reason: str, now: float) -> Json:
    """Return the merge patch that ends the pod, unless it has changed."""
    annotations = {names.ENDING: f"{pod.uid} {format_time(now)} {reason}"}
    return {
        "metadata": {"uid": pod.uid, "resourceVersion": str(pod.version), "annotations": annotations},
        "spec": {"activeDeadlineSeconds": 1},
    }
