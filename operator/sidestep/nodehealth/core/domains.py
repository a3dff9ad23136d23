"""Decides on a whole zone or pool, by probing a sample of nodes inside it and controls outside it."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import NamedTuple

from cachetools import LRUCache

from sidestep.model.base.record import clip, some
from sidestep.model.cluster.node import Node
from sidestep.model.crds.nodehealth import (
    BUILT_IN,
    EVERY_POD,
    Basis,
    Domain,
    Fault,
    ProbeRun,
    Reason,
    Result,
    layer_of,
)
from sidestep.model.store.store import Store
from sidestep.nodehealth.core.case import Case
from sidestep.nodehealth.core.checks import FIRST_RECHECK, LONGEST_WAIT, Recheck
from sidestep.nodehealth.core.controls import Attempt, Controls, ProbeLog, Request, name_hash
from sidestep.nodehealth.core.nodes import CONTINUING, CONTROL, RECHECK, RELEASED, RankedProbe
from sidestep.nodehealth.core.probes import Probe, patience, probe_named
from sidestep.nodehealth.core.targets import could_run, may_be_scaled_down, why_not_probed
from sidestep.nodehealth.verdict.quarantine import nodes_in

# This many nodes with the same fault have their domain checked.
BAD_NODES = 3
_FIRST_SAMPLE, _LATER_SAMPLE = 5, 3


class _Round(NamedTuple):
    """One probe on each of a few nodes of a domain."""

    probe: Probe
    nodes: tuple[str, ...]
    since: float
    # Set for the second round, which begins once these nodes outside have passed.
    controls: tuple[str, ...] = ()


def domains_of(node: Node, store: Store) -> list[Domain]:
    keys = store.defaults.node_health.domain_labels
    return [Domain(key, node.labels[key]) for key in keys if key in node.labels]


def within_half(domains: Iterable[Domain], store: Store) -> bool:
    """Check that these domains together hold no more than half of the cluster's nodes."""
    return 2 * len({node.name for domain in domains for node in nodes_in(domain, store)}) <= len(store.nodes)


