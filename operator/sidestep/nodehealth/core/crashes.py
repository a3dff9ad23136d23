"""Scores nodes on which programs fail that succeed elsewhere, which no built-in probe can see.

A failure is worth more points the rarer it is for its program on other nodes, and a success takes points
off. The thresholds are set by `benchmarks/blame.py`, so that chance alone blames no node in a million pods.
"""

import math
from collections import Counter, deque
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

from cachetools import LRUCache, TTLCache

from sidestep.model.pods.pod import Pod

# A namespace, and the images that its pods run.
Program = tuple[str, str]

# The share of pods that a bad node is taken to fail, and the least that any program is taken to.
_BAD_NODE_RATE, _LEAST_RATE = 0.8, 0.02
_SUCCESS_POINTS = 2.0
NODE_POINTS = PROGRAM_POINTS = 24.0
# Less than NODE_POINTS, so that one program's bad release cannot blame a node, with or without help.
_MOST_FROM_ONE_PROGRAM = 14.0
# A program's failures this close together count once against it alone: they may be one bad release.
_BURST = 15.0
_OWN_FAULT_NODES = 3
# Pods of one controller that were running together, and fail within this time, fell as a gang.
_GANG_WINDOW, _GANG_SETTLES = 60.0, 5.0
_FORGET_AFTER = 6 * 3600.0
_OUTCOMES, _RECENT_OUTCOMES, _NODE_ENTRIES = 100, 10, 64


@lru_cache(maxsize=4096)
def outcome(node: str, *, failed: bool) -> tuple[str, bool]:
    """Return a pair that programs share, since thousands of them may each keep a hundred."""
    return node, failed


class Blame(NamedTuple):
    """A node that has reached a threshold: for every pod, or if `program` is set for that one."""

    node: str
    program: Program | None
    pods: list[Pod]
    first_failure: float


@dataclass(slots=True)
class _Entry:
    """One pod's end on a node. A failure has no points until its program has succeeded elsewhere."""

    program: Program
    at: float
    failed: Pod | None = None
    points: float = 0.0
    not_before: float = 0.0
    withdrawn: bool = False
    # An experiment has shown that its program fails only there.
    confirmed: bool = False


@dataclass(slots=True)
class _History:
    """What one program's pods have done lately."""

    # The node of each, and whether it failed there.
    outcomes: deque[tuple[str, bool]] = field(default_factory=lambda: deque(maxlen=_OUTCOMES))
    # By node, its newest failure that no success elsewhere has followed yet.
    waiting: dict[str, _Entry] = field(default_factory=dict)
    # The nodes on which it has failed since it last succeeded.
    streak: set[str] = field(default_factory=set)

    def failure_rate(self, except_on: str) -> float:
        others = [failed for node, failed in self.outcomes if node != except_on]
        recent = others[-_RECENT_OUTCOMES:]
        return max(_LEAST_RATE, (sum(others) + 0.5) / (len(others) + 1), sum(recent) / _RECENT_OUTCOMES)


