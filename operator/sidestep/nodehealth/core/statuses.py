"""Turns each case's faults into its status and incidents. The cap decides which become quarantines."""

from typing import NamedTuple

from msgspec.structs import replace

from sidestep.model.base.modes import Mode
from sidestep.model.crds.nodehealth import (
    Basis,
    Incident,
    Override,
    Reason,
    State,
    Status,
)
from sidestep.model.store.store import Store
from sidestep.nodehealth.core.case import Case, Finding, quarantine_for
from sidestep.nodehealth.core.cases import Cases, seniority
from sidestep.nodehealth.core.domains import domains_of
from sidestep.nodehealth.core.incidents import gpus_taken_out
from sidestep.nodehealth.core.losses import LostPod, LostPods
from sidestep.nodehealth.verdict.node_verdict import (
    overridden,
    quarantine_mode,
)
from sidestep.nodehealth.verdict.quarantine import in_scope, nodes_in


class Change(NamedTuple):
    """A case whose status is no longer `before`."""

    case: Case
    before: Status


def quarantine_cap(store: Store) -> int:
    return max(1, len(store.nodes) * store.defaults.node_health.max_quarantined_percent // 100)


class Statuses:
    def __init__(self, store: Store, cases: Cases, lost: LostPods) -> None:
        self._store = store
        self._cases = cases
        self._lost = lost

    def update(self, now: float, *, disabled: bool) -> list[Change]:
        """Give each case its status, and return those that have changed."""
        self._cases.choose_domains(now)
        changes, room = [], quarantine_cap(self._store)
        for case in sorted(self._cases.values(), key=seniority):
            node = self._store.nodes.named("", case.name)
            finding = (
                self._finding(case, now) if (node or case.spec.domain) and not disabled else case.finding
            )
            if finding.state is State.QUARANTINED and finding.basis is not Basis.ADMIN:
                if case.spec.domain and case.spec.domain not in self._cases.quarantined_domains:
                    finding = _capped(finding, "domains may cover no more than half of the nodes")
                elif node and not any(
                    node.labels.get(d.key) == d.value for d in self._cases.quarantined_domains
                ):
                    if room <= 0:
                        finding = _capped(finding, "nodeHealth.maxQuarantinedPercent is used up")
                    room -= 1
            self._keep_incident(case, finding, now)
            before, case.status = case.status, case.status_for(finding, now)
            if case.status != before:
                changes.append(Change(case, before))
        return changes

    def _finding(self, case: Case, now: float) -> Finding:
        if override := case.override(now):
            basis = Basis.ADMIN if override is Override.QUARANTINE else Basis.PROBE
            return Finding(*overridden(override, case.spec.note), basis)
        faults = list(case.faults.values())
        if enforced := [
            f for f in faults if f.basis is Basis.PROBE or self._store.defaults.crashes is Mode.ENFORCE
        ]:
            return quarantine_for(enforced)
        if faults:
            reported = quarantine_for(faults)
            text = f"{reported.message} With `crashes: Enforce` it would be quarantined."
            return reported._replace(state=State.SUSPECT, message=text)
        return case.finding_without_faults

    def _keep_incident(self, case: Case, finding: Finding, now: float) -> None:
        log, store = case.incidents, self._store
        if finding.state is not State.QUARANTINED:
            self._lost.finish(case, now)
            log.end(now)
            return
        if log.open is None or log.open.scope != finding.scope:
            nodes = [node] if (node := store.nodes.named("", case.name)) else []
            if node and any(other.spec.domain and other.incidents.open for other in self._cases.on(node)):
                nodes = []  # Its zone's or pool's incident counts it.
            elif case.spec.domain:
                skipped = {
                    other.name for other in self._cases.values() if other.faults or other.incidents.open
                }
                nodes = [node for node in nodes_in(case.spec.domain, store) if node.name not in skipped]
            gpus = gpus_taken_out(nodes, finding.scope)
            if log.open:
                log.open = replace(log.open, scope=finding.scope, gpus=max(gpus, log.open.gpus))
            else:
                incident = Incident(
                    first_failure=case.first_failure if case.faults and case.first_failure else now,
                    since=now,
                    reason=finding.reason,
                    basis=finding.basis,
                    scope=finding.scope,
                    mode=str(quarantine_mode(store, now)),
                    nodes=len(nodes),
                    gpus=gpus,
                    domains=tuple(map(str, domains_of(node, store))) if node else None,
                )
                log.begin(incident)
        for uid, accuser in list(case.accusers.items()):
            if not accuser.probes.isdisjoint(case.faults):
                del case.accusers[uid]
                if not accuser.pod.host_network or in_scope(accuser.pod, finding.scope, store):
                    self._lost.add(
                        LostPod(case, accuser.pod, now, self._cases.closed_since(accuser.pod)), now
                    )


def _capped(finding: Finding, why: str) -> Finding:
    text = f"Not quarantined, because {why}. {finding.message}"
    return finding._replace(state=State.SUSPECT, reason=Reason.CAP_REACHED, message=text)
