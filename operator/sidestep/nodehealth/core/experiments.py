"""Tests whether a program that keeps failing on one node succeeds on others, by having it prefer them.

A node on which pods fail is the emptiest, so it takes every pod, and no success elsewhere ever shows whose
fault that is. An experiment makes those successes. It stays within one namespace and evicts nothing, so a
wrong one costs little and needs little evidence.
"""

from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from cachetools import LRUCache
from msgspec.structs import replace

from sidestep.model.crds.nodehealth import CrashingWorkload, Experiment
from sidestep.nodehealth.core.crashes import Program, outcome

LASTS = 3600.0
# An experiment begins after this many failures in a row, or more, until chance is an unlikely cause.
_IN_A_ROW, _CHANCE = 3, 0.001
# It is decided by whichever comes first on other nodes: this many successes, or as many failures.
_DECIDED_BY = 3
_OUTCOMES, _RECENT_OUTCOMES, _MAX_NODES, _MAX_PROGRAMS = 100, 10, 64, 5000


class Update(NamedTuple):
    """A program's new entry for a node. One that has expired takes the old one away."""

    node: str
    entry: CrashingWorkload


@dataclass(slots=True)
class _History:
    """What one program's pods have done lately, and the nodes that they avoid."""

    # The node of each, and whether it failed there.
    outcomes: deque[tuple[str, bool]] = field(default_factory=lambda: deque(maxlen=_OUTCOMES))
    # By node, the failures since its last success there. The newest comes last.
    in_a_row: dict[str, int] = field(default_factory=dict)
    entries: dict[str, CrashingWorkload] = field(default_factory=dict)
    # For each pod that has ended on another node during the running experiment, whether it failed.
    results: list[bool] = field(default_factory=list)
    # Its last experiment failed on other nodes too, and it has not succeeded three times in a row since.
    at_fault: bool = False

    @property
    def running_on(self) -> str:
        return next((node for node, e in self.entries.items() if e.experiment is Experiment.RUNNING), "")

    def failure_rate(self, except_on: str) -> float:
        """Return the rate on the other nodes that it does not avoid. A new release shows in the newest."""
        others = [failed for node, failed in self.outcomes if node != except_on and node not in self.entries]
        return max(sum(part) / (len(part) + 1) for part in (others, others[-_RECENT_OUTCOMES:]))


class Experiments:
    """Takes how each pod ends, and returns the changes to the nodes' `avoidedBy` that follow."""

    def __init__(self) -> None:
        self._programs: LRUCache[Program, _History] = LRUCache(_MAX_PROGRAMS)

    def failed(self, program: Program, node: str, now: float, *, cleared_at: float = 0.0) -> list[Update]:
        """Take a failure. An admin has removed the node's entries from before `cleared_at`."""
        history = self._history(program, now)
        if node in history.entries and history.entries[node].since < cleared_at:
            del history.entries[node]
            history.in_a_row.pop(node, None)
        count = history.in_a_row[node] = history.in_a_row.pop(node, 0) + 1
        if 2 * count <= _OUTCOMES:  # One node's run must not push out all that is known of the others.
            history.outcomes.append(outcome(node, failed=True))
        if len(history.in_a_row) > _MAX_NODES:
            del history.in_a_row[next(iter(history.in_a_row))]
        if node in history.entries:
            return []
        if history.running_on:
            return _decide(history, now, failed=True)
        if history.at_fault or count < _IN_A_ROW or history.failure_rate(node) ** count >= _CHANCE:
            return []
        history.results.clear()
        history.entries[node] = CrashingWorkload(
            namespace=program[0],
            program=program[1],
            since=now,
            expires_at=now + LASTS,
            experiment=Experiment.RUNNING,
            pods=count,
        )
        return [Update(node, history.entries[node])]

    def succeeded(self, program: Program, node: str, now: float) -> list[Update]:
        history = self._history(program, now)
        history.outcomes.append(outcome(node, failed=False))
        history.in_a_row.pop(node, None)
        if history.at_fault:
            history.at_fault = any(failed for _, failed in list(history.outcomes)[-_IN_A_ROW:])
        if not history.entries:
            return []
        if node in history.entries:
            return _withdraw(history, node, now)
        return _decide(history, now, failed=False) if history.running_on else []

    def adopt(self, node: str, entry: CrashingWorkload, now: float) -> None:
        """Take an entry that an earlier leader made, or that rests on points, which is never withdrawn."""
        self._history((entry.namespace, entry.program), now).entries[node] = entry

    def forget(self, program: Program, node: str, now: float) -> list[Update]:
        """End the experiment on a node whose failures are otherwise accounted for, and forget them."""
        history = self._history(program, now)
        history.outcomes = deque((o for o in history.outcomes if o[0] != node), maxlen=_OUTCOMES)
        history.in_a_row.pop(node, None)
        return _withdraw(history, node, now)

    def _history(self, program: Program, now: float) -> _History:
        if (history := self._programs.get(program)) is None:
            history = self._programs[program] = _History()
        if history.entries:
            history.entries = {node: e for node, e in history.entries.items() if now < e.expires_at}
        return history


def _decide(history: _History, now: float, *, failed: bool) -> list[Update]:
    """Count a pod that has ended on another node than the running experiment's."""
    node = history.running_on
    history.results.append(failed)
    if history.results.count(failed) < _DECIDED_BY:
        return []
    if failed:
        history.at_fault = True
        return _withdraw(history, node, now)
    entry = history.entries[node]
    pods = max(entry.pods or 0, history.in_a_row.get(node, 0))
    history.entries[node] = replace(entry, experiment=Experiment.CONFIRMED, expires_at=now + LASTS, pods=pods)
    return [Update(node, history.entries[node])]


def _withdraw(history: _History, node: str, now: float) -> list[Update]:
    if node not in history.entries or not history.entries[node].experiment:
        return []
    return [Update(node, replace(history.entries.pop(node), expires_at=now))]