class CrashScores:
    """Kept in the leader's memory only: a new leader starts from nothing, and so blames later, not sooner."""

    def __init__(self) -> None:
        self._programs: LRUCache[Program, _History] = LRUCache(5000)
        self._failed_at = 0.0
        # By node, from its first failure until its last is forgotten. Each failure holds a whole pod.
        self._nodes: TTLCache[str, deque[_Entry]] = TTLCache(5000, _FORGET_AFTER, lambda: self._failed_at)
        # By controller: when its first pod ended, that pod's node, and its entry.
        self._gangs: TTLCache[str, tuple[float, str, _Entry]] = TTLCache(
            10_000, 10 * _GANG_WINDOW, timer=lambda: self._failed_at
        )

    def failed(self, pod: Pod, ended_at: float, now: float, *, has_siblings: bool) -> None:
        program, self._failed_at = (pod.namespace, pod.program), now
        entry = _Entry(program, now, pod, not_before=now + _GANG_SETTLES * has_siblings)
        if (
            has_siblings
            and pod.controller
            and not self._first_of_its_gang(pod, pod.controller.uid, ended_at, entry)
        ):
            return
        history = self._programs.setdefault(program, _History())
        history.outcomes.append(outcome(pod.node, failed=True))
        if len(history.streak) < _OWN_FAULT_NODES:
            history.streak.add(pod.node)
        if len(history.streak) >= _OWN_FAULT_NODES:
            history.waiting.clear()
            return
        history.waiting.setdefault(pod.node, entry)
        entries = self._nodes[pod.node] = self._nodes.get(pod.node) or deque(maxlen=_NODE_ENTRIES)
        entries.append(entry)

    def succeeded(self, pod: Pod, now: float) -> list[Blame]:
        """Take a success, which gives its program's last failures on other nodes their points."""
        program = (pod.namespace, pod.program)
        if (history := self._programs.get(program)) is None:
            history = self._programs[program] = _History()
        history.outcomes.append(outcome(pod.node, failed=False))
        history.streak.clear()
        if (entries := self._nodes.get(pod.node)) is not None:
            entries.append(_Entry(program, now))
            if len(entries) == _NODE_ENTRIES and not any(entry.failed for entry in entries):
                del self._nodes[pod.node]
        found = []
        for node, entry in list(history.waiting.items()):
            if node != pod.node and now >= entry.not_before:
                del history.waiting[node]
                if not entry.withdrawn:
                    entry.points = max(0.0, math.log2(_BAD_NODE_RATE / history.failure_rate(except_on=node)))
                    found += self._judge(node, program, now)
        return found

    def confirmed(self, node: str, program: Program, now: float) -> list[Blame]:
        """Give the node all the points that one program can, since its pods now stay away and add no more."""
        entries = reversed(self._nodes.get(node, ()))
        if newest := next((e for e in entries if e.program == program and e.failed), None):
            newest.confirmed = True
        return self._judge(node, program, now)

    def _first_of_its_gang(self, pod: Pod, gang: str, ended_at: float, entry: _Entry) -> bool:
        if known := self._gangs.get(gang):
            first_at, node, first = known
            if pod.started_at <= first_at and abs(ended_at - first_at) <= _GANG_WINDOW:
                # Times are whole seconds, so of two nodes in the same second neither is known to be first.
                if ended_at < first_at or (ended_at == first_at and node != pod.node):
                    first.withdrawn, first.points = True, 0.0
                if ended_at >= first_at:
                    return False
        self._gangs[gang] = (ended_at, pod.node, entry)
        return True

    def _judge(self, node: str, program: Program, now: float) -> list[Blame]:
        entries = [entry for entry in self._nodes.get(node, ()) if entry.at > now - _FORGET_AFTER]
        points: dict[Program, float] = {}
        own, last_counted, began = 0.0, -math.inf, 0
        for position, entry in enumerate(entries):
            if entry.failed is None:
                points = {key: left for key, score in points.items() if (left := score - _SUCCESS_POINTS) > 0}
                own = max(0.0, own - _SUCCESS_POINTS * (entry.program == program))
                began = began if points else position + 1
            elif entry.points or entry.confirmed:
                score = math.inf if entry.confirmed else points.get(entry.program, 0.0) + entry.points
                points[entry.program] = min(score, _MOST_FROM_ONE_PROGRAM)
                if entry.points and entry.program == program and entry.at >= last_counted + _BURST:
                    own, last_counted = own + entry.points, entry.at
        by_namespace: Counter[str] = Counter()
        for (namespace, _), score in points.items():
            by_namespace[namespace] += round(score)
        if by_namespace.total() - max(by_namespace.values(), default=0) >= NODE_POINTS:
            del self._nodes[node]
            return [Blame(node, None, [e.failed for e in entries[began:] if e.failed], entries[began].at)]
        if own >= PROGRAM_POINTS:
            its = [entry for entry in entries if entry.program == program and entry.failed]
            return [Blame(node, program, [entry.failed for entry in its if entry.failed], its[0].at)]
        return []
