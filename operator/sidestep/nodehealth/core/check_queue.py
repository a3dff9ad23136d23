"""Decides when a node on which users' pods have failed gets a check pod.

Most failures are the programs' own, so a node that passes is left alone for longer each time. Its failures
wait here meanwhile, and need no case and no NodeHealth unless a check fails.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from cachetools import LRUCache

from sidestep.model.pods.pod import Pod
from sidestep.nodehealth.core.accusations import Accusation
from sidestep.nodehealth.core.checks import FIRST_REST, LONGEST_WAIT
from sidestep.nodehealth.core.probes import Probe

LONGEST_REST = 1800.0
# This many failures with no success between them end a rest, and take as many passes to answer.
IN_A_ROW = 3
# A failure that no check pod could look into is given up after this long.
_KEEP_FOR = LONGEST_REST + 600.0
_LONGEST_LOOK = 30.0
_MAX_FAILURES, _MAX_NODES = 64, 20_000


class Failure(NamedTuple):
    pod: Pod
    accusation: Accusation
    at: float

    @property
    def is_exit(self) -> bool:
        return self.accusation.crashed and any(trouble.exit_code for trouble in self.pod.troubles)


@dataclass(slots=True)
class Waiting:
    """One node's failures that one kind of check pod has not answered yet, and that node's rest."""

    probe: Probe
    # By pod UID, oldest first.
    failures: dict[str, Failure] = field(default_factory=dict)
    due_at: float = math.inf
    # Failures since the last success, and of those the ones since the last check.
    in_a_row: int = 0
    unchecked_in_a_row: int = 0
    # When the first of those pods started.
    first_started_at: float = 0.0
    # Up to two of the namespaces of those failures.
    namespaces: frozenset[str] = frozenset()
    passes: int = 0
    misses: int = 0
    checked_at: float = -math.inf
    rest: float = 0.0
    # A namespace that has ended a rest in vain waits for a short one, so that it cannot keep checks running.
    short_rest: float = 0.0
    in_vain: frozenset[str] = frozenset()

    def put_off(self, now: float) -> None:
        """Look again later at a check that cannot begin, and the later the longer that has been so."""
        self.due_at = now + min((now - next(reversed(self.failures.values())).at) / 20, _LONGEST_LOOK)

    def due_for(self, failure: Failure) -> float:
        if failure.is_exit and self.unchecked_in_a_row < IN_A_ROW:
            return self.checked_at + self.rest
        return self.checked_at + self.short_rest * (failure.pod.namespace in self.in_vain)


class CheckQueue:
    """Kept in the leader's memory only, so a new leader checks sooner, not later."""

    def __init__(self) -> None:
        # By node UID and kind of check pod. Those with failures are also in `_pending`, by node name too.
        self._nodes: LRUCache[str, dict[str, Waiting]] = LRUCache(_MAX_NODES)
        self._pending: dict[tuple[str, str, str], Waiting] = {}

    def failed(self, node: str, uid: str, probe: Probe, failure: Failure) -> bool:
        """Take a failure on the node with this name and UID, and return whether a check is due."""
        waiting = self._nodes.setdefault(uid, {}).setdefault(probe.name, Waiting(probe))
        if not waiting.in_a_row:
            waiting.first_started_at = failure.pod.started_at
        waiting.in_a_row += 1
        if len(waiting.namespaces) < 2:
            waiting.namespaces |= {failure.pod.namespace}
        waiting.unchecked_in_a_row += 1
        waiting.failures.pop(failure.pod.uid, None)
        waiting.failures[failure.pod.uid] = failure
        if len(waiting.failures) > _MAX_FAILURES:
            del waiting.failures[next(iter(waiting.failures))]
        waiting.due_at = min(waiting.due_at, waiting.due_for(failure))
        self._pending[node, uid, probe.name] = waiting
        return waiting.due_at <= failure.at

    def succeeded(self, uid: str, pod: Pod, concerns: Callable[[Probe], bool]) -> None:
        """End the node's run of failures, unless the pod is older than those and so may predate the fault."""
        for waiting in self._nodes.get(uid, {}).values():
            if waiting.in_a_row and pod.started_at >= waiting.first_started_at and concerns(waiting.probe):
                waiting.in_a_row = waiting.unchecked_in_a_row = 0
                waiting.namespaces = frozenset()
                waiting.in_vain -= {pod.namespace}

    def end_rest(self, uid: str) -> None:
        for waiting in self._nodes.get(uid, {}).values():
            if waiting.failures:
                waiting.due_at = min(waiting.due_at, waiting.checked_at + waiting.short_rest)

    def keeps_failing(self, uid: str, probe: Probe, *, namespaces: int = 1) -> bool:
        """Check for a run of failures on the node, from at least this many namespaces."""
        waiting = self._nodes.get(uid, {}).get(probe.pod_kind)
        return waiting is not None and waiting.in_a_row >= IN_A_ROW and len(waiting.namespaces) >= namespaces

    def due(self, now: float) -> Iterator[tuple[str, str, Waiting]]:
        """Yield the name and UID of each node whose check is due, the most suspicious first, then GPUs."""
        due = [(key, waiting) for key, waiting in self._pending.items() if waiting.due_at <= now]
        for key, waiting in sorted(
            due, key=lambda item: (-item[1].in_a_row, item[1].probe.scope.every_pod, item[1].due_at)
        ):
            if now - next(reversed(waiting.failures.values())).at > _KEEP_FOR:
                self._answer(key, math.inf)
            else:
                yield key[0], key[1], waiting

    def forget(self, node: str, uid: str) -> None:
        for kind in self._nodes.pop(uid, ()):
            self._pending.pop((node, uid, kind), None)

    def passed(self, node: str, uid: str, probe: Probe, began: float, now: float, *, repeat: bool) -> None:
        """Take a check pod that found nothing against the node. With `repeat`, one pass may not be enough."""
        key = node, uid, probe.pod_kind
        if (waiting := self._pending.get(key)) is None:
            return
        waiting.passes += 1
        urgent = waiting.unchecked_in_a_row >= IN_A_ROW
        ran = any(failure.accusation.crashed for failure in waiting.failures.values())
        if repeat and urgent and ran and waiting.passes < IN_A_ROW:
            return
        ended_rest = {f.pod.namespace for f in waiting.failures.values() if urgent or not f.is_exit}
        if now > waiting.checked_at + LONGEST_REST or len(waiting.in_vain) > _MAX_FAILURES:
            waiting.in_vain = frozenset()
        again = ended_rest & waiting.in_vain
        waiting.short_rest = min(2 * waiting.short_rest, LONGEST_WAIT) if again else FIRST_REST
        waiting.in_vain |= ended_rest
        waiting.rest = min(max(2 * waiting.rest, FIRST_REST), LONGEST_REST)
        waiting.checked_at = now
        self._answer(key, began)

    def found_fault(self, node: str, uid: str, probe: Probe, now: float) -> None:
        """Take a check pod that failed. Its case goes on from here, and the node has earned no rest."""
        if waiting := self._nodes.get(uid, {}).get(probe.pod_kind):
            waiting.checked_at, waiting.rest, waiting.in_vain = now, FIRST_REST, frozenset()
            self._answer((node, uid, probe.pod_kind), math.inf)

    def proved_nothing(self, node: str, uid: str, probe: Probe, now: float) -> None:
        """Try again later, and later each time, since an image that cannot be pulled may stay so."""
        if waiting := self._pending.get((node, uid, probe.pod_kind)):
            waiting.misses += 1
            wait = min(2.0 ** min(waiting.misses - 1, 16), LONGEST_REST)
            waiting.checked_at, waiting.due_at, waiting.unchecked_in_a_row = now, now + wait, 0
            waiting.rest, waiting.short_rest = max(waiting.rest, wait), min(wait, LONGEST_WAIT)
            waiting.in_vain = frozenset(failure.pod.namespace for failure in waiting.failures.values())

    def failures(self, uid: str, probe: Probe) -> list[Failure]:
        waiting = self._nodes.get(uid, {}).get(probe.pod_kind)
        return list(waiting.failures.values()) if waiting else []

    def _answer(self, key: tuple[str, str, str], until: float) -> None:
        """Drop the failures up to this time. A later one may have met a fault that the check just missed."""
        if (waiting := self._pending.get(key)) is None:
            return
        waiting.failures = {uid: f for uid, f in waiting.failures.items() if f.at > until}
        waiting.unchecked_in_a_row = min(waiting.unchecked_in_a_row, len(waiting.failures))
        waiting.passes = waiting.misses = 0
        waiting.due_at = min(map(waiting.due_for, waiting.failures.values()), default=math.inf)
        if not waiting.failures:
            del self._pending[key]
