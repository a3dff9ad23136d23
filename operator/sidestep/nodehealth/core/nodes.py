"""Decides on one node: which probes an accusation leads to, and when they establish or end a fault."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from cachetools import LRUCache

from sidestep.model.node import Node
from sidestep.model.nodehealth import BUILT_IN, Fault, ProbeRun, Reason, Result, State
from sidestep.model.record import clip, some
from sidestep.model.store import Store
from sidestep.nodehealth.core.case import Case, Finding
from sidestep.nodehealth.core.checks import FIRST_RECHECK, FIRST_REST, LONGEST_WAIT, Check, Recheck
from sidestep.nodehealth.core.controls import Controls, ProbeLog, Request
from sidestep.nodehealth.core.probes import OS_LABEL, SANDBOX_PROBE, Outcome, Probe, probe_named
from sidestep.nodehealth.core.targets import may_be_scaled_down, why_not_probed

# Without a new accusation for this long, a check that gets nowhere ends, and a node's rest starts over.
FORGET_AFTER = 600.0
# After a probe was refused or failed everywhere, no other node starts a check with it for this long.
_HOLD = 10.0
_MAX_CHECKS = 16
LAPSED = Finding(
    State.SUSPECT, Reason.NOT_PROBED, "No probe could run for 30 minutes, so its quarantine ended."
)
RELEASED = Finding(State.HEALTHY, Reason.RELEASED, "Its probes pass again.")


class Wanted(NamedTuple):
    """A probe that a case asks for. Lower ranks go first when there are more than may run at once."""

    rank: int
    request: Request


CONTROL, CONTINUING, RECHECK, NEW = range(4)


class NodeChecks:
    """Runs the checks of single nodes. `known_bad` says which nodes are no use as controls."""

    def __init__(self, store: Store, log: ProbeLog, known_bad: Callable[[Node], bool]) -> None:
        # Each new fault's node and probe, with the controls that failed. The Monitor follows these up.
        self.new_faults: list[tuple[Node, Probe, tuple[str, ...]]] = []
        self._store = store
        self._log = log
        self._known_bad = known_bad
        # For a node that was accused and passed: until when it is left alone, and for how long that was.
        self._rests: LRUCache[str, tuple[float, float]] = LRUCache(10_000)
        self._holds: LRUCache[tuple[str, str | None], tuple[float, Finding]] = LRUCache(256)

    def accuse(self, case: Case, node: Node, probes: Iterable[Probe], now: float) -> None:
        """Start the built-in check, and after it these others, unless they are under way or have failed."""
        case.accused_at = now
        if BUILT_IN in case.faults:
            return
        rests_until, _ = self._rests.get(node.uid, (0.0, 0.0))
        for probe in (SANDBOX_PROBE, *probes):
            if probe.name not in (*case.checks, *case.faults) and len(case.checks) < _MAX_CHECKS:
                case.checks[probe.name] = Check(probe, rests_until, awaits_sandbox=probe is not SANDBOX_PROBE)

    def wanted(self, case: Case, node: Node, now: float) -> Iterator[Wanted]:
        """Act on what the node's checks have shown so far, and yield the probes that they need next."""
        for name, recheck in list(case.rechecks.items()):
            probe = probe_named(name, self._store.defaults)
            if probe is None or not probe.selects(node):
                case.drop_fault(name, RELEASED._replace(message=f"The policy no longer runs {name} there."))
            elif now < recheck.due_at:
                continue
            elif why_not_probed(node, self._store, even_cordoned=True):
                recheck.blocked_since = recheck.blocked_since or now
            else:
                yield Wanted(RECHECK, Request(node, probe, now))
        for check in list(case.checks.values()):
            if not check.awaits_sandbox and now >= check.not_before and check.probe.name in case.checks:
                yield from self._advance(case, check, node, now)

    def _advance(self, case: Case, check: Check, node: Node, now: float) -> Iterator[Wanted]:
        probe = check.probe
        if why := why_not_probed(node, self._store):
            self._put_off(case, check, Finding(State.SUSPECT, Reason.NOT_PROBED, f"Not probed: {why}."), now)
            check.not_before, check.retry_delay = now, FIRST_REST  # It is probed as soon as it may be.
            return
        if not check.results:
            held_until, finding = self._holds.get((probe.name, node.labels.get(OS_LABEL)), (0.0, None))
            if finding and now < held_until:
                case.finding, check.not_before = finding, held_until
                return
            if case.finding.state is State.HEALTHY and case.finding.reason not in _UNDECIDED:
                case.finding = Finding(State.SUSPECT, Reason.PROBING, "It is being probed.")
            yield Wanted(NEW, Request(node, probe, now))
            return
        controls = self._log.controls(
            probe,
            node,
            check.failing_since,
            inside=lambda other: other.name == node.name,
            known_bad=self._known_bad,
            pods_since=min([check.failing_since, *(accuser.at for accuser in case.accusers.values())]),
        )
        yield from (Wanted(CONTROL, Request(other, probe, now, control=True)) for other in controls.wanted)
        # The node must fail once more after its controls have passed, or a cluster-wide fault that has
        # just ended would be held against it.
        if not check.failed or (controls.passed and check.last_failure_began < controls.passed_at):
            yield Wanted(CONTINUING, Request(node, probe, now))
        elif node.name in self._log.running:
            return
        elif controls.passed:
            self._establish(case, check, node, controls, now)
        elif controls.refusal:
            self._undecided(case, check, node, controls, now)

    def _establish(self, case: Case, check: Check, node: Node, controls: Controls, now: float) -> None:
        probe, failure = check.probe, check.last_failure
        assert failure
        text = f"The probe {probe.name} fails there and passes on {some(controls.passed)}: {failure.message}"
        fault = Fault(
            name=probe.name,
            scope=probe.scope,
            reason=failure.reason,
            message=clip(text, 768),
            since=now,
            controls=controls.passed,
        )
        idle = may_be_scaled_down(node, self._store)
        recheck = Recheck(now, delay=FIRST_RECHECK / 2)
        recheck.record(Result.FAILED, now, relapses=0, idle=idle)
        case.add_fault(fault, recheck, check.failing_since)
        del case.checks[probe.name]
        if probe.name == BUILT_IN:
            case.checks.clear()
        self.new_faults.append((node, probe, controls.failed))

    def _undecided(self, case: Case, check: Check, node: Node, controls: Controls, now: float) -> None:
        name = check.probe.name
        if controls.refusal is Reason.NO_CONTROLS:
            text = f"The probe {name} fails there, and no comparable node has room to run it as a control."
            self._put_off(case, check, Finding(State.SUSPECT, Reason.NO_CONTROLS, text), now)
            return
        text = f"The probe {name} also fails on {some(controls.failed)}, so no node is blamed."
        finding = Finding(State.HEALTHY, Reason.CONTROLS_FAILED, text)
        self._holds[name, node.labels.get(OS_LABEL)] = (now + _HOLD, finding)
        self._put_off(case, check, finding, now)

    def _put_off(self, case: Case, check: Check, finding: Finding, now: float) -> None:
        """Try the check again later, or end it if nothing has accused the node for a long time."""
        case.finding = finding
        check.retry_later(now)
        pods = (self._store.pods.get(uid) for uid in case.accusers)
        wanted = now < case.accused_at + FORGET_AFTER or any(pod and pod.waiting for pod in pods)
        if not wanted and finding.reason != Reason.NO_CONTROLS:
            case.finding = finding._replace(state=State.HEALTHY)
            case.checks.clear()
            case.accusers.clear()

    def ended(self, case: Case, request: Request, outcome: Outcome, now: float) -> None:
        """Take the result of a probe that this case asked for on its own node."""
        node, probe = request.node, request.probe
        seconds = round(now - request.started_at, 3)
        result, reason, message = outcome
        case.note_probe(
            ProbeRun(
                name=probe.name,
                result=result,
                reason=reason,
                message=clip(message, 256),
                at=now,
                seconds=seconds,
            )
        )
        if recheck := case.rechecks.get(probe.name):
            idle = may_be_scaled_down(node, self._store)
            if recheck.record(result, now, relapses=case.incidents.relapses, idle=idle):
                case.drop_fault(probe.name, RELEASED)
                self._rests.pop(node.uid, None)
        elif (check := case.checks.get(probe.name)) is None:
            return
        elif result is Result.INCONCLUSIVE:
            if reason != Reason.PROBE_REFUSED and check.retry_soon(now):
                return
            text = f"The probe {probe.name} proved nothing: {message}"
            # With its sandbox up and no failure seen, a node is not suspect for having no free device.
            cleared = probe.name != BUILT_IN and not check.last_failure
            finding = Finding(State.HEALTHY if cleared else State.SUSPECT, reason, text)
            if reason == Reason.PROBE_REFUSED:
                self._holds[probe.name, node.labels.get(OS_LABEL)] = (now + _HOLD, finding)
            self._put_off(case, check, finding, now)
        else:
            check.record(outcome, request.started_at, now)
            if check.passed:
                self._passed(case, request, now)

    def _passed(self, case: Case, request: Request, now: float) -> None:
        node, name = request.node, request.probe.name
        del case.checks[name]
        for uid, accuser in list(case.accusers.items()):
            if accuser.at <= request.started_at:
                accuser.probes.discard(name)
            if not accuser.probes:
                del case.accusers[uid]
        if not any(check.last_failure for check in case.checks.values()):
            case.finding = Finding(State.HEALTHY, Reason.PROBE_PASSED, f"The probe {name} passed there.")
        if name == BUILT_IN:
            until, rest = self._rests.get(node.uid, (0.0, 0.0))
            rest = FIRST_REST if now > until + FORGET_AFTER else min(2 * rest, LONGEST_WAIT)
            if case.accused_by_pod:
                self._rests[node.uid] = (now + rest, rest)
            for check in case.checks.values():
                check.awaits_sandbox = False
        # A pod that failed while the probe ran may have met a fault that the probe just missed.
        if any(name in accuser.probes for accuser in case.accusers.values()):
            self.accuse(case, node, [request.probe], case.accused_at)

    def hasten(self, case: Case, mended: Callable[[Fault], bool], now: float) -> None:
        """Probe at once for each fault that a pod has just got past, or that a restart may have mended."""
        for name, recheck in case.rechecks.items():
            if mended(case.faults[name]):
                recheck.hasten(now)


# These stay on show while the check is tried again, so that the state does not flap.
_UNDECIDED = (Reason.CONTROLS_FAILED, Reason.PROBE_UNSCHEDULABLE, Reason.PROBE_REFUSED)
