"""Runs check pods for the failures in the queue, and gives each check that fails to the node's case.

From there a check is a probe like any other: it is repeated, compared with controls, and run until release.
"""

from collections.abc import Iterator

from cachetools import LRUCache

from sidestep.failures import rules
from sidestep.model.base.quantity import ONE
from sidestep.model.cluster.node import Node
from sidestep.model.crds.nodehealth import ALL_CHECKS, BUILT_IN, Fault, Reason, Result, State, check_of
from sidestep.model.pods.pod import Pod
from sidestep.model.store.store import Store
from sidestep.nodehealth.core.accusations import Accusation
from sidestep.nodehealth.core.case import Accuser, Case, Finding
from sidestep.nodehealth.core.cases import Cases
from sidestep.nodehealth.core.check_pods import skipped
from sidestep.nodehealth.core.check_queue import CheckQueue, Failure, Waiting
from sidestep.nodehealth.core.checks import Check
from sidestep.nodehealth.core.controls import Attempt, ProbeLog, Request
from sidestep.nodehealth.core.nodes import FIRST_CHECK, NodeChecks, RankedProbe
from sidestep.nodehealth.core.probes import (
    MAX_AT_ONCE,
    Outcome,
    Probe,
    checks_for,
    probe_named,
    resource_probe,
)
from sidestep.nodehealth.core.targets import Pool, could_run, free_devices, is_idle, pool_of, why_not_probed
from sidestep.nodehealth.verdict.quarantine import in_scope

_CANNOT_START = next(
    rule.container_reasons for rule in rules.CONTAINERS if rule.name == rules.CONTAINER_FAILED
)
# These also run out of time on a node that is merely busy.
_SLOW_UNDER_LOAD = ("disk", "fork", "gpu")
# The usual grace period of a pod, and a little more.
_GPU_WAIT = 35.0


def explains(fault: Fault | Probe, pod: Pod, accusation: Accusation, store: Store) -> bool:
    """Check whether this is a check whose failure would account for the pod's."""
    check = check_of(fault.name)
    cannot_start = accusation.reason in _CANNOT_START and check not in ("peer", "service", "dns")
    return bool(check) and (accusation.crashed or cannot_start) and in_scope(pod, fault.scope, store)


