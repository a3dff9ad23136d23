"""Puts off writing a workload's first Detour for a moment, while a probe may yet quarantine its node.

A bad node fails the pods of many workloads at once. Its quarantine steers them all, so their Detours would be
written for nothing. Meanwhile the leader steers by the draft.
"""

from cachetools import TTLCache

from sidestep.kube.clock import Clock
from sidestep.model.base.modes import Mode
from sidestep.model.crds.nodehealth import Override, State
from sidestep.model.store.store import Store
from sidestep.nodehealth.verdict.node_verdict import Probing, verdict_on
from sidestep.steering.core.cache import Key
from sidestep.steering.core.node_match import matches_by_label
from sidestep.steering.core.plan import Plan
from sidestep.steering.core.snapshot import Snapshot

# Seconds between looks at a workload that waits.
POLL = 0.5
# From the first failure on a node, the longest wait for its NodeHealth to show that probing has begun, and
# for the result.
_FOR_START, _FOR_RESULT = 2.0, 10.0
# Probes queue behind a storm's pods. Once one has failed, every replica has new pods prefer other nodes.
_FOR_RESULT_IN_DOUBT = 30.0
# One replacement can be quicker than the draft. A second failure shows that another replica admits them.
_LATER_FAILURES = 2


class ProbeWait:
    """Remembers, for each waiting workload, which pods it had when the wait began."""

    def __init__(self, store: Store, clock: Clock) -> None:
        self._store = store
        self._clock = clock
        self._pods_before: TTLCache[Key, set[str]] = TTLCache(
            maxsize=10_000, ttl=2 * _FOR_RESULT_IN_DOUBT, timer=clock.monotonic
        )

    def holds(self, key: Key, snapshot: Snapshot, plan: Plan) -> bool:
        """Check whether to put off writing the plan's Detour, for a workload that has none stored."""
        detour, now = plan.detour, self._clock.now()
        if not detour.nodes or detour.backoffs or plan.evictions or not self._quarantines_can_follow():
            return False
        failed = {m.pod.uid: m.pod.node for m in (*snapshot.failures, *snapshot.drafted)}
        pods = self._pods_before.setdefault(key, {*failed, *(m.pod.uid for m in snapshot.members)})
        later = [node for uid, node in failed.items() if uid not in pods]
        # A stored Detour would not have prevented the first failure on another node.
        new_nodes = set(later) - {node for uid, node in failed.items() if uid in pods}
        return len(later) - len(new_nodes) < _LATER_FAILURES and all(
            self._awaits_result(record.name, record.since, now) for record in detour.nodes
        )

    def _quarantines_can_follow(self) -> bool:
        """Check that node health works, and that a draft can steer: our label needs a stored Detour."""
        defaults, ready = self._store.defaults, self._store.policy_conditions.get("NodeHealthReady")
        works = ready is not None and ready.status == "True" and defaults.node_health.mode is Mode.ENFORCE
        return works and not matches_by_label(self._store)

    def _awaits_result(self, node: str, since: float, now: float) -> bool:
        verdict = verdict_on(node, self._store, now)
        if verdict.state is State.SUSPECT:
            longest = _FOR_RESULT_IN_DOUBT if verdict.doubt else _FOR_RESULT
            return verdict.probe is Probing.RUNNING and now < since + longest
        sound = verdict.override is Override.TRUST or verdict.passed_since(since - _FOR_RESULT)
        return not sound and now < since + _FOR_START
