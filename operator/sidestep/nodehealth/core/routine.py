"""Probes nodes that nothing has accused: those that are new or have restarted, and all others in turn.

These probes have a budget of their own and open no case unless one fails, so they never delay an accusation.
"""

import itertools
import zlib
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass

from sidestep.model.base.names import PROBE_LABEL
from sidestep.model.cluster.node import Node
from sidestep.model.crds.nodehealth import Basis, Reason, Result
from sidestep.model.pods.pod import Pod
from sidestep.model.store.store import Store
from sidestep.nodehealth.core.case import Case
from sidestep.nodehealth.core.checks import LONGEST_WAIT
from sidestep.nodehealth.core.controls import ProbeLog, Request
from sidestep.nodehealth.core.probes import (
    MAX_AT_ONCE,
    SANDBOX_PROBE,
    Outcome,
    Probe,
    admin_probes,
    check_probe,
    gpu_probe,
)
from sidestep.nodehealth.core.targets import could_run, may_be_scaled_down, pool_of, why_not_probed
from sidestep.scheduling.eligibility import eligible_nodes, slots
from sidestep.scheduling.topology import reach_of

_STARTS_A_SECOND = 5.0
# While a node's case is being decided, a start counts this many times, unless pods wait for that node.
_WEIGHT_WHILE_DECIDING = 5.0
# Of the pods that wait for a device, this many are looked at. Any further one is taken to fit.
_MOST_WAITING = 100
# A round of sweeps takes this share of `sweepEvery`, which leaves time for a conviction within the period.
_ROUND = 0.9
# A new node whose probes cannot run, or prove nothing, is left to the sweeps after this long.
_GIVE_UP_AFTER = 900.0


@dataclass(slots=True)
class _Visit:
    """The probes that one node has yet to be given."""

    uid: str
    since: float
    # Worked out when the node may first be probed, since its labels and devices come late.
    probes: list[Probe] | None = None
    is_sweep: bool = False
    not_before: float = 0.0
    misses: int = 0


