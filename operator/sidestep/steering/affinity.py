"""Turns avoided nodes into node affinity."""

import copy
from collections.abc import Callable, Iterable

import msgspec

from sidestep.model import names
from sidestep.model.exclusions import NAME_FIELD, PREFERRED, REQUIRED, Exclusions, as_term, without
from sidestep.model.record import Json
from sidestep.model.selectors import Requirement
from sidestep.model.store import Store
from sidestep.steering.avoidance import Avoidance

# Says whether a node is to be named by Sidestep's own label.
ByLabel = Callable[[str], bool]


def not_on(nodes: Iterable[str], store: Store, by_label: ByLabel) -> tuple[Requirement, ...]:
    """Requirements that together rule out exactly these nodes."""
    values: dict[str, list[str]] = {names.HOSTNAME_LABEL: [], names.NODE_LABEL: []}
    by_name = []
    for name in sorted(nodes):
        node = store.nodes.named("", name)
        hostname = node.labels.get(names.HOSTNAME_LABEL) if node else None
        if node and by_label(name):
            values[names.NODE_LABEL].append(node.uid)
        elif hostname and len(store.nodes_by_hostname[hostname]) == 1:
            values[names.HOSTNAME_LABEL].append(hostname)
        else:
            by_name.append(Requirement(NAME_FIELD, "NotIn", (name,)))  # A field takes only one value.
    return (*(Requirement(key, "NotIn", tuple(found)) for key, found in values.items() if found), *by_name)


def steer(
    affinity: Json | None, present: Exclusions, avoidance: Avoidance, store: Store, by_label: ByLabel
) -> tuple[Json, Exclusions]:
    """Only appends to required terms, as the API server demands of a gated pod.

    `present` is what `affinity` already carries.
    """
    new = tuple(name for name in avoidance.required if name not in present.required)
    required_by, preferred_by = not_on(new, store, by_label), not_on(avoidance.preferred, store, by_label)
    result = without(affinity, msgspec.structs.replace(present, required_by=()))
    if required_by or preferred_by:
        node_affinity = result["nodeAffinity"] = result.get("nodeAffinity") or {}
        if required_by:
            _require(node_affinity, as_term(required_by))
        if preferred_by:
            preference = {"weight": 100, "preference": as_term(preferred_by)}
            node_affinity[PREFERRED] = [*(node_affinity.get(PREFERRED) or ()), preference]
    exclusions = Exclusions(
        required=tuple(sorted((*present.required, *new))),
        preferred=tuple(sorted(avoidance.preferred)),
        required_by=(*present.required_by, *required_by),
        preferred_by=preferred_by,
    )
    return result, exclusions


def _require(node_affinity: Json, ours: Json) -> None:
    if node_affinity.get(REQUIRED) is None:
        node_affinity[REQUIRED] = {"nodeSelectorTerms": [ours]}
        return
    for term in node_affinity[REQUIRED].get("nodeSelectorTerms") or ():
        # An empty term matches no node; adding to it would open nodes that the user never allowed.
        if term.get("matchExpressions") or term.get("matchFields"):
            for where, requirements in ours.items():
                term[where] = [*(term.get(where) or ()), *copy.deepcopy(requirements)]
