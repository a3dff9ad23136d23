"""Control probes: the same probe on other nodes, which must pass before a node or a domain is blamed."""

import itertools
import math
import zlib
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, TypeVar, cast

from cachetools import LRUCache

from sidestep.model.cluster.node import Node
from sidestep.model.crds.nodehealth import BUILT_IN, POD_NETWORK, Reason, Result, Scope, sandbox_scope
from sidestep.model.store.store import Store
from sidestep.nodehealth.core.checks import MANY_PASSES
from sidestep.nodehealth.core.probes import OS_LABEL, Outcome, Probe
from sidestep.nodehealth.core.recent_results import MOST_FAILURES, RecentResults
from sidestep.nodehealth.core.starts import RecentStarts
from sidestep.nodehealth.core.targets import Pool, could_run, pool_of, why_not_probed

NEEDED = 2
MAX_TRIES = 6
_MAX_LOGGED = 10_000
# Where every node fails now and then, a pass or two is luck. With this many in a row on each control, and as
# many failures on the suspect, luck convicts about one in 1,000 of the nodes that fail their first probe.
FEW_PASSES = 3
# A node that has failed this often in a row is no sample of how often sound nodes fail.
_FAILURES_OF_A_BAD_NODE = 3
# Controls are chosen among this many nodes, so that a choice costs no more in a large cluster.
_CANDIDATES = 100
_NODES_PER_SECOND_KEPT = 500
# Seconds. A control that takes longer for its next probe may hang, so new suspects do not wait for it.
_IN_USE_FOR = 2.0

T = TypeVar("T")


class Request(NamedTuple):
    """A probe to run on a node."""

    node: Node
    probe: Probe
    started_at: float
    control: bool = False
    # How long it may wait for a sandbox that shows no error, if that is longer than its time-out.
    patience: float = 0.0
    # Nothing has accused the node.
    routine: bool = False


class Attempt(NamedTuple):
    """A probe that has ended."""

    request: Request
    outcome: Outcome
    # The pods that would fail alike, if it failed.
    scope: Scope
    ended_at: float
    # When each of the node's last passes in a row began and ended, this one included.
    passes: tuple[tuple[float, float], ...] = ()
    # How often the probe has failed there since it last passed, this time included.
    failures: int = 0

    @property
    def result(self) -> Result:
        return self.outcome.result


class Controls(NamedTuple):
    """Where the controls of one check stand. With no field set, some are still running."""

    # The nodes that passed, once there are enough of them, and when the last of those did.
    passed: tuple[str, ...] = ()
    passed_at: float = 0.0
    # Why there will not be enough.
    refusal: Reason | None = None
    # The nodes to try next.
    wanted: tuple[Node, ...] = ()
    failed: tuple[str, ...] = ()
    # How many of their passes the suspect must match with failures: all so far while they run. Once they are
    # done, a slow suspect need only match those that were added for failures on sound nodes.
    passes_to_match: int = 0
    # They are refused only because they are of other pools, and the check has never passed in the suspect's.
    other_pools_pass: bool = False


