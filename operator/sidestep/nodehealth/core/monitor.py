"""All of node health's decisions for the cluster: accusations and probe results in, probes and statuses out.

Users' pods only accuse a node, since a tenant can make pods fail. Only Sidestep's own probes, compared with
controls on other nodes, establish a fault. The cap then decides which faults become quarantines.
"""

from typing import NamedTuple

from msgspec.structs import replace

from sidestep.failures import classify
from sidestep.failures.loss import Loss
from sidestep.model.base.modes import Mode
from sidestep.model.cluster.node import Node
from sidestep.model.crds.nodehealth import (
    BUILT_IN,
    Basis,
    CrashingWorkload,
    Fault,
    NodeHealth,
    Override,
    Reason,
    Result,
    State,
)
from sidestep.model.pods.pod import Pod
from sidestep.model.store.store import Store
from sidestep.nodehealth.core.accusations import Accusation
from sidestep.nodehealth.core.case import Accuser, Case, Finding
from sidestep.nodehealth.core.cases import Cases
from sidestep.nodehealth.core.check_queue import Failure
from sidestep.nodehealth.core.check_rounds import CheckRounds, explains
from sidestep.nodehealth.core.checks import LONGEST_DOUBT
from sidestep.nodehealth.core.controls import ProbeLog, Request
from sidestep.nodehealth.core.gangs import FELL_WITH_ITS_GANG, Gangs, GangVerdict
from sidestep.nodehealth.core.losses import LostPod, LostPods, OwnersOf
from sidestep.nodehealth.core.nodes import LAPSED, NodeChecks
from sidestep.nodehealth.core.probe_pods import Stage, stage_limit
from sidestep.nodehealth.core.probe_starter import ProbeStarter
from sidestep.nodehealth.core.probes import (
    Outcome,
    admin_probes,
    checks_for,
    device_probes,
    probe_named,
)
from sidestep.nodehealth.core.routine import RoutineProbes
from sidestep.nodehealth.core.statuses import Change, Statuses
from sidestep.nodehealth.core.targets import could_run, lists_device
from sidestep.nodehealth.core.volumes import VOLUME_REASONS
from sidestep.nodehealth.verdict.node_verdict import (
    CLEARED,
    DISABLED,
    TRUST_ENDED,
    has_expired,
    quarantine_mode,
)
from sidestep.nodehealth.verdict.quarantine import in_scope

# How long the first, second and any later quarantine by users' pods lasts, within a day of the last.
_HOURS_BY_PODS = (1, 4, 12)
# These come of something that the pod asks for and no probe does.
_NOT_MET_BY_A_PROBE = {*VOLUME_REASONS, "SysctlForbidden", "NodeAffinity", "NodePorts", "AppArmor"}


class Step(NamedTuple):
    probes: list[Request]
    changes: list[Change]
    # The pods that quarantines have counted since the last step.
    losses: list[Loss]
    gangs: list[GangVerdict]


