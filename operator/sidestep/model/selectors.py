"""Label selectors, node selectors and tolerations, with the scheduler's semantics."""

import re
from collections.abc import Iterable

import msgspec

from sidestep.model.record import Json, Labels

_INTEGER = re.compile(r"[+-]?[0-9]{1,19}")


class Requirement(msgspec.Struct, frozen=True, gc=False):
    key: str
    operator: str
    values: tuple[str, ...] = ()

    def holds(self, value: str | None) -> bool:
        match self.operator:
            case "In":
                return value in self.values
            case "NotIn":
                return value not in self.values
            case "Exists":
                return value is not None
            case "DoesNotExist":
                return value is None
            case "Gt" | "Lt" if value is not None and len(self.values) == 1:
                if _INTEGER.fullmatch(value) and _INTEGER.fullmatch(self.values[0]):
                    difference = int(value) - int(self.values[0])
                    return difference > 0 if self.operator == "Gt" else difference < 0
        return False


class Term(msgspec.Struct, frozen=True, gc=False):
    """One ORed term of a node selector. An empty term matches no node."""

    expressions: tuple[Requirement, ...] = ()
    fields: tuple[Requirement, ...] = ()

    def matches(self, name: str, labels: Labels) -> bool:
        return (
            bool(self.expressions or self.fields)
            and labels_match(self.expressions, labels)
            and labels_match(self.fields, {"metadata.name": name})
        )


# None selects every node.
NodeSelector = tuple[Term, ...] | None


class Taint(msgspec.Struct, frozen=True, gc=False):
    key: str
    effect: str
    value: str = ""


class Toleration(msgspec.Struct, frozen=True, gc=False):
    key: str = ""
    operator: str = ""
    value: str = ""
    effect: str = ""

    def tolerates(self, taint: Taint) -> bool:
        return (
            self.effect in ("", taint.effect)
            and self.key in ("", taint.key)
            and (self.operator == "Exists" or (self.operator in ("", "Equal") and self.value == taint.value))
        )


def parse_requirements(raw: Iterable[Json] | None) -> tuple[Requirement, ...]:
    return tuple(Requirement(r["key"], r["operator"], tuple(r.get("values") or ())) for r in raw or ())


def parse_label_selector(raw: Json | None) -> tuple[Requirement, ...]:
    raw = raw or {}
    exact = (Requirement(key, "In", (value,)) for key, value in (raw.get("matchLabels") or {}).items())
    return (*exact, *parse_requirements(raw.get("matchExpressions")))


def parse_node_selector(raw: Json | None) -> NodeSelector:
    if raw is None:
        return None
    return tuple(
        Term(parse_requirements(term.get("matchExpressions")), parse_requirements(term.get("matchFields")))
        for term in raw.get("nodeSelectorTerms") or ()
    )


def only_node(name: str) -> NodeSelector:
    return (Term(fields=(Requirement("metadata.name", "In", (name,)),)),)


def labels_match(requirements: Iterable[Requirement], labels: Labels) -> bool:
    return all(requirement.holds(labels.get(requirement.key)) for requirement in requirements)


def node_matches(selector: NodeSelector, name: str, labels: Labels) -> bool:
    return selector is None or any(term.matches(name, labels) for term in selector)
