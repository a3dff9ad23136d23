"""A pod's scheduling constraints. Replicas have the same ones, so they share one cached value."""

from functools import lru_cache

import msgspec

from sidestep.model.base.record import Json
from sidestep.model.base.selectors import (
    NodeSelector,
    Requirement,
    Toleration,
    parse_label_selector,
    parse_node_selector,
)
from sidestep.model.pods.exclusions import REQUIRED, parse_exclusions, without

_FIELDS = ("nodeSelector", "affinity", "tolerations", "topologySpreadConstraints")


class Placement(msgspec.Struct, frozen=True, cache_hash=True, gc=False):
    """The node selector, affinity and tolerations that the user wrote, without Sidestep's exclusions."""

    labels: tuple[Requirement, ...] = ()
    affinity: NodeSelector = None
    tolerations: tuple[Toleration, ...] = ()
    # If set, describes a constraint that Sidestep cannot evaluate, so the eligible nodes are unknown.
    opaque: str = ""
    # It has a host port, a required anti-affinity or a hard spread, so other pods can keep it off a node.
    choosy: bool = False
    # It has one of the first two, which usually allow one replica on a node.
    one_per_node: bool = False


def parse_placement(spec: Json, exclusions: str | None) -> Placement:
    host_port = any(p.get("hostPort") for c in spec.get("containers") or () for p in c.get("ports") or ())
    encoded = msgspec.json.encode(list(map(spec.get, _FIELDS)))
    return _parse(_unsteered(encoded, exclusions) if exclusions else encoded, host_port)


@lru_cache(maxsize=256)
def _unsteered(encoded: bytes, exclusions: str) -> bytes:
    """Return the fields as their author wrote them. Exclusions keep changing, so few are worth keeping."""
    labels, affinity, *others = msgspec.json.decode(encoded)
    return msgspec.json.encode([labels, without(affinity, parse_exclusions(exclusions)) or None, *others])


@lru_cache(maxsize=2048)
def _parse(encoded: bytes, host_port: bool) -> Placement:
    labels, affinity, tolerations, spreads = msgspec.json.decode(encoded)
    affinity = affinity or {}
    hard = [spread for spread in spreads or () if spread.get("whenUnsatisfiable") == "DoNotSchedule"]
    opaque = ""
    if (affinity.get("podAffinity") or {}).get(REQUIRED):
        opaque = "it has a required pod affinity"
    elif any((s.get("minDomains") or 1) > 1 or s.get("nodeAffinityPolicy") == "Ignore" for s in hard):
        opaque = "its hard topology spread sets minDomains or nodeAffinityPolicy: Ignore"
    one_per_node = bool(host_port or (affinity.get("podAntiAffinity") or {}).get(REQUIRED))
    return Placement(
        labels=parse_label_selector({"matchLabels": labels}),
        affinity=parse_node_selector((affinity.get("nodeAffinity") or {}).get(REQUIRED)),
        tolerations=msgspec.convert(tolerations or (), tuple[Toleration, ...]),
        opaque=opaque,
        choosy=one_per_node or bool(hard),
        one_per_node=one_per_node,
    )