class Monitor:
    """Decides which nodes to probe and to quarantine, for one term of a leader.

    It starts from the stored NodeHealths, and probes each quarantined node at once.
    """

    def __init__(self, store: Store, now: float, owners_of: OwnersOf = lambda pod: ()) -> None:
        self.cases = Cases(store)
        self._store = store
        self._lost = LostPods(store, owners_of)
        self._log = ProbeLog(store, self.cases.known_bad)
        self._nodes = NodeChecks(store, self._log)
        self._checks = CheckRounds(store, self._log, self._nodes, self.cases)
        self.routine = RoutineProbes(store, self._log, self.cases, now)
        self._gangs = Gangs(store, self._log, self.cases)
        self._probes = ProbeStarter(
            store, self.cases, self._log, nodes=self._nodes, checks=self._checks, routine=self.routine
        )
        self._statuses = Statuses(store, self.cases, self._lost)
        for record in store.node_health:
            node, status = store.nodes.named("", record.name), record.status
            replaced = node and status.node_uid != node.uid
            if replaced or status.state is not State.HEALTHY or status.doubt or record.spec.override:
                case = self.cases.ensure(record.name, now)
                if node and not replaced:
                    self._nodes.resume(case, node, now)
        self.cases.choose_domains(now)
        for pod in store.pods:
            self._log.starts.add(pod, now)

    def accuse(self, pod: Pod, accusation: Accusation, now: float, *, replayed: bool = False) -> bool:
        """Take a pod's first sign of failure, and return whether that may call for a probe.

        A `replayed` pod was there before this leader was.
        """
        node, store = self._store.nodes.named("", pod.node), self._store
        if node is None or quarantine_mode(store, now) is Mode.DISABLED:
            return False
        if accusation.crashed and pod.troubles and not (replayed or pod.deleted_at):
            self._gangs.pod_exited(pod, now)
        own = [probe for probe in admin_probes(store.defaults) if could_run(probe, node, store)]
        if quarantined := self.cases.quarantine_of(pod, node):
            faults = quarantined.faults.values()
            explains_crashes = any(
                f.reason == Reason.PODS_CRASH or f.name.startswith("probe:") for f in faults
            )
            lost = accusation.by_node_fault or (accusation.crashed and explains_crashes)
            lost = lost or any(explains(fault, pod, accusation, store) for fault in faults)
            if lost:
                self._lost.add(
                    LostPod(quarantined, pod, now, self.cases.closed_since(pod), replayed, accusation), now
                )
            # A quarantine that will end by time must not keep a probe from finding a lasting fault.
            if quarantined.status.basis is not Basis.PODS:
                return False
        if replayed and pod.finished:
            return False
        if accusation.crashed and (quarantined or not own):
            return self._checks.accuse(node, Failure(pod, accusation, now))
        if (case := self.cases.open(node.name, now)) is None:
            return False
        self._checks.accuse(node, Failure(pod, accusation, now))
        # A pod with a `nodeName` can ask for a device that does not exist.
        devices = [probe for probe in device_probes(pod, store) if lists_device(probe, node, store)]
        probes = own if accusation.crashed else [*devices, *own]
        if not quarantined:
            case.note_failure(pod, accusation.reason, accusation.message, now)
            lost_if = {probe.name for probe in own if in_scope(pod, probe.scope, store)}
            if accusation.by_node_fault:
                lost_if |= {BUILT_IN, *(probe.name for probe in probes if not probe.admin)}
            if lost_if:
                alike = accusation.by_node_fault and accusation.reason not in _NOT_MET_BY_A_PROBE
                case.note_accuser(Accuser(pod, now, lost_if, alike))
                if alike:
                    self._log.recent.pod_failed(node, now)
        if pod.host_network and accusation.by_node_fault:  # A fault of the pod network may have spread.
            for other in self.cases.on(node):
                self._nodes.recheck_now(other, lambda fault: fault.scope.pod_network, now)
        case.accused_by_pod = True
        self._nodes.accuse(case, node, probes, now)
        # A probe takes as long again to show that, and every pod that goes there meanwhile is stuck.
        if accusation.reason == Reason.KUBELET_SILENT and (check := case.checks.get(BUILT_IN)):
            check.doubt_until = now + LONGEST_DOUBT if check.doubt_until is None else check.doubt_until
        return True

    def add_fault(self, node: str, fault: Fault, pods: list[Pod], first_failure: float, now: float) -> None:
        """Take a fault that only these users' pods show. It ends by time, and later with each repeat."""
        if (case := self.cases.open(node, now)) is None or fault.name in case.faults:
            return
        repeats = sum(i.basis is Basis.PODS and i.until > now - 24 * 3600 for i in case.status.incidents)
        hours = _HOURS_BY_PODS[min(repeats, len(_HOURS_BY_PODS) - 1)]
        case.add_fault(replace(fault, since=now, expires_at=now + hours * 3600), None, first_failure)
        for pod in pods:
            crash = classify(pod, (), self._store.defaults).crash
            case.note_failure(pod, fault.reason, f"exit code {crash.exit_code}" if crash else "", now)
            case.note_accuser(Accuser(pod, now, {fault.name}))

    def avoid_for(self, node: str, entry: CrashingWorkload, now: float) -> None:
        """Have one program avoid a node until the entry expires. The node's state does not change."""
        if case := self.cases.open(node, now):
            case.avoid(entry, now)
            self._checks.queue.end_rest(case.node_uid)

    def pod_succeeded(self, pod: Pod, now: float) -> None:
        """Take a pod that has succeeded or stayed Ready, which ends its node's run of failures."""
        if node := self._store.nodes.named("", pod.node):
            self._checks.queue.succeeded(node.uid, pod, lambda probe: in_scope(pod, probe.scope, self._store))

    def pod_started(self, pod: Pod, now: float) -> None:
        """Take a pod that has started: it may show a repair, or stand in for a control."""
        self._log.starts.add(pod, now)
        if not self.cases or not (node := self._store.nodes.named("", pod.node)):
            return
        for case in self.cases.on(node):
            self._nodes.pod_started(case, pod, now)
        devices = device_probes(pod, self._store)
        gpus = [probe for probe in checks_for(pod, self._store) if probe.check] if devices else []
        for probe in (*devices, *gpus):
            self._log.pod_started(probe, node.name, now)
            for case in self.cases.values():
                if case.finding.reason == Reason.NO_CONTROLS and (check := case.checks.get(probe.name)):
                    check.not_before = min(check.not_before, now)

    def pod_steered(self, pod: Pod, names: set[str], *, replayed: bool = False) -> None:
        """Count a pod that has been given exclusions for the nodes and domains with these record names."""
        cases = [case for name in names if (case := self.cases.get(name)) and case.incidents.open]
        cases.sort(key=lambda case: (case.status.since, case.name))
        for case in cases:
            case.incidents.count_steered(pod, distinct=case is cases[0], replayed=replayed)

    def pod_evicted(self, pod: Pod) -> None:
        node = self._store.nodes.named("", pod.node)
        if node and (case := self.cases.quarantine_of(pod, node)):
            case.incidents.count_eviction()

    def node_changed(self, old: Node | None, new: Node, now: float) -> None:
        store = self._store
        if old is None and store.node_health.named("", new.name):
            self.cases.ensure(new.name, now)
        if old and (old.boot_id != new.boot_id or (new.ready and not old.ready)):
            for case in self.cases.on(new):
                self._nodes.recheck_now(case, lambda fault: True, now)
        self.routine.node_changed(old, new, now)

    def record_changed(self, old: NodeHealth | None, new: NodeHealth | None, now: float) -> None:
        """Follow an admin's change to a NodeHealth. Deleting one ends its quarantine."""
        if old and not new:
            self.cases.pop(old.name, None)
        elif new and (new.name in self.cases or old is None or old.spec != new.spec):
            case = self.cases.ensure(new.name, now)
            case.stale_override &= new.spec == case.spec
            case.spec = new.spec

    def probe_ended(self, request: Request, outcome: Outcome, now: float) -> None:
        self.routine.ended(request, outcome, now)
        if request.probe.runs:
            self._checks.ended(request, outcome, now)
            return
        if outcome.reason == Reason.PROBE_TIMED_OUT:
            timeout = request.probe.timeout(self._store.defaults)
            watched = self._store.outages.elapsed(request.started_at, now)
            if watched < (stage_limit(Stage.KUBELET, timeout, 0) if outcome.silent else timeout) - 1:
                text = "it ran out of time while the API server was away, or kubelets were reconnecting"
                outcome = Outcome(Result.INCONCLUSIVE, Reason.PROBE_INTERRUPTED, text)
            elif self._log.starts.in_scope_of(request.probe, request.node.name, now):
                text = f"{outcome.message}, but pods have started there in the last 5 min"
                reason = Reason.KUBELET_SILENT if outcome.silent else Reason.PODS_STILL_START
                outcome = Outcome(Result.INCONCLUSIVE, reason, text)
        attempt = self._log.ended(request, outcome, now)
        case = self.cases.get(request.node.name)
        if case and case.node_uid == request.node.uid and not request.control:
            self._nodes.ended(case, attempt)
        if request.routine and outcome.result is Result.FAILED:
            self._probes.follow_up(request.node, [request.probe], now)

    def step(self, now: float) -> Step:
        """Decide all that can be decided now. Each returned probe must be answered with `probe_ended`."""
        disabled = quarantine_mode(self._store, now) is Mode.DISABLED
        may_probe = not disabled and self._store.paused_until <= now
        self._lost.step(now)
        for case in self.cases.values():
            self._expire(case, now, disabled=disabled, may_probe=may_probe)
        for pod, has_accused in self._gangs.newly_fallen(now):
            if not has_accused:
                self.accuse(pod, FELL_WITH_ITS_GANG, now)
            if node := self._store.nodes.named("", pod.node):
                self._checks.queue.end_rest(node.uid)
        probes = self._probes.start(now) if may_probe else []
        changes = self._statuses.update(now, disabled=disabled)
        return Step(probes, changes, self._lost.take(), list(self._gangs.verdicts(now)))

    @property
    def retrying(self) -> bool:
        """Check whether a probe that just found no room is about to be tried again."""
        return any(check.retrying for case in self.cases.values() for check in case.checks.values())

    def forget_if_idle(self, name: str, now: float) -> None:
        """Drop a case whose status is stored, if it has nothing going on.

        What has happened since the last step, such as a probe's pass, is in no status yet and would be lost.
        """
        case = self.cases.get(name)
        if not case or case.checks or case.faults or case.override(now):
            return
        if case.status_for(case.finding, now) == case.status:
            del self.cases[name]

    def _expire(self, case: Case, now: float, *, disabled: bool, may_probe: bool) -> None:
        """End the faults and checks that an admin, the policy or time has ended."""
        self.cases.follow_node(case, now)
        if case.spec.clears(case.status):
            case.reset(*CLEARED)
        elif case.override(now) is Override.TRUST:
            case.reset(*TRUST_ENDED)
        elif disabled and (case.faults or case.checks):
            case.reset(*DISABLED)
        for name, fault in list(case.faults.items()):
            recheck = case.rechecks.get(name)
            if recheck and not may_probe and now >= recheck.due_at:
                recheck.blocked_since = recheck.blocked_since or now
            if recheck and recheck.lapsed(now, self._store.outages):
                case.drop_fault(name, LAPSED._replace(state=State.HEALTHY) if case.spec.domain else LAPSED)
                node, probe = self._store.nodes.named("", case.name), probe_named(name, self._store.defaults)
                if node and probe:
                    self._nodes.accuse(case, node, [probe], now)
            elif has_expired(fault, now):
                case.drop_fault(name, Finding(State.HEALTHY, Reason.RELEASED, "Its time has run out."))
