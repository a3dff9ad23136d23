"""The leader's open cases, and which of them concern a node or a pod."""

import math
from collections.abc import Iterator

from sidestep.model.base.modes import Mode
from sidestep.model.cluster.node import Node
from sidestep.model.crds.nodehealth import (
    Domain,
    NodeHealth,
    Override,
    Reason,
    Spec,
    State,
)
from sidestep.model.pods.pod import Pod
from sidestep.model.store.store import Store
from sidestep.nodehealth.core.case import Case
from sidestep.nodehealth.core.domains import within_half
from sidestep.nodehealth.verdict.node_verdict import (
    quarantine_mode,
)
from sidestep.nodehealth.verdict.quarantine import in_scope

# Past this many nodes that are accused and not quarantined, accusations of further ones are dropped. The
# fault is then hardly theirs, and the work of a step and the number of writes stay bounded.
MAX_OPEN = 300


class Cases(dict[str, Case]):
    """By record name, the nodes and domains that have anything going on."""

    def __init__(self, store: Store) -> None:
        super().__init__()
        self.quarantined_domains: dict[Domain, Case] = {}
        self._store = store

    def open(self, name: str, now: float) -> Case | None:
        """Return the case of a node that may be accused: no admin trusts it, and not too many are open."""
        store = self._store
        if not store.nodes.named("", name) or quarantine_mode(store, now) is Mode.DISABLED:
            return None
        if name not in self and len(self) >= MAX_OPEN + len(store.quarantine_records[True]):
            return None
        case = self.ensure(name, now)
        return None if case.override(now) is Override.TRUST else case

    def ensure(self, name: str, now: float, domain: Domain | None = None) -> Case:
        """Return the case of this name, which starts from its stored NodeHealth if it is not open."""
        if name not in self:
            record = self._store.node_health.named("", name)
            self[name] = Case(record or NodeHealth(name=name, spec=Spec(domain=domain)), now)
        self.follow_node(case := self[name], now)
        return case

    def follow_node(self, case: Case, now: float) -> None:
        """Start the case over if its node has been deleted or re-created."""
        node = self._store.nodes.named("", case.name)
        if case.spec.domain or (node and node.uid == case.node_uid):
            return
        if node is None:
            case.reset(Reason.NODE_GONE, "The node has been deleted.")
            return
        if case.node_uid:
            case.reset(Reason.NODE_RECREATED, "The node has been re-created.", forget_evidence=True)
            case.incidents.end(now)
            case.stale_override = bool(case.spec.override)
        case.node_uid = node.uid

    def on(self, node: Node) -> Iterator[Case]:
        """Yield the node's own case, and those of its quarantined domains."""
        if case := self.get(node.name):
            yield case
        yield from (case for d, case in self.quarantined_domains.items() if node.labels.get(d.key) == d.value)

    def quarantine_of(self, pod: Pod, node: Node) -> Case | None:
        """Return the case whose open incident keeps pods like this one off the node."""
        cases = (case for case in self.on(node) if case.incidents.open)
        return next((case for case in cases if in_scope(pod, case.status.scope, self._store)), None)

    def closed_since(self, pod: Pod) -> float:
        """Return when the oldest open quarantine began that keeps pods like this one off its node."""
        node = self._store.nodes.named("", pod.node)
        incidents = filter(None, (case.incidents.open for case in self.on(node))) if node else ()
        return min((i.since for i in incidents if in_scope(pod, i.scope, self._store)), default=math.inf)

    def known_bad(self, node: Node) -> bool:
        return any(case.faults or case.incidents.open for case in self.on(node))

    def choose_domains(self, now: float) -> None:
        """Work out which domains are quarantined: the oldest first, as far as half of the nodes."""
        self.quarantined_domains = {}
        for case in sorted((c for c in self.values() if c.spec.domain), key=seniority):
            domain = case.spec.domain
            asked = case.faults or case.override(now) is Override.QUARANTINE
            if (
                domain
                and asked
                and (not case.faults or within_half([*self.quarantined_domains, domain], self._store))
            ):
                self.quarantined_domains[domain] = case


def seniority(case: Case) -> tuple[bool, float, str]:
    """Order cases so that those already quarantined keep their place under the cap."""
    oldest = min((fault.since for fault in case.faults.values()), default=0.0)
    return case.status.state is not State.QUARANTINED, oldest, case.name
