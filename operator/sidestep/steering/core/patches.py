"""Turns avoided nodes into node affinity, and builds the JSON patches for new and for gated pods."""

import copy
import math
from collections.abc import Collection, Iterable, Mapping

import msgspec

from sidestep.model.base import names
from sidestep.model.base.modes import Mode
from sidestep.model.base.record import Json
from sidestep.model.base.selectors import Requirement
from sidestep.model.crds.detour import Detour
from sidestep.model.pods.exclusions import (
    MAX_WEIGHT,
    NAME_FIELD,
    NO_EXCLUSIONS,
    PREFERRED,
    REQUIRED,
    Exclusions,
    as_term,
    is_release_term,
    parse_exclusions,
    release_requirement,
    without,
)
from sidestep.model.pods.pod import Pod
from sidestep.model.store.store import Store
from sidestep.model.workloads.workload import PodWorkload
from sidestep.steering.core.avoidance import Avoidance, choose
from sidestep.steering.core.gates import holds_back
from sidestep.steering.core.node_match import label_value, matches_by_label
from sidestep.steering.core.pod_checks import PodChecks
from sidestep.steering.core.quarantines import domain_of, domains_among
from sidestep.steering.core.release import release_label
from sidestep.steering.core.snapshot import Snapshot

_MAX_COPIES = 10


def not_on(nodes: Iterable[str], store: Store) -> tuple[Requirement, ...]:
    """Return node selector requirements that together exclude exactly these nodes and domains."""
    if not (targets := frozenset(nodes)):
        return ()
    # During a quarantine nearly every new pod avoids the same nodes.
    return store.about_nodes((_not_on, targets, matches_by_label(store)), lambda: _not_on(targets, store))


def _not_on(targets: Iterable[str], store: Store) -> tuple[Requirement, ...]:
    values: dict[str, list[str]] = {names.HOSTNAME_LABEL: [], names.NODE_LABEL: []}
    by_name = []
    for name in sorted(targets):
        node = store.nodes.named("", name)
        hostname = node.labels.get(names.HOSTNAME_LABEL) if node else None
        if domain := domain_of(name):
            values.setdefault(domain.key, []).append(domain.value)
        elif value := label_value(name, store):
            values[names.NODE_LABEL].append(value)
        elif hostname and len(store.nodes_by_hostname[hostname]) == 1:
            values[names.HOSTNAME_LABEL].append(hostname)
        else:
            by_name.append(Requirement(NAME_FIELD, "NotIn", (name,)))  # A field takes only one value.
    return (*(Requirement(key, "NotIn", tuple(found)) for key, found in values.items() if found), *by_name)


def steer(
    affinity: Json | None, present: Exclusions, avoidance: Avoidance, store: Store
) -> tuple[Json, Exclusions]:
    """Return `affinity` with the avoidance added, and the exclusions that it then contains.

    `present` are the exclusions that it has already. Required terms are only appended to, because the API
    server allows nothing else on a gated pod.
    """
    new = set(avoidance.required).difference(present.all_required)
    required_by, preferred_by = not_on(new, store), not_on((*avoidance.preferred, *avoidance.doubted), store)
    result = without(affinity, msgspec.structs.replace(present, required_by=(), release=""))
    weight, copies, release = MAX_WEIGHT, 1, present.release or avoidance.release
    if required_by or preferred_by or release:
        node_affinity = result["nodeAffinity"] = result.get("nodeAffinity") or {}
        if required_by or release != present.release:
            # Karpenter tries the terms in turn, and drops preferences only for the last one.
            _require(node_affinity, required_by, release, release_first=store.karpenter)
        if preferred_by:
            own = node_affinity.get(PREFERRED) or []
            weight, copies = _weight(own, store), _copies(own, store) if avoidance.doubted else 1
            ours = ({"weight": weight, "preference": as_term(preferred_by)} for _ in range(copies))
            node_affinity[PREFERRED] = [*own, *ours]
    required, required_domains = _nodes_and_domains((*present.all_required, *new))
    preferred, preferred_domains = _nodes_and_domains(avoidance.preferred)
    exclusions = Exclusions(
        required=required,
        preferred=preferred,
        domains=_record_names((*required_domains, *preferred_domains), store),
        required_domains=required_domains,
        preferred_domains=preferred_domains,
        doubted=tuple(sorted(avoidance.doubted)),
        weight=weight,
        copies=copies,
        required_by=(*present.required_by, *required_by),
        preferred_by=preferred_by,
        release=release,
    )
    return result, exclusions


