"""Decides on one node: which probes an accusation leads to, and when they establish or end a fault."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from cachetools import LRUCache
from msgspec.structs import replace

from sidestep.model.base.record import clip, some
from sidestep.model.cluster.node import Node
from sidestep.model.crds.nodehealth import (
    ALL_CHECKS,
    BUILT_IN,
    POD_NETWORK,
    Fault,
    Reason,
    Result,
    State,
    check_of,
    layer_of,
)
from sidestep.model.pods.pod import Pod
from sidestep.model.store.store import Store
from sidestep.nodehealth.core.case import Case, Finding
from sidestep.nodehealth.core.checks import (
    FIRST_RECHECK,
    FIRST_REST,
    LONGEST_DOUBT,
    LONGEST_WAIT,
    MANY_PASSES,
    Check,
    Recheck,
)
from sidestep.nodehealth.core.controls import FEW_PASSES, Attempt, Controls, ProbeLog, Request
from sidestep.nodehealth.core.probes import (
    OS_LABEL,
    SANDBOX_PROBE,
    SLOWEST_START,
    Probe,
    patience,
    probe_named,
)
from sidestep.nodehealth.core.targets import may_be_scaled_down, why_not_probed
from sidestep.nodehealth.core.unchecked import failing_checks
from sidestep.nodehealth.verdict.quarantine import in_scope

# Without a new accusation for this long, a check that gets nowhere ends, and a node's rest starts over.
FORGET_AFTER = 600.0
# After a probe was refused or failed everywhere, no other node starts a check with it for this long.
_HOLD = 10.0
_MAX_CHECKS = 16
# A node that fails three pods in ten passes this many thorough checks once in 300,000 times.
_MAX_CUT_SHORT = 3
# Doubt that lasts must leave room for that which precedes a verdict, in a pod's patch and among the cases.
_MOST_IN_DOUBT = 25
LAPSED = Finding(
    State.SUSPECT, Reason.NOT_PROBED, "No probe could run for 30 minutes, so its quarantine ended."
)
_PROBING = Finding(State.SUSPECT, Reason.PROBING, "It is being probed.")
RELEASED = Finding(State.HEALTHY, Reason.RELEASED, "Its probes pass again.")


class RankedProbe(NamedTuple):
    """A probe that a case asks for. Lower ranks go first when there are more than may run at once."""

    rank: int
    request: Request
    # Among those of one rank, the one that has waited longest goes first.
    since: float = 0.0


CONTROL, CONTINUING, RECHECK, NEW, FIRST_CHECK = range(5)


class _Rest(NamedTuple):
    """How a node that was accused and passed is left alone."""

    until: float = 0.0
    length: float = 0.0
    # How often pods that failed to start there have cut it short, since the node was last quiet.
    cut_short: int = 0


class NodeChecks:
    """Runs the checks of single nodes."""

    def __init__(self, store: Store, log: ProbeLog) -> None:
        # Each new fault's node and probe, with the controls that failed. The Monitor follows these up.
        self.new_faults: list[tuple[Node, Probe, tuple[str, ...]]] = []
        self._store = store
        self._log = log
        # By node UID.
        self._cooldowns: LRUCache[str, _Rest] = LRUCache(10_000)
        self._probe_backoffs: LRUCache[tuple[str, str | None], tuple[float, Finding]] = LRUCache(256)

    def accuse(self, case: Case, node: Node, probes: Iterable[Probe], now: float) -> None:
        """Start the built-in check, and after it these others, unless they are under way or have failed."""
        case.accused_at = now
        if BUILT_IN in case.faults:
            return
        rest = self._cooldowns.get(node.uid, _Rest())
        for probe in (SANDBOX_PROBE, *probes):
            if probe.name in case.checks or probe.name in case.faults or probe.name == ALL_CHECKS:
                continue
            if len(case.checks) >= _MAX_CHECKS:  # Make way by ending one that has only ever found no room.
                idle = (
                    name for name, check in case.checks.items() if check.misses and not check.last_failure
                )
                case.checks.pop(next((name for name in idle if name != BUILT_IN), ""), None)
            if len(case.checks) < _MAX_CHECKS:
                later = probe is not SANDBOX_PROBE
                case.checks[probe.name] = Check(probe, rest.until, awaits_sandbox=later, wanted_since=now)
        # Some pods start there and others keep failing to, so the last pass may have been luck.
        if (
            now < rest.until + FORGET_AFTER
            and rest.cut_short < _MAX_CUT_SHORT
            and any(accuser.like_a_probe for accuser in case.accusers.values())
            and self._log.starts.in_scope_of(SANDBOX_PROBE, node.name, now)
        ):
            for check in case.checks.values():
                if not (check.thorough or check.probe.runs_program or check.retry_delay > FIRST_REST):
                    check.thorough, check.not_before = True, now
                    self._cooldowns[node.uid] = rest._replace(until=now, cut_short=rest.cut_short + 1)

    def resume(self, case: Case, node: Node, now: float) -> None:
        """Take up the checks that an earlier leader was making."""
        status, settings = case.status, self._store.defaults
        if status.state is State.SUSPECT and not status.faults:
            probes = (probe_named(run.name, settings) for run in status.probes[:1])
            self.accuse(case, node, filter(None, probes), now)
        elif status.doubt and status.reason == Reason.CONTROLS_FAILED:
            failing, until = failing_checks(status), status.doubt.until
            for run in status.probes:
                if check_of(run.name) in failing and (probe := probe_named(run.name, settings)):
                    case.checks[probe.name] = Check(
                        probe, scope=probe.scope, doubt_until=until, set_aside=True
                    )

    def wanted(self, case: Case, node: Node, now: float) -> Iterator[RankedProbe]:
        """Act on what the node's checks have shown so far, and yield the probes that they need next."""
        for name, recheck in list(case.rechecks.items()):
            probe = probe_named(name, self._store.defaults)
            if probe is None or not probe.selects(node):
                case.drop_fault(name, _no_longer_run(name))
            elif why_not_probed(node, self._store, even_cordoned=True):
                if now >= recheck.due_at:
                    recheck.blocked_since = recheck.blocked_since or now
            else:
                yield from self._confirm(case, recheck, probe, node, now)
                if now >= recheck.due_at:
                    wait = patience(self._store.defaults, now - case.faults[name].since)
                    yield RankedProbe(RECHECK, Request(node, probe, now, patience=wait), recheck.due_at)
        for check in sorted(case.checks.values(), key=lambda check: layer_of(check.probe.name)):
            if check.set_aside:
                self._take_up(case, check, node, now)
            if not check.awaits_sandbox and now >= check.not_before and check.probe.name in case.checks:
                yield from self._advance(case, check, node, now)

    def _take_up(self, case: Case, check: Check, node: Node, now: float) -> None:
        """Go on with a check that was set aside, once another node of the pool has shown what it is like."""
        probe = check.probe
        if probe_named(probe.name, self._store.defaults) is None:
            case.end_check(probe.name, now)
            case.finding = _no_longer_run(probe.name)
        elif not self._log.is_untried(probe, node):
            case.checks[probe.name] = Check(probe, scope=check.scope, doubt_until=now + LONGEST_DOUBT)
            case.accused_at = now

    def _confirm(
        self, case: Case, recheck: Recheck, probe: Probe, node: Node, now: float
    ) -> Iterator[RankedProbe]:
        """After `repairAfter`, show the fault once more with controls, since a repair tool may act on it."""
        settings, fault = self._store.defaults.node_health, case.faults[probe.name]
        due = fault.since + settings.repair_after
        if (
            not settings.node_condition
            or fault.confirmed_at >= due
            or now < max(due, recheck.confirm_not_before)
        ):
            return
        since = recheck.confirming_since = recheck.confirming_since or now
        controls, last = self._controls(probe, node, since, since), self._log.last(probe, node.name)
        yield from (
            RankedProbe(CONTROL, Request(other, probe, now, control=True)) for other in controls.wanted
        )
        if controls.passed and not (last and last.request.started_at >= controls.passed_at):
            recheck.due_at = min(recheck.due_at, now)
        elif controls.passed and last and last.result is Result.FAILED:
            case.faults[probe.name], recheck.confirming_since = replace(fault, confirmed_at=now), 0.0
        elif controls.passed or controls.refusal:
            recheck.confirming_since, recheck.confirm_not_before = 0.0, now + recheck.delay

    def _controls(
        self, probe: Probe, node: Node, since: float, pods_since: float, *, intermittent: bool = False
    ) -> Controls:
        return self._log.controls(
            probe,
            node,
            since,
            inside=lambda other: other.name == node.name,
            pods_since=pods_since,
            passes=MANY_PASSES if intermittent else FEW_PASSES,
        )

    def _advance(self, case: Case, check: Check, node: Node, now: float) -> Iterator[RankedProbe]:
        probe = check.probe
        if why := why_not_probed(node, self._store):
            if not check.set_aside:
                not_probed = Finding(State.SUSPECT, Reason.NOT_PROBED, f"Not probed: {why}.")
                self._put_off(case, check, not_probed, now)
            check.not_before, check.retry_delay = now, FIRST_REST  # It is probed as soon as it may be.
            return
        request = Request(node, probe, now, patience=check.patience(self._store.defaults))
        held_until, finding = self._probe_backoffs.get((probe.name, node.labels.get(OS_LABEL)), (0.0, None))
        if not check.results:
            if finding and now < held_until:
                if case.finding.reason != finding.reason:
                    case.finding = finding
                self._end_if_forgotten(case, now)
                return
            undecided = case.finding.reason in _UNDECIDED and not case.last_ran_checks
            if case.finding.state is State.HEALTHY and not undecided:
                case.finding = _PROBING
            # While a node has only failed as a control, other suspects need more probes.
            last = self._log.last(probe, node.name)
            rank = CONTINUING if last and last.request.control and last.failures else NEW
            yield RankedProbe(rank, request, max(check.wanted_since, check.not_before))
            return
        if not check.failing_since:  # It has passed so far, but must do so again.
            yield RankedProbe(CONTINUING, request)
            return
        first_failure = min([check.failing_since, *(accuser.at for accuser in case.accusers.values())])
        controls = self._controls(
            probe, node, check.failing_since, first_failure, intermittent=check.intermittent
        )
        yield from (
            RankedProbe(CONTROL, Request(other, probe, now, control=True)) for other in controls.wanted
        )
        if self._log.fails_everywhere(probe, node):  # Only a control that passes would be news.
            if controls.refusal:
                self._undecided(case, check, node, controls, now)
            return
        # Where the probe has just failed on controls too, no other node is known to be better.
        if check.doubt_until is None and now >= held_until + LONGEST_DOUBT:
            check.doubt_until = now + LONGEST_DOUBT
            if probe.check and case.finding.state is State.HEALTHY:
                case.finding = _PROBING._replace(
                    message=f"The probe {probe.name} has failed, and is being tried again."
                )
        # It must fail as often as its controls pass. Then it must fail once more, or a cluster-wide fault
        # that has just ended would be held against it.
        behind = not check.intermittent and len(check.results) <= controls.passes_to_match + 1
        if not check.failed or behind or (controls.passed and check.last_failure_began < controls.passed_at):
            yield RankedProbe(CONTINUING, request)
        elif node.name in self._log.running:
            return
        elif controls.passed:
            if not self._lower_layer_undecided(case, probe, node):
                self._establish(case, check, node, controls, now)
        elif controls.refusal:
            self._undecided(case, check, node, controls, now)

    def _lower_layer_undecided(self, case: Case, probe: Probe, node: Node) -> bool:
        """Check whether a failing check may yet turn out to be the cause, and so name the incident."""
        return any(
            0 < layer_of(name) < layer_of(probe.name)
            and other.last_failure
            and other.results
            and not self._log.fails_everywhere(other.probe, node)
            for name, other in case.checks.items()
        )

    def _establish(self, case: Case, check: Check, node: Node, controls: Controls, now: float) -> None:
        probe, failure = check.probe, check.last_failure
        assert failure
        devices = last.request.probe.devices if (last := self._log.last(probe, node.name)) else 1
        text = f"The probe {probe.name} fails there and passes on {some(controls.passed)}: {failure.message}"
        fault = Fault(
            name=probe.name,
            scope=check.scope,
            reason=failure.reason,
            message=clip(text, 768),
            since=now,
            controls=controls.passed,
            intermittent=check.intermittent or None,
            devices=devices if devices > 1 else None,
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
        if controls.other_pools_pass and len(self._store.doubted_records[True]) <= _MOST_IN_DOUBT:
            self._set_aside(case, check, now)
            return
        if controls.refusal is Reason.NO_CONTROLS and not self._log.fails_everywhere(check.probe, node):
            text = f"The probe {name} fails there, and no comparable node has room to run it as a control."
            self._put_off(case, check, Finding(State.SUSPECT, Reason.NO_CONTROLS, text), now)
            return
        text = f"The probe {name} also fails on {some(controls.failed)}, so no node is blamed."
        if not controls.failed:
            text = (
                f"The probe {name} fails there, but is not known to pass in its pool, so no node is blamed."
            )
        finding = Finding(State.HEALTHY, Reason.CONTROLS_FAILED, text)
        if check.probe.check:  # That may be intended and last, so only users' failures have it tried again.
            case.end_check(name, now)
            if not any(other.doubt_until for other in case.checks.values()):
                case.finding = finding
            return
        self._probe_backoffs[name, node.labels.get(OS_LABEL)] = (now + _HOLD, finding)
        self._put_off(case, check, finding, now)

    def _set_aside(self, case: Case, check: Check, now: float) -> None:
        case.drop_accusers(check.probe.name, now)
        check.set_aside = True
        if now >= check.not_before:  # A check pod that ran for another reason does not put the next one off.
            check.retry_later(now)

    def _put_off(self, case: Case, check: Check, finding: Finding, now: float) -> None:
        case.finding = finding
        check.retry_later(now)
        self._end_if_forgotten(case, now)

    def _end_if_forgotten(self, case: Case, now: float) -> None:
        """End the checks that get nowhere, once nothing has accused the node for a long time."""
        pods = (self._store.pods.get(uid) for uid in case.accusers)
        wanted = now < case.accused_at + FORGET_AFTER or any(pod and pod.waiting for pod in pods)
        if not wanted and case.finding.reason != Reason.NO_CONTROLS:
            case.finding = case.finding._replace(state=State.HEALTHY)
            case.checks = {name: check for name, check in case.checks.items() if check.set_aside}
            case.accusers.clear()

    def ended(self, case: Case, attempt: Attempt) -> None:
        """Take the result of a probe that this case asked for on its own node."""
        request, outcome, now = attempt.request, attempt.outcome, attempt.ended_at
        node, probe = request.node, request.probe
        result, reason, message = outcome[:3]
        case.note_run(probe.name, outcome, request.started_at, now)
        if recheck := case.rechecks.get(probe.name):
            if result is Result.FAILED:
                case.failed_again(attempt)
                if recheck.passes:
                    case.faults[probe.name] = replace(case.faults[probe.name], intermittent=True)
            idle, intermittent = (
                may_be_scaled_down(node, self._store),
                bool(case.faults[probe.name].intermittent),
            )
            if recheck.record(
                result, now, relapses=case.incidents.relapses, idle=idle, intermittent=intermittent
            ):
                case.drop_fault(probe.name, RELEASED)
                self._cooldowns[node.uid] = _Rest(now)
        elif (check := case.checks.get(probe.name)) is None:
            return
        elif reason == Reason.KUBELET_SILENT:
            self._put_off(
                case,
                check,
                Finding(State.SUSPECT, reason, f"The probe {probe.name} is stuck: {message}."),
                now,
            )
            check.doubt_until = now + LONGEST_DOUBT
        elif reason == Reason.PODS_STILL_START:
            text = f"The probe {probe.name} proved nothing: {message}."
            self._put_off(case, check, Finding(State.HEALTHY, reason, text), now)
        elif result is Result.INCONCLUSIVE:
            if reason != Reason.PROBE_REFUSED and check.retry_soon(now):
                return
            text = f"The probe {probe.name} proved nothing: {message}"
            # With its sandbox up and no failure seen, a node is not suspect for having no free device.
            cleared = probe.name != BUILT_IN and not check.last_failure
            finding = Finding(State.HEALTHY if cleared else State.SUSPECT, reason, text)
            if reason == Reason.PROBE_REFUSED:
                self._probe_backoffs[probe.name, node.labels.get(OS_LABEL)] = (now + _HOLD, finding)
            self._put_off(case, check, finding, now)
        elif check.set_aside and result is Result.FAILED:
            self._set_aside(case, check, now)
        else:
            check.record(outcome, request.started_at, now)
            check.scope = attempt.scope
            if check.passed:
                self._passed(case, request, now)

    def _passed(self, case: Case, request: Request, now: float) -> None:
        node, name = request.node, request.probe.name
        case.end_check(name, request.started_at)
        if not any(check.last_failure for check in case.checks.values()):
            case.finding = Finding(State.HEALTHY, Reason.PROBE_PASSED, f"The probe {name} passed there.")
        if name == BUILT_IN:
            rest = self._cooldowns.get(node.uid, _Rest())
            rest = _Rest() if now > rest.until + FORGET_AFTER else rest
            length = min(max(2 * rest.length, FIRST_REST), LONGEST_WAIT)
            if case.accused_by_pod:
                self._cooldowns[node.uid] = _Rest(now + length, length, rest.cut_short)
            for check in case.checks.values():
                check.awaits_sandbox = False
        # A pod that failed while the probe ran may have met a fault that the probe just missed.
        if any(name in accuser.probes for accuser in case.accusers.values()):
            self.accuse(case, node, [request.probe], case.accused_at)

    def pod_started(self, case: Case, pod: Pod, now: float) -> None:
        """Probe at once for each fault that the pod has got past. One that is only time-outs is refuted."""
        for fault in [case.faults[name] for name in case.rechecks]:
            probe = probe_named(fault.name, self._store.defaults)
            # An admin's program may hang where other pods start.
            if fault.reason != Reason.PROBE_TIMED_OUT or probe is None or probe.admin:
                continue
            if pod.bound_at < fault.since - SLOWEST_START:  # Its sandbox may be older than the fault.
                continue
            if fault.name == BUILT_IN and pod.host_network:
                case.faults[BUILT_IN] = replace(fault, scope=POD_NETWORK)
            elif self._log.starts.in_scope_of(probe, pod.node, now):
                case.drop_fault(fault.name, RELEASED._replace(message="Pods start there again."))
        # Pods also start on a node that fails a check, unless it is the start of containers that fails.
        self.recheck_now(
            case,
            lambda f: check_of(f.name) in ("", "containers") and in_scope(pod, f.scope, self._store),
            now,
        )

    def recheck_now(self, case: Case, may_be_fixed: Callable[[Fault], bool], now: float) -> None:
        """Probe at once for each fault that a pod has just got past, or that a restart may have fixed."""
        for name, recheck in case.rechecks.items():
            if may_be_fixed(case.faults[name]):
                recheck.recheck_now(now)


def _no_longer_run(name: str) -> Finding:
    return RELEASED._replace(message=f"The policy no longer runs {name} there.")


# These stay on show while the check is tried again, so that the state does not flap.
_UNDECIDED = (
    Reason.CONTROLS_FAILED,
    Reason.PROBE_UNSCHEDULABLE,
    Reason.PROBE_REFUSED,
    Reason.PODS_STILL_START,
)
