"""Counts how often a probe has lately failed on nodes that are not bad, which is what chance looks like."""

import itertools
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from cachetools import LRUCache

from sidestep.model.cluster.node import Node
from sidestep.nodehealth.core.probes import Probe

# The count stops here, so that a bad node is still convicted in a noisy cluster.
MOST_FAILURES = 3
_LAST_RESULTS, _COUNT_FOR, _LAST_NODES = 200, 1800.0, 8


class _Result(NamedTuple):
    node: Node
    at: float
    failed: bool
    control: bool = False


class RecentResults:
    def __init__(self) -> None:
        # By probe, oldest first.
        self._probes: LRUCache[str, deque[_Result]] = LRUCache(256)
        # By node name: the last user's pod that failed to start there as a probe could.
        self._pods: LRUCache[str, _Result] = LRUCache(_LAST_NODES)

    def add(self, probe: Probe, node: Node, now: float, *, failed: bool, control: bool) -> None:
        results = self._probes.setdefault(probe.name, deque(maxlen=_LAST_RESULTS))
        results.append(_Result(node, now, failed, control))

    def pod_failed(self, node: Node, now: float) -> None:
        self._pods[node.name] = _Result(node, now, failed=True)

    def forget(self, probe: Probe, node: Node) -> None:
        """Drop the results of a node that has turned out to be bad."""
        results = self._probes.get(probe.name, ())
        self._probes[probe.name] = deque((r for r in results if r.node.name != node.name), _LAST_RESULTS)
        self._pods.pop(node.name, None)

    def failures(
        self, probe: Probe, now: float, *, on: Callable[[Node], bool], passes_again: Callable[[Node], bool]
    ) -> int:
        """Count the failures `on` these nodes. Users' pods count as one, since a tenant can make them fail.

        An accused node that has only failed may be a second bad one, so it counts once it `passes_again`.
        """

        def by_chance(result: _Result) -> bool:
            node, at, failed, control = result
            return failed and now < at + _COUNT_FOR and (control or passes_again(node)) and on(node)

        probes = itertools.islice(filter(by_chance, self._probes.get(probe.name, ())), MOST_FAILURES)
        return len(list(probes)) or int(not probe.runs_program and any(map(by_chance, self._pods.values())))