def _nodes_and_domains(targets: Collection[str]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    domains = set(domains_among(targets))
    return tuple(sorted(set(targets) - domains)), tuple(sorted(domains))


def _record_names(domains: tuple[str, ...], store: Store) -> tuple[str, ...]:
    records = store.quarantine_records[True] if domains else ()
    return tuple(sorted(record.name for record in records if record.subject in domains))


def _weight(own_terms: list[Json], store: Store) -> int:
    """Return the weight of our preferred term.

    Karpenter provisions for the heaviest term alone, so there ours must come after all of the user's.
    """
    if not (store.karpenter and own_terms):
        return MAX_WEIGHT
    return max(1, min(MAX_WEIGHT, *(int(term.get("weight") or 0) - 1 for term in own_terms)))


def _copies(own_terms: list[Json], store: Store) -> int:
    """Return how many of our preferred terms outweigh all of the user's, since one weighs 100 at most.

    In a tie the emptiest node would win, and a node on which pods fail is the emptiest.
    """
    total = sum(int(term.get("weight") or 0) for term in own_terms)
    return 1 if store.karpenter else max(1, min(_MAX_COPIES, 1 + math.ceil(total / MAX_WEIGHT)))


def _require(
    node_affinity: Json, ours: tuple[Requirement, ...], release: str, *, release_first: bool
) -> None:
    """Add our requirements to every required term, since a node needs to match only one term.

    With a `release` label, each term also gets a copy that asks for that label instead, unless it has one.
    """
    if node_affinity.get(REQUIRED) is None:
        terms: list[Json] = [{}]
        node_affinity[REQUIRED], extended = {"nodeSelectorTerms": terms}, list(terms)
    else:
        terms = node_affinity[REQUIRED].get("nodeSelectorTerms") or []
        # An empty term matches no node; adding to it would open nodes that the user never allowed.
        extended = [term for term in terms if term.get("matchExpressions") or term.get("matchFields")]
    own = [term for term in extended if not is_release_term(term, release)]
    if release and len(own) == len(extended):
        copies = copy.deepcopy(own)
        for term in copies:
            _extend(term, {"matchExpressions": [release_requirement(release)]})
        terms[:] = [*copies, *terms] if release_first else [*terms, *copies]
    for term in own:
        _extend(term, as_term(ours))


def _extend(term: Json, more: Json) -> None:
    for where, requirements in more.items():
        term[where] = [*(term.get(where) or ()), *requirements]


_MAX_ANNOTATION_BYTES = 256 * 1024


def creation_patch(
    body: Json,
    pod: Pod,
    workload: PodWorkload | None,
    detour: Detour | None,
    store: Store,
    now: float,
    *,
    may_gate: bool,
) -> list[Json]:
    """Return the JSON patch for a new pod: its exclusions, or the back-off gate if it `may_gate`.

    It also removes the exclusions of a pod that was copied from a steered one.
    """
    gates = list(pod.gates)
    avoidance = Avoidance()
    if workload and workload.mode == Mode.ENFORCE and not (pod.node or pod.exempt):
        if may_gate and detour and holds_back(detour, pod, workload) and names.BACKOFF_GATE not in gates:
            gates.append(names.BACKOFF_GATE)
        # A required exclusion cannot be removed, so a pod with our gate gets it only when that is lifted.
        if names.OUR_GATES.isdisjoint(gates):
            avoidance = choose(pod, workload, detour, store, now, PodChecks(store))
        elif pod.placement.affinity is not None and store.may_label_nodes:
            # Its terms can be extended later, but a release term cannot be added to them then.
            avoidance = Avoidance(release=release_label(pod, workload, (), store, own_records=True))
    own = without(body["spec"].get("affinity"), pod.exclusions)
    affinity, exclusions = steer(own, NO_EXCLUSIONS, avoidance, store)
    return _patch(body, affinity, _annotations(exclusions), gates)


def adds_release_term(patch: list[Json]) -> bool:
    """Check whether a new pod's patch gives it a release term."""
    annotations = (op.get("value") or {} for op in patch if op["path"] == "/metadata/annotations")
    return any(parse_exclusions(values.get(names.EXCLUSIONS)).release for values in annotations)


def gated_patch(
    body: Json, pod: Pod, avoidance: Avoidance | None, lift: Collection[str], store: Store
) -> list[Json]:
    """Return one JSON patch that applies `avoidance`, if given, and removes the gates in `lift`."""
    affinity, changes = body["spec"].get("affinity") or {}, {}
    if avoidance is not None:
        affinity, exclusions = steer(affinity, pod.exclusions, avoidance, store)
        changes = _annotations(exclusions)
    if names.STEER_GATE in lift:
        changes[names.GATED] = "true"
    return _patch(body, affinity, changes, [gate for gate in pod.gates if gate not in lift])


def _annotations(exclusions: Exclusions) -> dict[str, str | None]:
    if not (exclusions.targets or exclusions.doubted or exclusions.release):
        return {names.AVOIDED_NODES: None, names.EXCLUSIONS: None}
    encoded = msgspec.json.encode(exclusions).decode()
    return {names.AVOIDED_NODES: ",".join(sorted(exclusions.nodes)) or None, names.EXCLUSIONS: encoded}


def _size(annotations: Mapping[str, str | None]) -> int:
    return sum(len(key) + len(value.encode()) for key, value in annotations.items() if value is not None)


def annotation_fits(annotations: Mapping[str, str]) -> bool:
    """Check that the API server would accept an object with these annotations."""
    return _size(annotations) <= _MAX_ANNOTATION_BYTES


def room_for_annotations(meta: Json) -> int:
    """Return the bytes that a pod's own annotations leave for those that describe our exclusions."""
    return _MAX_ANNOTATION_BYTES - _size({**(meta.get("annotations") or {}), **_annotations(NO_EXCLUSIONS)})


def annotations_fit(pod: Pod, avoidance: Avoidance, snapshot: Snapshot) -> bool:
    """Check whether such a pod has room for our annotations.

    It is not steered without them, because its exclusions could then not be found and undone.
    """
    room, store = snapshot.annotation_room.get(pod.revision), snapshot.store
    # The exclusions of 100 nodes with the longest names take less than this.
    if room is None or room > _MAX_ANNOTATION_BYTES // 2:
        return True
    _, exclusions = steer(None, NO_EXCLUSIONS, avoidance, store)
    gated = {names.GATED: "true"} if names.STEER_GATE in pod.gates else {}
    return _size({**_annotations(exclusions), **gated}) <= room


def _patch(body: Json, affinity: Json, changes: dict[str, str | None], gates: list[str]) -> list[Json]:
    """Return the operations that set what differs from `body`. None in `changes` removes an annotation."""
    annotations = {
        k: v for k, v in {**(body["metadata"].get("annotations") or {}), **changes}.items() if v is not None
    }
    wanted: dict[tuple[str, str], object] = {("spec", "schedulingGates"): [{"name": gate} for gate in gates]}
    # An invalid patch would fail the user's request, whatever the failure policy.
    if annotation_fits(annotations):
        wanted |= {("spec", "affinity"): affinity, ("metadata", "annotations"): annotations}
    operations: list[Json] = []
    for (section, field), value in wanted.items():
        if (value or None) != (body[section].get(field) or None):
            path = f"/{section}/{field}"
            operations.append(
                {"op": "add", "path": path, "value": value} if value else {"op": "remove", "path": path}
            )
    return operations
