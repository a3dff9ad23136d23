"""The leader's working state for one node or domain, and the NodeHealth status that follows from it."""

from typing import NamedTuple

from msgspec.structs import replace

from sidestep.model.base.record import clip, printable, some
from sidestep.model.crds.nodehealth import (
    ALL_CHECKS,
    BUILT_IN,
    EVERY_POD,
    MAX_AVOIDED_BY,
    MAX_EVIDENCE,
    MAX_PROBES,
    Basis,
    CrashingWorkload,
    Doubt,
    FailedWorkload,
    Fault,
    NodeHealth,
    Override,
    ProbeRun,
    Reason,
    Result,
    Scope,
    State,
    Status,
    check_of,
    combined,
    layer_of,
)
from sidestep.model.pods.pod import Pod
from sidestep.nodehealth.core.checks import Check, Recheck
from sidestep.nodehealth.core.controls import Attempt
from sidestep.nodehealth.core.incidents import IncidentLog
from sidestep.nodehealth.core.probes import Outcome
from sidestep.nodehealth.verdict.wording import plain_reason

_MAX_ACCUSERS = 1000


class Finding(NamedTuple):
    """A state, and why."""

    state: State
    reason: str
    message: str
    basis: Basis = Basis.PROBE
    scope: Scope = EVERY_POD


class Accuser(NamedTuple):
    """A pod that failed on the node, and counts as lost if one of these probes goes on to fail there."""

    pod: Pod
    at: float
    probes: set[str]
    # The built-in probe could fail as the pod did, so it is worth repeating.
    like_a_probe: bool = False