class RoutineProbes:
    """`cases` are the Monitor's open ones."""

    def __init__(self, store: Store, log: ProbeLog, cases: dict[str, Case], now: float) -> None:
        self._store = store
        self._log = log
        self._cases = cases
        # These three are by node name. For a node with the start-up taint: when its `unprovenFor` began.
        self._visits: dict[str, _Visit] = {}
        self._unproven_since: dict[str, float] = {}
        # When it was last checked or passed over, oldest first. Each leader begins with other nodes.
        names = sorted(
            (node.name for node in store.nodes), key=lambda name: zlib.crc32(f"{now}{name}".encode())
        )
        self._checked_at: OrderedDict[str, float] = OrderedDict.fromkeys(names, 0.0)
        # When each node that is still new joined, oldest first.
        self._joined_at: OrderedDict[str, float] = OrderedDict()
        self._swept_at = self._counted_at = now
        self._starts_left = _STARTS_A_SECOND
        for node in store.nodes:
            if node.unproven:
                self.node_changed(None, node, now)

    def node_changed(self, old: Node | None, new: Node, now: float) -> None:
        self._checked_at.setdefault(new.name, 0.0)
        tainted = new.unproven and not (old and old.unproven)
        if tainted:
            self._unproven_since[new.name] = now
        elif not new.unproven:
            self._unproven_since.pop(new.name, None)
        if not (new.unproven or self._store.defaults.node_health.probe_new_nodes):
            return
        if old is None:
            self._joined_at[new.name] = now
            self._joined_at.move_to_end(new.name)
        restarted = new.ready and not (old and old.ready and old.boot_id == new.boot_id)
        if tainted or restarted or (old and self._has_found_its_pool(old, new)):
            self._visits[new.name] = _Visit(new.uid, now)
        elif old and old.allocatable != new.allocatable:
            # A device plugin often registers after the node has turned Ready.
            had = self._gpu_probes(old)
            if added := [probe for probe in self._gpu_probes(new) if probe not in had]:
                visit = self._visits.setdefault(new.name, _Visit(new.uid, now, []))
                visit.probes = visit.probes if visit.probes is None else [*visit.probes, *added]

    def _has_found_its_pool(self, old: Node, new: Node) -> bool:
        """Check whether a new node has changed pool. Under an unknown start-up taint it had no controls."""
        return new.name in self._joined_at and (
            pool_of(old, SANDBOX_PROBE, self._store) != pool_of(new, SANDBOX_PROBE, self._store)
        )

    def awaits_verdict(self, node: Node, now: float) -> bool:
        """Check whether the node's start-up taint should stay for now."""
        if now >= self._unproven_since.get(node.name, 0.0) + self._store.defaults.node_health.unproven_for:
            return False
        case = self._cases.get(node.name)
        if case and case.override(now):
            return False
        # After a conviction it stays until the quarantine has been decided and stored, and then is swapped.
        if case and any(fault.basis is Basis.PROBE for fault in case.faults.values()):
            return case.status.reason != Reason.CAP_REACHED
        return node.name in self._visits or bool(case and case.deciding)

    def wanted(self, now: float) -> list[Request]:
        """Return the probes to start now, which must all be started."""
        self._forget(now)
        self._sweep(now)
        earned, self._counted_at = _STARTS_A_SECOND * (now - self._counted_at), now
        self._starts_left = min(self._starts_left + earned, _STARTS_A_SECOND)
        running = self._log.running.values()
        room = MAX_AT_ONCE - sum(request.routine for request in running)
        # All probes share the API server, the scheduler and this process.
        deciding = any(
            request.control or ((case := self._cases.get(request.node.name)) and case.deciding)
            for request in running
        )
        found: list[Request] = []
        # Pods are waiting for the nodes that have the start-up taint.
        for name in sorted(self._visits, key=lambda name: name not in self._unproven_since):
            weight = _WEIGHT_WHILE_DECIDING if deciding and name not in self._unproven_since else 1.0
            if len(found) >= room or weight > self._starts_left:
                break
            for request in self._next_probe(name, self._visits[name], now):
                found.append(request)
                self._starts_left -= weight
        return found

    def _forget(self, now: float) -> None:
        """Drop what is kept of deleted nodes, once they are many, and of nodes that are no longer new."""
        nodes = self._store.nodes
        if len(self._checked_at) > 2 * len(nodes):
            for name in [name for name in self._checked_at if not nodes.named("", name)]:
                del self._checked_at[name]
                self._unproven_since.pop(name, None)
        while self._joined_at and now > next(iter(self._joined_at.values())) + _GIVE_UP_AFTER:
            self._joined_at.popitem(last=False)

    def _sweep(self, now: float) -> None:
        period = self._store.defaults.node_health.sweep_every
        gap = max(1.0, _ROUND * period / max(1, len(self._store.nodes)))
        if not period or now < self._swept_at + gap:
            return
        # Steps come every half second or so, and being late for one must not lengthen the round.
        self._swept_at = max(self._swept_at + gap, now - gap / 2)
        while self._checked_at:
            name, checked_at = next(iter(self._checked_at.items()))
            if (node := self._store.nodes.named("", name)) is None:
                del self._checked_at[name]
                self._unproven_since.pop(name, None)
                continue
            if now >= checked_at + period / 2:
                self._note_checked(name, now)
                if not (why_not_probed(node, self._store) or self._sits_out(node, gap, now)):
                    self._visits.setdefault(name, _Visit(node.uid, now, is_sweep=True))
            return

    def _sits_out(self, node: Node, gap: float, now: float) -> bool:
        """Check whether a Karpenter node skips this round. The gaps double while no new pod comes there.

        A check pod restarts `consolidateAfter`, so even gaps that are shorter would keep the node for ever.
        """
        if "karpenter.sh/nodepool" not in node.labels:
            return False
        pods = (pod for pod in self._store.pods_on_node[node.name] if PROBE_LABEL not in pod.labels)
        quiet_for = now - max((pod.bound_at or pod.created_at for pod in pods), default=now)
        return int(quiet_for / (gap * len(self._store.nodes))).bit_count() > 1

    def _note_checked(self, name: str, now: float) -> None:
        self._checked_at[name] = now
        self._checked_at.move_to_end(name)

    def _next_probe(self, name: str, visit: _Visit, now: float) -> Iterator[Request]:
        node, case = self._store.nodes.named("", name), self._cases.get(name)
        decided = case and (
            case.override(now) or any(f.scope.every_pod for f in case.faults.values() if not f.expires_at)
        )
        longest = max(_GIVE_UP_AFTER, self._store.defaults.node_health.unproven_for)
        if not (node and self._is_wanted(visit, node)) or decided or now > visit.since + longest:
            del self._visits[name]
            return
        if now < visit.not_before or name in self._log.running or why_not_probed(node, self._store):
            return
        if visit.probes is None:
            visit.probes, visit.since = self._probes_for(node, visit), now
            # The wait for others' start-up taints, or for its turn, has had `unprovenFor` of its own.
            if self.awaits_verdict(node, now):
                self._unproven_since[name] = now
        while visit.probes and not self._has_devices_to_spare(visit.probes[0], node):
            del visit.probes[0]
        if visit.probes:
            yield Request(node, visit.probes[0], now, routine=True)
        else:
            del self._visits[name]

    def _is_wanted(self, visit: _Visit, node: Node) -> bool:
        """Check that the node is the same, and that neither the policy nor an autoscaler objects now."""
        settings = self._store.defaults.node_health
        if node.uid != visit.uid:
            return False
        if visit.is_sweep:
            return bool(settings.sweep_every) and not may_be_scaled_down(node, self._store)
        return node.unproven or settings.probe_new_nodes

    def _probes_for(self, node: Node, visit: _Visit) -> list[Probe]:
        """A check pod also does the imageless probe's work, which follows if that pod does not start."""
        store = self._store
        checks = check_probe(store.defaults)
        own = () if visit.is_sweep else admin_probes(store.defaults)
        first = checks if checks and checks.selects(node) else SANDBOX_PROBE
        return [first, *(probe for probe in (*self._gpu_probes(node), *own) if could_run(probe, node, store))]

    def _gpu_probes(self, node: Node) -> list[Probe]:
        if "gpu" not in self._store.defaults.node_health.checks:
            return []
        return [probe for name, amount in node.allocatable.items() if amount and (probe := gpu_probe(name))]

    def _has_devices_to_spare(self, probe: Probe, node: Node) -> bool:
        """Check that no pod holds the probe's devices on this node, and that none could be given them."""
        store, resources = self._store, probe.scope.resources
        if node.unproven or not resources:
            return True

        def wants(pod: Pod) -> bool:
            return any(map(pod.requests.get, resources)) and PROBE_LABEL not in pod.labels and not pod.gates

        def fits(pod: Pod) -> bool:
            has_room = slots(pod.requests, node, {}) > 0
            return has_room and node.name in eligible_nodes(pod, reach_of(pod, [], store), store)

        waiting = filter(wants, store.unbound_pods[True])
        return not (
            any(map(wants, store.pods_on_node[node.name]))
            or any(map(fits, itertools.islice(waiting, _MOST_WAITING)))
            or any(waiting)
        )

    def ended(self, request: Request, outcome: Outcome, now: float) -> None:
        """Take the result of any probe. One that ran for another reason serves as well."""
        name, probe = request.node.name, request.probe
        ran = bool(outcome.checks) if probe.runs else outcome.result is not Result.INCONCLUSIVE
        if ran and request.control and outcome.result is Result.FAILED:  # Its own case has not heard of that.
            return
        if ran and probe.runs and probe.scope.every_pod and name in self._checked_at:
            self._note_checked(name, now)
        visit = self._visits.get(name)
        if not (
            visit and visit.probes and visit.uid == request.node.uid and request.started_at >= visit.since
        ):
            return
        if probe.pod_kind != visit.probes[0].pod_kind or (request.control and probe.check == "gpu"):
            return
        if ran or visit.is_sweep:
            del visit.probes[0]
            if not (visit.probes and ran):
                del self._visits[name]
        else:
            visit.not_before = now + min(2.0**visit.misses, LONGEST_WAIT)
            visit.misses += 1
