"""The events and counters that follow a change in a NodeHealth's status."""

import enum

from sidestep.model.base.modes import Mode
from sidestep.model.base.names import API_VERSION
from sidestep.model.base.record import Ref
from sidestep.model.base.times import format_duration
from sidestep.model.crds.nodehealth import Basis, Experiment, Incident, State, Status
from sidestep.nodehealth.controller import metrics
from sidestep.nodehealth.core.gangs import GangVerdict
from sidestep.nodehealth.core.overview import OBSTACLES
from sidestep.nodehealth.core.statuses import Change
from sidestep.nodehealth.verdict.wording import check_for, meaning
from sidestep.runtime.writer import Writer


class EventReason(enum.StrEnum):
    NODE_QUARANTINED = "NodeQuarantined"
    DOMAIN_QUARANTINED = "DomainQuarantined"
    WOULD_QUARANTINE = "WouldQuarantine"
    NODE_RELEASED = "NodeReleased"
    DOMAIN_RELEASED = "DomainReleased"
    PROGRAM_FAILS_ON_NODE = "ProgramFailsOnNode"
    GANG_CHECKED = "GangChecked"
    NOT_QUARANTINED = "NotQuarantined"
    NODE_HEALTH_NOT_READY = "NodeHealthNotReady"


def announce(writer: Writer, change: Change, mode: Mode) -> None:
    case, before = change
    after, domain = case.status, case.spec.domain
    _count(before, after)
    about = (
        Ref(API_VERSION, "NodeHealth", case.name) if domain else Ref("v1", "Node", case.name, case.node_uid)
    )
    subject = f"the nodes with {domain}" if domain else f"node {case.name}"
    was, is_now = before.state is State.QUARANTINED, after.state is State.QUARANTINED
    if is_now and (not was or before.scope != after.scope):
        reason = EventReason.DOMAIN_QUARANTINED if domain else EventReason.NODE_QUARANTINED
        verb = "Quarantined"
        if mode is not Mode.ENFORCE:
            reason, verb = EventReason.WOULD_QUARANTINE, "Would quarantine"
        why = f": {words}" if (words := meaning(after.reason)) else ""
        text = f"{verb} {subject} for {after.scope}{why}. {after.message}"
        writer.event(about, "", reason, text, warning=True)
    elif was and not is_now and after.incidents:
        last = after.incidents[0]
        cost = f"{last.pods_lost} pods were lost and {last.pods_steered} steered"
        text = f"Released {subject} after {format_duration(last.until - last.since)}; {cost}. {after.message}"
        writer.event(about, "", EventReason.DOMAIN_RELEASED if domain else EventReason.NODE_RELEASED, text)
    elif (
        after.state is State.SUSPECT and after.basis is Basis.PODS and len(after.faults) > len(before.faults)
    ):
        text = f"Would quarantine {subject} for {after.scope}. {after.message}"
        writer.event(about, "", EventReason.WOULD_QUARANTINE, text, warning=True)
    for namespace, program in sorted(_shown_to_fail(after) - _shown_to_fail(before)):
        text = f"Pods of {program} in {namespace} keep failing on {subject}, and succeed elsewhere"
        writer.event(about, "", EventReason.PROGRAM_FAILS_ON_NODE, text, warning=True)
    if after.reason in OBSTACLES and after.reason != before.reason:
        text = f"{after.reason}; see `sidestep explain node/{case.name}`" if not domain else after.message
        writer.event(
            about, "", EventReason.NOT_QUARANTINED, f"Not quarantining {subject}: {text}", warning=True
        )


def _shown_to_fail(status: Status) -> set[tuple[str, str]]:
    """Return the namespaces and programs that are known to fail on this node alone."""
    return {(e.namespace, e.program) for e in status.avoided_by if e.experiment is not Experiment.RUNNING}


def announce_gang(writer: Writer, verdict: GangVerdict, workload: Ref) -> None:
    namespace = verdict.pod.namespace
    writer.event(
        workload, namespace, EventReason.GANG_CHECKED, verdict.message, warning=bool(verdict.culprits)
    )


def _count(before: Status, after: Status) -> None:
    if not after.incidents:
        return
    new = after.incidents[0]
    old = next((incident for incident in before.incidents[:1] if incident.since == new.since), None)
    if old is None:
        metrics.QUARANTINES.labels(new.basis).inc()
        old = Incident()
    metrics.PODS_LOST.inc(new.pods_lost - old.pods_lost)
    if check := check_for(new.reason):
        metrics.CHECK_PODS_LOST.labels(check).inc(new.pods_lost - old.pods_lost)
    metrics.PODS_STEERED.inc(new.distinct_pods_steered - old.distinct_pods_steered)
