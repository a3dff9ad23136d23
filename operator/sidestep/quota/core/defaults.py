"""What the API server adds to a pod that its template leaves out, and the objects that decide it."""

from collections.abc import Iterable, Mapping

import msgspec

from sidestep.model.record import Json, Record, identity
from sidestep.model.requests import Resources
from sidestep.model.store import Store
from sidestep.model.volumes import default_class
from sidestep.quota.core.charges import claim_charge
from sidestep.quota.core.fields import Field


class PriorityClass(Record, frozen=True, kw_only=True, gc=False):
    value: int = 0
    is_default: bool = False


class RuntimeClass(Record, frozen=True, kw_only=True, gc=False):
    overhead: Resources = {}


def parse_priority_class(body: Json) -> PriorityClass:
    return PriorityClass(
        **identity(body), value=body.get("value", 0), is_default=bool(body.get("globalDefault"))
    )


def parse_runtime_class(body: Json) -> RuntimeClass:
    return RuntimeClass(**identity(body), overhead=Field(body)["overhead"]["podFixed"].quantities())


class Defaults(msgspec.Struct, frozen=True, kw_only=True):
    """The settings of a namespace and its cluster that decide what a template's pods are charged."""

    requests: Resources = {}
    limits: Resources = {}
    priority_class: str = ""
    storage_class: str = ""
    overheads: Mapping[str, Resources] = {}
    # The charge of a claim from each ResourceClaimTemplate; None where no quota counts claims.
    claim_templates: Mapping[str, Resources] | None = None


def container_defaults(limit_range: Json) -> tuple[Resources, Resources]:
    """Return the default requests and limits that a LimitRange gives a container.

    The API server fills in a stored LimitRange. The same is done here, for one from a file.
    """
    requests: dict[str, int] = {}
    limits: dict[str, int] = {}
    for item in Field(limit_range)["spec"]["limits"].each():
        if item["type"].text() == "Container":
            default = item["max"].quantities() | item["default"].quantities()
            limits |= default
            requests |= item["min"].quantities() | default | item["defaultRequest"].quantities()
    return requests, limits


def template_charge(claim_template: Json) -> Resources:
    return claim_charge(Field(claim_template)["spec"]["spec"])


def defaults_of(store: Store, limit_ranges: Iterable[Json], templates: Iterable[Json] | None) -> Defaults:
    requests: Resources = {}
    limits: Resources = {}
    for more_requests, more_limits in map(container_defaults, limit_ranges):
        # Kubernetes applies LimitRanges in no fixed order, and the first to set a value wins.
        requests, limits = {**more_requests, **requests}, {**more_limits, **limits}
    priorities = [(c.value, c.name) for c in store.table(PriorityClass) if c.is_default]
    storage = default_class(store.storage_classes)
    return Defaults(
        requests=requests,
        limits=limits,
        priority_class=min(priorities, default=(0, ""))[1],
        storage_class=storage.name if storage else "",
        overheads={runtime.name: runtime.overhead for runtime in store.table(RuntimeClass)},
        claim_templates=None
        if templates is None
        else {body["metadata"]["name"]: template_charge(body) for body in templates},
    )