class CheckRounds:
    def __init__(self, store: Store, log: ProbeLog, nodes: NodeChecks, cases: Cases) -> None:
        self.queue = CheckQueue()
        self._store = store
        self._log = log
        self._nodes = nodes
        self._cases = cases
        # By GPU check and pool, the RuntimeClass under which that last passed.
        self._runtime_classes: LRUCache[tuple[str, Pool], str] = LRUCache(10_000)

    def accuse(self, node: Node, failure: Failure) -> bool:
        """Queue the failure for each check pod that could explain it, and return whether one is due."""
        probes = [p for p in checks_for(failure.pod, self._store) if could_run(p, node, self._store)]
        return any([self.queue.failed(node.name, node.uid, probe, failure) for probe in probes])  # noqa: C419

    def wanted(self, now: float) -> Iterator[RankedProbe]:
        """Yield the check pods that are due. They leave half of the room to the probes of start failures."""
        room = MAX_AT_ONCE // 2 - sum(
            bool(r.probe.runs) and not r.routine for r in self._log.running.values()
        )
        for place, (name, uid, waiting) in enumerate(self.queue.due(now)):
            node, case = self._store.nodes.named("", name), self._cases.get(name)
            probe = probe_named(waiting.probe.name, self._store.defaults)
            if room <= 0:
                return
            if not (node and node.uid == uid and probe) or (
                case and (case.override(now) or BUILT_IN in case.faults)
            ):
                self.queue.forget(name, uid)
            elif self._may_begin(node, case, waiting, now):
                room -= 1
                yield RankedProbe(FIRST_CHECK, Request(node, probe, now), place)
            elif name not in self._log.running:
                waiting.put_off(now)

    def _may_begin(self, node: Node, case: Case | None, waiting: Waiting, now: float) -> bool:
        if node.name in self._log.running or why_not_probed(node, self._store):
            return False
        probe = waiting.probe
        # A start failure first gets the probes that need no image.
        imageless = (BUILT_IN, *(resource_probe(name).name for name in probe.scope.resources))
        probing = case is not None and any(name in case.checks for name in imageless)
        if probing and not any(failure.accusation.crashed for failure in waiting.failures.values()):
            return False
        # A pod that is being stopped may hold just the GPU that is bad.
        stopping = (f.pod.uid for f in waiting.failures.values() if not f.is_exit and now < f.at + _GPU_WAIT)
        if probe.check == "gpu" and any(
            pod and not pod.finished for pod in map(self._store.pods.get, stopping)
        ):
            return False
        return all(free_devices(node, resource, self._store) > 0 for resource in probe.scope.resources)

    def equipped(self, request: Request) -> Request:
        """Have a GPU check ask for every free GPU, since only one may be bad, and for users' RuntimeClass."""
        node, probe = request.node, request.probe
        if probe.check != "gpu":
            return request
        # Slices of a GPU and shares of its time are given out one to a container.
        whole = probe.name == "check:gpu" and node.labels.get("nvidia.com/gpu.replicas", "1") == "1"
        wants_all = whole and not request.control
        devices = max(1, free_devices(node, probe.scope.resources[0], self._store)) if wants_all else 1
        # A node and its controls must use the same, or a tenant could pick one under which ours fails.
        proven = self._runtime_classes.get((probe.name, pool_of(node, probe, self._store)))
        runtime_class = self._log.starts.runtime_class(probe, node.name) if proven is None else proven
        return request._replace(probe=probe._replace(devices=devices, runtime_class=runtime_class))

    def ended(self, request: Request, outcome: Outcome, now: float) -> None:
        """Take the outcome of a check pod, check by check."""
        node, probe = request.node, request.probe
        attempts = [
            self._log.ended(request._replace(probe=part), self._part(request, name, outcome), now)
            for name, part in probe.parts().items()
        ]
        if probe.check == "gpu":
            key = probe.name, pool_of(node, probe, self._store)
            if attempts[0].result is Result.PASSED:
                self._runtime_classes[key] = probe.runtime_class
            elif attempts[0].result is Result.INCONCLUSIVE and outcome.reason != Reason.PROBE_UNSCHEDULABLE:
                self._runtime_classes.pop(key, None)
        current = self._store.nodes.named("", node.name)
        if request.control or not (current and current.uid == node.uid):
            return
        failed = [attempt for attempt in attempts if attempt.result is Result.FAILED]
        if self._is_news(request, outcome, failed) and (case := self._cases.open(node.name, now)):
            self._tell(case, request, outcome, attempts)
        if not outcome.checks:
            self.queue.proved_nothing(node.name, node.uid, probe, now)
        elif any(map(self._may_convict, failed)):
            self.queue.found_fault(node.name, node.uid, probe, now)
        else:
            self.queue.passed(node.name, node.uid, probe, request.started_at, now, repeat=not failed)

    def _may_convict(self, failure: Attempt) -> bool:
        node, probe = failure.request.node, failure.request.probe
        check = case.checks.get(probe.name) if (case := self._cases.get(node.name)) else None
        return not (self._log.fails_everywhere(probe, node) or (check and check.set_aside))

    def _is_news(self, request: Request, outcome: Outcome, failed: list[Attempt]) -> bool:
        """Check whether this goes into a NodeHealth. Routine checks reach all nodes, so they say less."""
        node = request.node
        case, record = self._cases.get(node.name), self._store.node_health.named("", node.name)
        if not request.routine or node.unproven or (case and (case.checks or case.faults)):
            return bool(failed or case or record or not outcome.checks)
        if failed:
            return any(map(self._may_convict, failed))
        if not outcome.checks:
            return outcome.result is Result.FAILED
        runs = record.status.probes[:1] if record else ()
        return any(run.result is not Result.PASSED and run.name != BUILT_IN for run in runs)

    def _part(self, request: Request, name: str, outcome: Outcome) -> Outcome:
        """Return what the pod's outcome says about one check."""
        if outcome.result is Result.FAILED and not outcome.checks:
            text = f"its pod did not start: {outcome.reason}: {outcome.message}"
            return Outcome(Result.INCONCLUSIVE, Reason.PROBE_INTERRUPTED, text)
        # A GPU's pod whose container cannot start shows a fault of the GPUs, since others may start.
        if not outcome.checks or (name == "gpu" and name not in outcome.checks):
            return outcome
        found, node = outcome.checks.get(name) or skipped("its container did not start"), request.node
        case = self._cases.get(node.name)
        if found.result is Result.PASSED and case and (fault := case.faults.get(request.probe.name)):
            present = sum(node.allocatable.get(resource, 0) for resource in fault.scope.resources) // ONE
            if request.probe.devices < min(fault.devices or 1, present):
                return skipped("it passed, but a pod holds one of the GPUs that it failed on")
        if not (found.timed_out and name in _SLOW_UNDER_LOAD):
            return found
        # One tenant could both load the node and fail its own pods.
        if not (
            is_idle(node, self._store) or self.queue.keeps_failing(node.uid, request.probe, namespaces=2)
        ):
            return skipped(f"{found.message}, but the node may be merely busy")
        return found

    def _tell(self, case: Case, request: Request, outcome: Outcome, attempts: list[Attempt]) -> None:
        node, now = request.node, attempts[0].ended_at
        failing = [attempt.request.probe for attempt in attempts if attempt.result is Result.FAILED]
        for failure in self.queue.failures(node.uid, request.probe) if failing else ():
            pod, accusation, at = failure
            if accusation.crashed and pod.uid not in case.accusers:
                case.note_failure(pod, accusation.reason, accusation.message, at)
            if lost_if := {probe.name for probe in failing if explains(probe, pod, accusation, self._store)}:
                case.note_accuser(Accuser(pod, at, lost_if))
        for probe in failing:
            if probe.name not in case.faults and probe.name not in case.checks:
                thorough = self.queue.keeps_failing(node.uid, probe)
                case.checks[probe.name] = Check(probe, wanted_since=now, thorough=thorough)
                case.accused_at = now
        followed = [a for a in attempts if a.request.probe.name in (*case.checks, *case.rechecks)]
        for attempt in reversed(followed):
            self._nodes.ended(case, attempt)
        if outcome.result is Result.FAILED and not outcome.checks:
            self._nodes.accuse(case, node, map(resource_probe, request.probe.scope.resources), now)
        if followed:
            return
        if request.probe.pod_kind != ALL_CHECKS or not outcome.checks:
            outcome = attempts[0].outcome
        elif outcome.result is Result.FAILED:  # All that failed may be due to load.
            outcome = next(a.outcome for a in attempts if a.result is Result.INCONCLUSIVE)
        case.note_run(request.probe.pod_kind, outcome, request.started_at, now)
        # What one kind of check pod has found stands until the same kind finds otherwise.
        other_kind = (check_of(case.last_failed) == "gpu") != (request.probe.check == "gpu")
        stands = case.finding.reason == Reason.RELEASED or (
            case.finding.reason == Reason.CONTROLS_FAILED and other_kind
        )
        if not (case.checks or case.faults or stands):
            verb = "passed" if outcome.result is Result.PASSED else "proved nothing"
            case.finding = Finding(
                State.HEALTHY, outcome.reason, f"A check pod {verb} there: {outcome.message}"
            )
