"""A write to a workload, as an admission review or a file describes it."""

import msgspec
from msgspec.structs import replace

from sidestep.model import names
from sidestep.model.modes import Mode
from sidestep.model.optin import OptIn, first, opt_in, sources_of
from sidestep.model.owner import Chain
from sidestep.model.record import Json
from sidestep.model.store import Store
from sidestep.quota.core.adapters.registry import (
    KINDS,
    SPARK,
    cannot_grow,
    changed_fields,
    controller_kind,
    demand_of,
    metadata_of,
)
from sidestep.quota.core.defaults import Defaults
from sidestep.quota.core.demand import Demand
from sidestep.quota.core.fields import FieldError
from sidestep.quota.core.usage import Key


class Change(msgspec.Struct, frozen=True):
    """A create, or with `old` an update."""

    namespace: str
    new: Json
    old: Json | None = None
    dry_run: bool = False
    # It came through `/scale`.
    scaled: bool = False
    # It came from a file, and so lacks what the API server fills in.
    typed: bool = False

    @property
    def key(self) -> Key:
        meta = self.new["metadata"]
        return self.new["kind"], meta.get("name") or meta.get("generateName", "")

    def __str__(self) -> str:
        return f"{self.key[0]} {self.namespace}/{self.key[1]}"

    @property
    def may_grow(self) -> bool:
        return not (self.old and cannot_grow(self.old, self.new))

    @property
    def may_be_autoscaling(self) -> bool:
        """An autoscaler that is, or acts through, the workload's controller reaches us as a plain update."""
        if self.scaled:
            return True
        if not (self.old and controller_kind(self.new)):
            return False
        return self.key[0] == "ReplicaSet" or changed_fields(self.old, self.new) == {"replicas"}

    def replaces_pods(self, before: Demand, after: Demand) -> bool:
        """A file that leaves a field out may be removing it, which shows only in the size."""
        if not self.old:
            return False
        old, new = (body["spec"].get("template") for body in (self.old, self.new))
        return not ((_within(new, old) if self.typed else new == old) and _same_size(before, after))

    def demands(self, defaults: Defaults) -> tuple[Demand, Demand]:
        """Before and after. Raises FieldError if the new one cannot be read."""
        new = self.new
        # The Spark operator runs a finished application again when it changes.
        if new["kind"] == SPARK and not (self.old and self.old.get("spec") == new.get("spec")):
            new = new | {"status": {}}
        try:
            before = demand_of(self.old, defaults) if self.old else Demand()
        except FieldError:
            before = Demand()
        after = demand_of(new, defaults)
        # The controller has not seen the new generation, so only the old one's status can tell.
        if before.ownership.keeps_pods and not self.replaces_pods(before, after):
            after = replace(after, ownership=replace(after.ownership, keeps_pods=True))
        return before, after


def _same_size(before: Demand, after: Demand) -> bool:
    return [part.times(1) for part in before.parts] == [part.times(1) for part in after.parts]


def written(request: Json) -> Change | None:
    """What a review of the workload itself asks for."""
    new = request.get("object")
    if request.get("subResource") or not new or new.get("kind") not in KINDS:
        return None
    return Change(request["namespace"], new, request.get("oldObject"), bool(request.get("dryRun")))


def scales_up(request: Json) -> bool:
    return _replicas(request["object"]) > _replicas(request["oldObject"])


def scaled(request: Json, old: Json) -> Change:
    """What a review of `/scale` will make of the stored workload."""
    meta = old["metadata"] | {"generation": old["metadata"]["generation"] + 1}
    new = old | {"metadata": meta, "spec": old["spec"] | {"replicas": _replicas(request["object"])}}
    return Change(request["namespace"], new, old, bool(request.get("dryRun")), scaled=True)


def applied(namespace: str, body: Json, old: Json | None) -> Change:
    """Applying a file keeps what controllers wrote, and the replicas that it leaves to an autoscaler."""
    if old is None:
        return Change(namespace, body)
    kept = {name: old["spec"][name] for name in ("replicas", "selector") if name in old["spec"]}
    meta = body["metadata"] | {"annotations": old["metadata"].get("annotations")}
    spec = kept | (body.get("spec") or {})
    new = body | {"metadata": meta, "spec": spec, "status": old.get("status") or {}}
    return Change(namespace, new, old, typed=True)


def _within(typed: object, stored: object) -> bool:
    """Equal, apart from fields that only `stored` has."""
    if isinstance(typed, dict) and isinstance(stored, dict):
        return all(_within(value, stored.get(name)) for name, value in typed.items())
    if isinstance(typed, list) and isinstance(stored, list):
        return len(typed) == len(stored) and all(map(_within, typed, stored))
    return typed is None or str(typed) == str(stored) or not (typed or stored)


def _replicas(scale: Json) -> int:
    """A Scale leaves out a zero."""
    return int(scale.get("spec", {}).get("replicas", 0))


def _own_sources(change: Change) -> list[tuple[str, dict[str, str]]]:
    return [("/".join(change.key), meta["annotations"].texts()) for meta in metadata_of(change.new)]


def decides_alone(change: Change) -> bool:
    """Whether it has the annotation itself, so that no owner can opt it in."""
    return first(_own_sources(change), names.QUOTA) is not None


def consent(change: Change, chain: Chain, store: Store, now: float) -> tuple[Mode, OptIn]:
    """A namespace's `enforce` is the admin's word: no annotation or policy below it lowers that."""
    namespace = change.namespace
    own = opt_in(
        names.QUOTA, sources_of(_own_sources(change), chain, namespace, store), namespace, store, now
    )
    admin = opt_in(names.QUOTA, sources_of([], (), namespace, store), namespace, store, now)
    return max(own.mode, admin.mode if admin.asked is Mode.ENFORCE else Mode.DISABLED), own