class DomainChecks:
    def __init__(self, store: Store, log: ProbeLog, known_bad: Callable[[Node], bool]) -> None:
        # Sampled nodes that failed in a domain that is not wholly bad. The Monitor has each checked.
        self.nodes_to_check_singly: list[tuple[str, Probe]] = []
        self._store = store
        self._log = log
        self._known_bad = known_bad
        # The rounds that decide on a quarantine, and those that decide on its end.
        self._rounds: dict[Domain, _Round] = {}
        self._recheck_rounds: LRUCache[tuple[Domain, str], _Round] = LRUCache(1000)
        # For a domain that was found sound: until when, and with how many bad nodes.
        self._cleared: LRUCache[Domain, tuple[float, int]] = LRUCache(1000)

    def neighbours(self, node: Node, probe: Probe) -> Iterator[Node]:
        """Yield a few other nodes of the node's domains. Probing them finds a bad zone before pods do."""
        for domain in domains_of(node, self._store):
            if len(nodes_in(domain, self._store)) >= BAD_NODES and within_half([domain], self._store):
                others = [n for n in self._probeable(domain, probe) if not self._known_bad(n)]
                yield from sorted(others, key=name_hash)[: BAD_NODES - 1]

    def wanted_for_new(
        self,
        bad: Iterable[tuple[Node, Fault]],
        held: Collection[Domain],
        trusted: Collection[Domain | None],
        case_of: Callable[[Domain], Case],
        now: float,
    ) -> Iterator[RankedProbe]:
        """Check each domain that has enough nodes with one fault. `held` are quarantined already."""
        groups: dict[tuple[Domain, str], list[tuple[Node, Fault]]] = defaultdict(list)
        for node, fault in bad:
            own = domains_of(node, self._store)
            if fault.basis is Basis.PROBE and not any(domain in held for domain in own):
                for domain in own:
                    groups[domain, fault.name].append((node, fault))
        due: dict[Domain, list[tuple[Node, Fault]]] = {}
        for (domain, _), members in sorted(
            groups.items(), key=lambda item: (item[0][1] != BUILT_IN, layer_of(item[0][1]))
        ):
            until, count = self._cleared.get(domain, (0.0, 0))
            if len(members) >= BAD_NODES and domain not in trusted and (now >= until or len(members) > count):
                due.setdefault(domain, members)
        self._rounds = {d: sampling for d, sampling in self._rounds.items() if d in due}
        taken = list(held)
        for domain, members in due.items():
            if within_half([*taken, domain], self._store):
                yield from self._check(domain, members, case_of, taken, now)

    def _check(
        self,
        domain: Domain,
        members: list[tuple[Node, Fault]],
        case_of: Callable[[Domain], Case],
        taken: list[Domain],
        now: float,
    ) -> Iterator[RankedProbe]:
        suspect, fault = members[0]
        if (probe := probe_named(fault.name, self._store.defaults)) is None:
            return
        if domain not in self._rounds or self._rounds[domain].probe.name != probe.name:
            others = [n for n in self._probeable(domain, probe) if not self._known_bad(n)]
            self._rounds[domain] = self._sample(probe, others or [n for n, _ in members], _FIRST_SAMPLE, now)
        sampling = self._rounds[domain]
        pending, result = self._progress(domain, sampling)
        outside = Controls(sampling.controls)
        if not sampling.controls:
            outside = self._log.controls(
                probe,
                suspect,
                sampling.since,
                inside=lambda node: node.labels.get(domain.key) == domain.value,
                pods_since=sampling.since,
                passes=1,  # Luck is no likely cause once three of its nodes are convicted.
            )
        # Nodes whose devices are all in use cannot be probed, and are the likeliest to be healthy.
        last = (self._log.last(probe, name) for name in sampling.nodes)
        all_failed = all(attempt and attempt.result is Result.FAILED for attempt in last)
        if result is Result.PASSED or outside.refusal or not (pending or all_failed):
            self._cleared[domain] = (now + LONGEST_WAIT, len(members))
            self._check_singly(self._rounds.pop(domain))
        elif pending or not outside.passed:
            wait = 0.0 if sampling.controls else patience(self._store.defaults)
            yield from (RankedProbe(CONTINUING, Request(node, probe, now, patience=wait)) for node in pending)
            yield from (
                RankedProbe(CONTROL, Request(node, probe, now, control=True)) for node in outside.wanted
            )
        elif not sampling.controls:
            # As for a node, it must fail again after its controls, or it may have met a brief outage.
            self._rounds[domain] = sampling._replace(since=now, controls=outside.passed)
            yield from self._check(domain, members, case_of, taken, now)
        else:
            del self._rounds[domain]
            failing = sorted({*(node.name for node, _ in members), *sampling.nodes})
            passing = some(outside.passed)
            failure = self._shared_failure(domain, sampling)
            reason, cause = failure.outcome[1:3] if failure else (fault.reason, fault.message)
            text = (
                f"The probe {probe.name} fails on {some(failing)}, and passes outside on {passing}: {cause}"
            )
            whole = Fault(
                name=probe.name,
                scope=failure.scope if failure else fault.scope,
                reason=reason,
                message=clip(text, 768),
                since=now,
                controls=outside.passed,
            )
            case_of(domain).add_fault(whole, Recheck(now + FIRST_RECHECK), min(f.since for _, f in members))
            taken.append(domain)

    def wanted(self, case: Case, domain: Domain, now: float) -> Iterator[RankedProbe]:
        """Probe a quarantined domain again. One node that keeps passing shows that it is not wholly bad."""
        for name, recheck in list(case.rechecks.items()):
            if (probe := probe_named(name, self._store.defaults)) is None:
                case.drop_fault(name, RELEASED._replace(message=f"The policy no longer has {name}."))
                continue
            if now < recheck.due_at:
                continue
            sampling = self._recheck_rounds.get((domain, name))
            if sampling is None or sampling.since < case.faults[name].since:
                sampling = self._sample(probe, self._probeable(domain, probe), _LATER_SAMPLE, now)
                self._recheck_rounds[domain, name] = sampling
            pending, result = self._progress(domain, sampling)
            wait = patience(self._store.defaults, now - case.faults[name].since)
            for node in pending:
                yield RankedProbe(RECHECK, Request(node, probe, now, patience=wait), recheck.due_at)
            if pending:
                continue
            del self._recheck_rounds[domain, name]
            if failure := self._shared_failure(domain, sampling):
                case.failed_again(failure)
            reason = {Result.PASSED: Reason.PROBE_PASSED, Result.FAILED: case.faults[name].reason}
            where = f"on {some(sampling.nodes)}" if sampling.nodes else "no node could be probed"
            case.note_probe(
                ProbeRun(
                    name=name,
                    result=result,
                    reason=reason.get(result, Reason.NOT_PROBED),
                    message=where,
                    at=now,
                )
            )
            idle = all(may_be_scaled_down(node, self._store) for node in nodes_in(domain, self._store))
            if recheck.record(result, now, relapses=case.incidents.relapses, idle=idle):
                case.drop_fault(name, RELEASED)
                self._check_singly(sampling)

    def _probeable(self, domain: Domain, probe: Probe) -> list[Node]:
        store = self._store
        return [
            n for n in nodes_in(domain, store) if could_run(probe, n, store) and not why_not_probed(n, store)
        ]

    def _sample(self, probe: Probe, nodes: list[Node], size: int, now: float) -> _Round:
        """Pick the nodes that passed last time first, and then those that have waited longest."""

        def rank(node: Node) -> tuple[bool, bool, float, int]:
            last = self._log.last(probe, node.name)
            passed = last is not None and last.result is Result.PASSED
            return (
                not passed,
                may_be_scaled_down(node, self._store),
                last.ended_at if last else 0.0,
                name_hash(node),
            )

        return _Round(probe, tuple(node.name for node in sorted(nodes, key=rank)[:size]), now)

    def _progress(self, domain: Domain, sampling: _Round) -> tuple[list[Node], Result]:
        """Return the sampled nodes that are still to be probed, and the result so far: any pass decides."""
        results = {attempt.request.node.name: attempt.result for attempt in self._attempts(domain, sampling)}
        nodes = (self._store.nodes.named("", name) for name in sampling.nodes if name not in results)
        pending = [node for node in nodes if node and not why_not_probed(node, self._store)]
        found = (result for result in (Result.PASSED, Result.FAILED) if result in results.values())
        return pending, next(found, Result.INCONCLUSIVE)

    def _attempts(self, domain: Domain, sampling: _Round) -> list[Attempt]:
        attempts = self._log.since(sampling.probe, sampling.since)
        return [a for a in attempts if a.request.node.labels.get(domain.key) == domain.value]

    def _shared_failure(self, domain: Domain, sampling: _Round) -> Attempt | None:
        """Return the failure with the narrowest scope: only those pods fail on every sampled node."""
        failures = (a for a in self._attempts(domain, sampling) if a.result is Result.FAILED)
        return min(failures, key=lambda attempt: attempt.scope == EVERY_POD, default=None)

    def _check_singly(self, sampling: _Round) -> None:
        self.nodes_to_check_singly += [
            (attempt.request.node.name, sampling.probe)
            for attempt in self._log.since(sampling.probe, sampling.since)
            if attempt.result is Result.FAILED and attempt.request.node.name in sampling.nodes
        ]