class Case:
    """One node's or domain's running checks, established faults, evidence and incidents.

    All but the checks is stored in its NodeHealth, so that a new leader carries on from there.
    """

    def __init__(self, record: NodeHealth, now: float) -> None:
        status = record.status
        self.name = record.name
        self.spec = record.spec
        self.status = status
        self.node_uid = status.node_uid
        self.incidents = IncidentLog(record.name, status)
        # These three are by the name of the probe.
        self.checks: dict[str, Check] = {}
        self.faults = {fault.name: fault for fault in status.faults}
        self.rechecks = {fault.name: Recheck(now) for fault in status.faults if fault.basis is Basis.PROBE}
        self.accusers: dict[str, Accuser] = {}
        self.accused_at = 0.0
        # A node that only Sidestep itself wanted probed earns no rest by passing.
        self.accused_by_pod = False
        self.first_failure = 0.0
        # What is shown while there is no fault and no override.
        self.finding = Finding(State.HEALTHY, Reason.RELEASED, "Its quarantine has ended.")
        if status.state is State.HEALTHY:
            self.finding = Finding(State.HEALTHY, status.reason, status.message)
        # The override was meant for an earlier node of this name, and is to be removed from the spec.
        self.stale_override = False
        self._evidence = status.evidence
        self._probes = status.probes
        self._avoided_by = status.avoided_by

    def override(self, now: float) -> Override | None:
        return None if self.stale_override else self.spec.override_at(now)

    @property
    def deciding(self) -> bool:
        """Check whether a verdict on the node is still to come."""
        return any(not check.set_aside for check in self.checks.values())

    @property
    def finding_without_faults(self) -> Finding:
        if self.deciding or not self.checks:
            return self.finding
        text = (
            f"The probe {some(sorted(self.checks, key=layer_of))} fails there and passes in other pools, but "
            "has never passed in its own, which may differ on purpose. So no node is blamed."
        )
        return Finding(State.HEALTHY, Reason.CONTROLS_FAILED, text)

    @property
    def worth_storing(self) -> bool:
        """Check for anything to say. A node that was probed unasked, and did not fail, has nothing."""
        # `doctor` finds a check image that cannot be pulled by these.
        failed = any(
            run.result is Result.FAILED
            or (
                run.name == ALL_CHECKS
                and run.result is Result.INCONCLUSIVE
                and run.reason != Reason.CHECK_SKIPPED
            )
            for run in self._probes
        )
        return bool(failed or self._evidence or self._avoided_by or self.faults or self.status.incidents)

    def note_failure(self, pod: Pod, reason: str, message: str, now: float) -> None:
        key = (pod.namespace, clip(pod.tool_group or str(pod.controller or pod.ref), 300))
        others = [entry for entry in self._evidence if (entry.namespace, entry.workload) != key]
        pods = 1 + sum(entry.pods for entry in self._evidence if (entry.namespace, entry.workload) == key)
        newest = FailedWorkload(
            namespace=key[0], workload=key[1], reason=reason, message=clip(message, 256), pods=pods, at=now
        )
        self._evidence = (newest, *others)[:MAX_EVIDENCE]

    def note_accuser(self, accuser: Accuser) -> None:
        if known := self.accusers.get(accuser.pod.uid):
            known.probes.update(accuser.probes)
        elif len(self.accusers) < _MAX_ACCUSERS:
            self.accusers[accuser.pod.uid] = accuser

    def end_check(self, name: str, until: float) -> None:
        """End a check that convicts nobody."""
        del self.checks[name]
        self.drop_accusers(name, until)

    def drop_accusers(self, name: str, until: float) -> None:
        """Have a probe no longer account for the pods that failed until then."""
        for uid, accuser in list(self.accusers.items()):
            if accuser.at <= until:
                accuser.probes.discard(name)
            if not accuser.probes:
                del self.accusers[uid]

    def note_run(self, name: str, outcome: Outcome, began: float, now: float) -> None:
        result, reason, message = outcome[:3]
        seconds = round(now - began, 3)
        self.note_probe(
            ProbeRun(
                name=name, result=result, reason=reason, message=clip(message, 256), at=now, seconds=seconds
            )
        )

    def note_probe(self, run: ProbeRun) -> None:
        """Add a run. The newest of the built-in probe always stays, since steering goes by it."""
        runs = [run, *self._probes]
        if len(runs) > MAX_PROBES:
            only = runs[-1].name == BUILT_IN and all(other.name != BUILT_IN for other in runs[:-1])
            del runs[-2 if only else -1]
        self._probes = tuple(runs)

    @property
    def last_failed(self) -> str:
        """The name of the probe that failed most recently, if any has."""
        return next((run.name for run in self._probes if run.result is Result.FAILED), "")

    @property
    def last_ran_checks(self) -> bool:
        return any(run.name == ALL_CHECKS or check_of(run.name) for run in self._probes[:1])

    def avoid(self, entry: CrashingWorkload, now: float) -> None:
        """Add or replace the entry of a program that avoids the node. One namespace cannot fill the list."""
        key = entry.namespace, entry.program
        others = [e for e in self._avoided_by if e.expires_at > now and (e.namespace, e.program) != key]
        if sum(other.namespace == entry.namespace for other in others) < MAX_AVOIDED_BY // 4:
            self._avoided_by = (entry, *others)[:MAX_AVOIDED_BY] if entry.expires_at > now else tuple(others)

    def add_fault(self, fault: Fault, recheck: Recheck | None, first_failure: float) -> None:
        if not self.faults:
            self.first_failure = min([first_failure, *(accuser.at for accuser in self.accusers.values())])
        self.faults[fault.name] = fault
        if recheck:
            self.rechecks[fault.name] = recheck

    def failed_again(self, attempt: Attempt) -> None:
        """Keep the built-in probe's fault in step with its newest error. A time-out says nothing new."""
        fault, (_, reason, message) = self.faults.get(attempt.request.probe.name), attempt.outcome[:3]
        if not fault or fault.name != BUILT_IN or reason == Reason.PROBE_TIMED_OUT:
            return
        if fault.scope != attempt.scope or fault.reason == Reason.PROBE_TIMED_OUT:
            text = clip(f"{fault.message.partition(': ')[0]}: {message}", 768)
            self.faults[BUILT_IN] = replace(fault, scope=attempt.scope, reason=reason, message=text)

    def drop_fault(self, name: str, finding: Finding) -> None:
        self.faults.pop(name, None)
        self.rechecks.pop(name, None)
        self.finding = finding

    def reset(self, reason: Reason, message: str, *, forget_evidence: bool = False) -> None:
        """End all checks and faults. The incidents stay."""
        for pending in (self.checks, self.faults, self.rechecks, self.accusers):
            pending.clear()
        self._avoided_by = ()
        self.finding = Finding(State.HEALTHY, reason, message)
        if forget_evidence:
            self._evidence, self._probes = (), ()

    def status_for(self, finding: Finding, now: float) -> Status:
        times = [
            *(recheck.due_at for recheck in self.rechecks.values()),
            *(check.not_before for check in self.checks.values() if check.not_before > now),
        ]
        doubted = [(check.doubt_until or 0.0, check.scope) for check in self.checks.values()]
        doubted = [(until, scope) for until, scope in doubted if until > now]
        doubt = None
        if doubted and not (finding.state is State.QUARANTINED and finding.scope.every_pod):
            doubt = Doubt(until=max(until for until, _ in doubted), scope=combined(s for _, s in doubted))
        status = replace(
            self.status,
            doubt=doubt,
            state=finding.state,
            reason=finding.reason,
            message=clip(printable(finding.message), 1024),
            basis=finding.basis,
            scope=finding.scope,
            node_uid=self.node_uid,
            since=self.status.since if finding.state is self.status.state and self.status.since else now,
            next_probe_at=round(min(times, default=0.0)),
            cleared_at=self.spec.cleared_at,
            faults=tuple(self.faults.values()),
            avoided_by=tuple(entry for entry in self._avoided_by if entry.expires_at > now),
            evidence=self._evidence,
            probes=self._probes,
        )
        return self.incidents.written_into(status)


def quarantine_for(faults: list[Fault]) -> Finding:
    """Return the quarantine that these faults call for, named after the widest, best proven and lowest."""
    main = min(faults, key=lambda f: (not f.scope.every_pod, f.basis is not Basis.PROBE, layer_of(f.name)))
    reason = plain_reason(main.reason, main.message) if main.name == BUILT_IN else main.reason
    return Finding(State.QUARANTINED, reason, main.message, main.basis, combined(f.scope for f in faults))