class ProbeLog:
    """The probes that are running, and each node's last result of each kind. All checks share controls.

    `known_bad` says which nodes are no use as controls.
    """

    def __init__(self, store: Store, known_bad: Callable[[Node], bool]) -> None:
        # By node name.
        self.running: dict[str, Request] = {}
        self.starts = RecentStarts(store)
        self.recent = RecentResults()
        # The time of the Monitor's present step.
        self.now = 0.0
        self._store = store
        self._known_bad = known_bad
        self._answers: LRUCache[Hashable, tuple[float, object]] = LRUCache(32)
        self._attempts: LRUCache[str, dict[str, Attempt]] = LRUCache(256)
        # By probe, the newest two nodes.
        self._pod_starts: LRUCache[str, dict[str, float]] = LRUCache(256)
        # By check and pool: whether it has ever passed there, and whether it now fails on controls too.
        self._has_passed: LRUCache[tuple[str, Pool], bool] = LRUCache(_MAX_LOGGED)
        self._fails_everywhere: LRUCache[tuple[str, Pool], bool] = LRUCache(_MAX_LOGGED)

    def fails_everywhere(self, probe: Probe, node: Node) -> bool:
        """Check whether no node of this one's pool has passed the check since its controls last failed."""
        return bool(probe.check) and self._key(probe, node) in self._fails_everywhere

    def is_untried(self, probe: Probe, node: Node) -> bool:
        """Check whether the check has neither passed in this node's pool, nor failed on its controls."""
        key = self._key(probe, node)
        return key not in self._has_passed and key not in self._fails_everywhere

    def _key(self, probe: Probe, node: Node) -> tuple[str, Pool]:
        return probe.name, pool_of(node, probe, self._store)

    def ended(self, request: Request, outcome: Outcome, now: float) -> Attempt:
        name, result = request.node.name, outcome.result
        self.running.pop(name, None)
        if request.probe.check and result is Result.PASSED:
            self._has_passed[key := self._key(request.probe, request.node)] = True
            self._fails_everywhere.pop(key, None)
        attempts = self._attempts.setdefault(request.probe.name, {})
        last = attempts.pop(name, None)
        passes = (
            (*(last.passes if last else ()), (request.started_at, now)) if result is Result.PASSED else ()
        )
        scope = self._scope_of(request, outcome, now)
        failures = 0 if passes else (last.failures if last else 0) + (result is Result.FAILED)
        kept = passes[-MANY_PASSES * (1 + MOST_FAILURES) :]
        attempts[name] = Attempt(request, outcome, scope, now, kept, failures)
        if self._known_bad(request.node):
            self.recent.forget(request.probe, request.node)
        elif result is not Result.INCONCLUSIVE:
            self.recent.add(request.probe, request.node, now, failed=not passes, control=request.control)
        if len(attempts) > _MAX_LOGGED:
            del attempts[next(iter(attempts))]
        return attempts[name]

    def _scope_of(self, request: Request, outcome: Outcome, now: float) -> Scope:
        if request.probe.name != BUILT_IN:
            return request.probe.scope
        if outcome.reason == Reason.PROBE_TIMED_OUT and self.starts.on_host_network(request.node.name, now):
            return POD_NETWORK
        return sandbox_scope(outcome.reason, outcome.message)

    def last(self, probe: Probe, node: str) -> Attempt | None:
        return self._attempts.get(probe.name, {}).get(node)

    def since(self, probe: Probe, at: float) -> list[Attempt]:
        """Return the attempts that began at or after this time, in the order in which they ended."""
        found = []
        for attempt in reversed(self._attempts.get(probe.name, {}).values()):
            if attempt.ended_at < at:
                break
            if attempt.request.started_at >= at:
                found.append(attempt)
        return found[::-1]

    def pod_started(self, probe: Probe, node: str, now: float) -> None:
        """Note that a user's pod has started with the device of this probe. Two nodes are enough to keep."""
        starts = self._pod_starts.get(probe.name, {})
        self._pod_starts[probe.name] = dict([(n, at) for n, at in starts.items() if n != node][-1:]) | {
            node: now
        }

    def controls(
        self,
        probe: Probe,
        suspect: Node,
        since: float,
        *,
        inside: Callable[[Node], bool],
        pods_since: float,
        passes: int,
    ) -> Controls:
        """Weigh the probes since `since` on nodes that are not `inside` what is being checked.

        Each must have these `passes` in a row, or more if the probe has lately failed on sound nodes. Where
        MANY_PASSES are asked for, the suspect fails only now and then, and no control may fail.
        """
        nodes, pool, key = self._probeable(probe), None, self._key(probe, suspect)
        own = self._pools(probe).get(key[1], []) if probe.check else []
        if any(not inside(node) and not self._known_bad(node) for node in own):
            nodes, pool = own, key[1]

        def comparable(node: Node) -> bool:
            alike = pool is None or pool_of(node, probe, self._store) == pool
            return alike and node.labels.get(OS_LABEL) == suspect.labels.get(OS_LABEL) and not inside(node)

        found = self._weigh(probe, suspect, since, nodes, comparable, passes)
        if found.passed:
            self._fails_everywhere.pop(key, None)
        # A pool may differ on purpose, so other pools show nothing until the check has passed in this one.
        if probe.check and pool is None and key not in self._has_passed and (found.passed or found.refusal):
            if found.refusal:
                self._fails_everywhere[key] = True
            return Controls(
                refusal=Reason.CONTROLS_FAILED, failed=found.failed, other_pools_pass=bool(found.passed)
            )
        # Users' pods show that a device can be had elsewhere, but not that a check can pass on it.
        if found.refusal is Reason.NO_CONTROLS and (not probe.check or key in self._has_passed):
            for name, at in self._pod_starts.get(probe.name, {}).items():
                if at >= pods_since and (node := self._store.nodes.named("", name)) and comparable(node):
                    return Controls((name,), at)
        return found

    def _weigh(
        self,
        probe: Probe,
        suspect: Node,
        since: float,
        nodes: list[Node],
        comparable: Callable[[Node], bool],
        fewest_passes: int,
    ) -> Controls:
        attempts = [a for a in self.since(probe, since) if comparable(a.request.node)]
        tried = [a for a in attempts if a.request.control or a.result is Result.PASSED]
        failed = tuple(a.request.node.name for a in tried if a.result is Result.FAILED)
        if failed and fewest_passes >= MANY_PASSES:
            return Controls(refusal=Reason.CONTROLS_FAILED, failed=failed)
        in_a_row = fewest_passes * (1 + self._chance_failures(probe, comparable))

        def ends(attempt: Attempt) -> list[float]:
            """Return when the passes that count ended. Further ones, for other suspects, delay nothing."""
            return [ended for began, ended in attempt.passes if began >= since][:in_a_row]

        def missing(attempt: Attempt) -> int:
            return in_a_row - len(ends(attempt))

        passing = (a for a in attempts if a.result is Result.PASSED)
        passes = sorted(passing, key=lambda attempt: (missing(attempt), ends(attempt)[-1]))[:NEEDED]
        if unfinished := [a.request.node for a in passes if missing(a)]:
            return Controls(wanted=tuple(unfinished), passes_to_match=in_a_row - missing(passes[-1]))
        passed = Controls(
            tuple(a.request.node.name for a in passes),
            max((ends(a)[-1] for a in passes), default=0.0),
            failed=failed,
            passes_to_match=in_a_row - fewest_passes,
        )
        if len(passes) == NEEDED:
            return passed
        running = [
            r.node
            for r in self.running.values()
            if r.control
            and r.probe.pod_kind == probe.pod_kind
            and r.started_at >= since
            and comparable(r.node)
        ]
        used = [*(a.request.node for a in tried), *running]
        # One control a time is enough to notice that a check has stopped failing everywhere.
        tries = 1 if self.fails_everywhere(probe, suspect) else MAX_TRIES
        count = min(NEEDED - len(passes) - len(running), tries - len(used))
        if running and count <= 0:
            return Controls()
        taken = {node.name for node in used}
        current = filter(None, (self._store.nodes.get(node.uid) for node in (nodes if count > 0 else ())))
        candidates = (
            node
            for node in current
            if node.name not in taken
            and comparable(node)
            and not self._known_bad(node)
            and not why_not_probed(node, self._store)
        )
        fresh = list(itertools.islice(candidates, _CANDIDATES))
        if running or fresh:
            free = [node for node in fresh if node.name not in self.running or self._is_in_use(probe, node)]
            return Controls(wanted=self._spread(probe, free, [suspect, *used], count))
        if failed:
            if probe.check and not passes:
                self._fails_everywhere[self._key(probe, suspect)] = True
            return Controls(refusal=Reason.CONTROLS_FAILED, failed=failed)
        if passes:  # No other node exists, or has room.
            return passed
        return Controls(refusal=Reason.NO_CONTROLS)

    def _is_in_use(self, probe: Probe, node: Node) -> bool:
        """Check whether the node has just passed as a control. Its next pass can serve many suspects."""
        last = self.last(probe, node.name)
        return bool(last and last.request.control and last.passes and self.now < last.ended_at + _IN_USE_FOR)

    def _chance_failures(self, probe: Probe, comparable: Callable[[Node], bool]) -> int:
        def may_be_sound(node: Node) -> bool:
            """In a storm some controls are bad nodes too, and would each hold up every other conviction."""
            last = self.last(probe, node.name)
            return not (self._known_bad(node) or (last and last.failures >= _FAILURES_OF_A_BAD_NODE))

        return self.recent.failures(
            probe,
            self.now,
            on=lambda node: comparable(node) and may_be_sound(node),
            passes_again=lambda node: bool((last := self.last(probe, node.name)) and last.passes),
        )

    def _pools(self, probe: Probe) -> dict[Pool, list[Node]]:
        def work_out() -> dict[Pool, list[Node]]:
            pools: dict[Pool, list[Node]] = {}
            for node in self._probeable(probe):
                pools.setdefault(pool_of(node, probe, self._store), []).append(node)
            return pools

        labels = self._store.defaults.node_health.domain_labels
        return self._about_nodes(("pools", probe.pod_kind, labels), work_out)

    def _probeable(self, probe: Probe) -> list[Node]:
        store = self._store
        selectors = tuple(tuple(p.node_selector.items()) for p in store.defaults.node_health.probes)

        def work_out() -> list[Node]:
            nodes = (n for n in store.nodes if could_run(probe, n, store) and not why_not_probed(n, store))
            return sorted(nodes, key=name_hash)

        return self._about_nodes(("probeable", probe.pod_kind, probe.scope, selectors), work_out)

    def _about_nodes(self, question: Hashable, work_out: Callable[[], T]) -> T:
        """Keep an answer over all nodes for a moment, since in a large cluster some node always changes."""
        kept_until, answer = self._answers.get(question, (-math.inf, None))
        if self.now >= kept_until:
            answer = self._store.about_nodes(question, work_out)
            self._answers[question] = (self.now + len(self._store.nodes) // _NODES_PER_SECOND_KEPT, answer)
        return cast(T, answer)

    def _spread(self, probe: Probe, nodes: list[Node], used: Sequence[Node], count: int) -> tuple[Node, ...]:
        """Pick nodes with room for the device, outside the suspect's zone and pool and in those tried least.

        The suspect is the first of `used`. Among equals the order of `nodes` holds, which is by `name_hash`.
        """
        keys, chosen = self._store.defaults.node_health.domain_labels, list[Node]()

        def domains(node: Node) -> list[tuple[str, str]]:
            return [(key, node.labels[key]) for key in keys if key in node.labels]

        seen = Counter(domain for node in used for domain in domains(node))

        suspects = set(domains(used[0]))

        def rank(node: Node) -> tuple[object, ...]:
            last, held = self.last(probe, node.name), self._store.held_on
            full = any(node.allocatable.get(r, 0) <= held(node.name).get(r, 0) for r in probe.scope.resources)
            failing = last is not None and last.result is not Result.PASSED
            shared = sum(seen[domain] for domain in domains(node))
            near = len(suspects.intersection(domains(node)))
            idle = not self._is_in_use(probe, node)
            return full, failing, near, shared, idle, last.ended_at if last else 0.0

        while nodes and len(chosen) < count:
            chosen.append(best := min(nodes, key=rank))
            nodes.remove(best)
            seen.update(domains(best))
        return tuple(chosen)


def name_hash(node: Node) -> int:
    """Order nodes with no regard to their names, since neighbours by name often share a rack."""
    return zlib.crc32(node.name.encode())
