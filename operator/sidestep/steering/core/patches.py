"""Turns avoided nodes into node affinity."""

import copy
from collections.abc import Callable, Collection, Iterable

import msgspec

from sidestep.model import names
from sidestep.model.detour import Detour
from sidestep.model.exclusions import (
    NAME_FIELD,
    NO_EXCLUSIONS,
    PREFERRED,
    REQUIRED,
    Exclusions,
    as_term,
    without,
)
from sidestep.model.modes import Mode
from sidestep.model.pod import Pod
from sidestep.model.record import Json
from sidestep.model.selectors import Requirement
from sidestep.model.store import Store
from sidestep.model.workload import PodWorkload
from sidestep.steering.core.avoidance import Avoidance, choose
from sidestep.steering.core.gates import holds_back
from sidestep.steering.core.node_match import labels_forbidden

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


_MAX_ANNOTATION_BYTES = 256 * 1024
_LABEL_ARRIVES_WITHIN = 2.0


def label_rule(detour: Detour | None, store: Store, now: float) -> ByLabel:
    """With `nodeMatch: Label`, a node whose label has not come in time is named by its hostname after all."""
    if not (detour and store.defaults.match_by_label):
        return lambda name: False
    to_be_labelled = () if labels_forbidden(store) else detour.nodes
    new = {record.name for record in to_be_labelled if now - record.since < _LABEL_ARRIVES_WITHIN}

    def by_label(name: str) -> bool:
        node = store.nodes.named("", name)
        return name in new or bool(node and node.labels.get(names.NODE_LABEL) == node.uid)

    return by_label


def creation_patch(
    body: Json, pod: Pod, subject: PodWorkload | None, detour: Detour | None, store: Store, now: float
) -> list[Json]:
    """Also strips the exclusions that a pod cloned from a steered one has brought along."""
    gates = list(pod.gates)
    avoidance = Avoidance()
    if subject and detour and subject.mode == Mode.ENFORCE and not (pod.node or pod.exempt):
        if holds_back(detour, pod, subject) and names.BACKOFF_GATE not in gates:
            gates.append(names.BACKOFF_GATE)
        # A required exclusion cannot be taken back, so behind our own gate it waits until that lifts.
        if names.OUR_GATES.isdisjoint(gates):
            avoidance = choose(pod, subject, detour, store, now)
    own = without(body["spec"].get("affinity"), pod.exclusions)
    affinity, exclusions = steer(own, NO_EXCLUSIONS, avoidance, store, label_rule(detour, store, now))
    return _patch(body, affinity, _annotations(exclusions), gates)


def gated_patch(
    body: Json, pod: Pod, avoidance: Avoidance | None, lift: Collection[str], by_label: ByLabel, store: Store
) -> list[Json]:
    """Steers in place, if given an `avoidance`, and lifts gates in the same patch."""
    affinity, notes = body["spec"].get("affinity") or {}, {}
    if avoidance is not None:
        affinity, exclusions = steer(affinity, pod.exclusions, avoidance, store, by_label)
        notes = _annotations(exclusions)
    if names.STEER_GATE in lift:
        notes[names.GATED] = "true"
    return _patch(body, affinity, notes, [gate for gate in pod.gates if gate not in lift])


def _annotations(exclusions: Exclusions) -> dict[str, str | None]:
    if not exclusions.nodes:
        return {names.AVOIDED_NODES: None, names.EXCLUSIONS: None}
    encoded = msgspec.json.encode(exclusions).decode()
    return {names.AVOIDED_NODES: ",".join(sorted(exclusions.nodes)), names.EXCLUSIONS: encoded}


def _patch(body: Json, affinity: Json, notes: dict[str, str | None], gates: list[str]) -> list[Json]:
    annotations = {
        k: v for k, v in {**(body["metadata"].get("annotations") or {}), **notes}.items() if v is not None
    }
    wanted: dict[tuple[str, str], object] = {("spec", "schedulingGates"): [{"name": gate} for gate in gates]}
    # An invalid patch would fail the user's request, whatever the failure policy.
    if sum(len(key) + len(value.encode()) for key, value in annotations.items()) <= _MAX_ANNOTATION_BYTES:
        wanted |= {("spec", "affinity"): affinity, ("metadata", "annotations"): annotations}
    operations: list[Json] = []
    for (section, field), value in wanted.items():
        if (value or None) != (body[section].get(field) or None):
            path = f"/{section}/{field}"
            operations.append(
                {"op": "add", "path": path, "value": value} if value else {"op": "remove", "path": path}
            )
    return operations
