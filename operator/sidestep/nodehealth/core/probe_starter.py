"""Gathers the probes that nodes, domains and failures ask for, and picks those for which there is room."""

from sidestep.model.cluster.node import Node
from sidestep.model.crds.nodehealth import (
    Fault,
    Override,
)
from sidestep.model.store.store import Store
from sidestep.nodehealth.core.cases import Cases
from sidestep.nodehealth.core.check_rounds import CheckRounds
from sidestep.nodehealth.core.controls import ProbeLog, Request
from sidestep.nodehealth.core.domains import DomainChecks
from sidestep.nodehealth.core.nodes import RECHECK, NodeChecks, RankedProbe
from sidestep.nodehealth.core.probes import (
    MAX_AT_ONCE,
    Probe,
)
from sidestep.nodehealth.core.routine import RoutineProbes


class ProbeStarter:
    def __init__(
        self,
        store: Store,
        cases: Cases,
        log: ProbeLog,
        *,
        nodes: NodeChecks,
        checks: CheckRounds,
        routine: RoutineProbes,
    ) -> None:
        self._store = store
        self._cases = cases
        self._log = log
        self._nodes = nodes
        self._domains = DomainChecks(store, log, cases.known_bad)
        self._checks = checks
        self._routine = routine
        # The quarantined nodes on which a probe is running.
        self._rechecking: set[str] = set()

    def start(self, now: float) -> list[Request]:
        """Return the probes to start now, which the log then has as running."""
        self._log.now = now
        wanted = sorted(self._wanted(now), key=lambda item: (item.rank, item.since))
        started, running, settings = [], self._log.running, self._store.defaults
        # One that has outlasted its time-out waits for a slow sandbox, and must not hold up the others.
        busy = {
            name
            for name, r in running.items()
            if not r.routine and (not r.patience or now < r.started_at + r.probe.timeout(settings))
        }
        self._rechecking &= busy

        def start(request: Request) -> None:
            running[request.node.name] = self._checks.equipped(request)
            started.append(running[request.node.name])

        for rank, request, _ in wanted:
            # Probes of hung nodes take a minute each, and must leave room for newly accused nodes.
            crowded = rank == RECHECK and 2 * len(self._rechecking) >= MAX_AT_ONCE
            if request.node.name not in running and len(busy) < MAX_AT_ONCE and not crowded:
                start(request)
                busy.add(request.node.name)
                if rank == RECHECK:
                    self._rechecking.add(request.node.name)
        for request in self._routine.wanted(now):
            start(request)
        return started

    def _wanted(self, now: float) -> list[RankedProbe]:
        store, wanted, bad = self._store, list[RankedProbe](), list[tuple[Node, Fault]]()
        for case in list(self._cases.values()):
            if case.spec.domain:
                wanted += self._domains.wanted(case, case.spec.domain, now)
            elif node := store.nodes.named("", case.name):
                wanted += self._nodes.wanted(case, node, now)
                bad += [(node, fault) for fault in case.faults.values()]
        trusted = {c.spec.domain for c in self._cases.values() if c.override(now) is Override.TRUST}
        wanted += self._domains.wanted_for_new(
            bad,
            self._cases.quarantined_domains,
            trusted,
            lambda domain: self._cases.ensure(domain.record_name, now, domain),
            now,
        )
        self._cases.choose_domains(now)
        suspects, self._domains.nodes_to_check_singly = self._domains.nodes_to_check_singly, []
        while self._nodes.new_faults:
            node, probe, failed_controls = self._nodes.new_faults.pop()
            neighbours = (other.name for other in self._domains.neighbours(node, probe))
            suspects += [(name, probe) for name in (*failed_controls, *neighbours)]
        for name, probe in suspects:
            if node := store.nodes.named("", name):
                self.follow_up(node, [probe], now)
                if name in self._cases:
                    wanted += self._nodes.wanted(self._cases[name], node, now)
        return [*wanted, *self._checks.wanted(now)]

    def follow_up(self, node: Node, probes: list[Probe], now: float) -> None:
        """Check a node that no pod has accused."""
        if (
            not self._cases.known_bad(node)
            and (case := self._cases.ensure(node.name, now)).override(now) is None
        ):
            self._nodes.accuse(case, node, probes, now)
