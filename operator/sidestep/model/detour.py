"""The record of a Detour: all that Sidestep remembers about one workload."""

import hashlib
import re

import msgspec

from sidestep.model import names
from sidestep.model.conditions import Condition, dump_conditions, parse_conditions
from sidestep.model.record import Json, Record, Ref, identity
from sidestep.model.times import format_time, parse_time

MAX_NODES = 100
GROUP_KIND = "Group"


class NodeRecord(msgspec.Struct, frozen=True, kw_only=True, gc=False, rename="camel"):
    name: str
    node_uid: str = msgspec.field(default="", name="nodeUID")
    reason: str = ""
    message: str = ""
    failures: int = 1
    repeats: int = 0
    since: float = 0.0
    last_failure_at: float = 0.0
    expires_at: float = 0.0
    revision: str = ""
    runs_elsewhere: bool = False
    # Short UIDs of the pods that have been counted and could be seen again.
    counted: tuple[str, ...] = ()


class Backoff(msgspec.Struct, frozen=True, kw_only=True, gc=False, rename="camel"):
    revision: str = ""
    # Changes when the workload's template does.
    template: str = ""
    delay_seconds: int = 10
    since: float = 0.0


class Detour(Record, frozen=True, kw_only=True, gc=False):
    workload: Ref
    generation: int = 0
    mode: str = ""
    nodes: tuple[NodeRecord, ...] = ()
    # Records that have run out, kept to recognise a repeat.
    ended: tuple[NodeRecord, ...] = ()
    backoffs: tuple[Backoff, ...] = ()
    # Revisions of which a pod has started since the failures began.
    proven: tuple[str, ...] = ()
    last_eviction_at: float = 0.0
    conditions: tuple[Condition, ...] = ()

    @property
    def empty(self) -> bool:
        return not (self.nodes or self.ended or self.backoffs)

    def avoided(self, now: float) -> list[NodeRecord]:
        """The records in force, newest first."""
        active = (record for record in self.nodes if record.expires_at > now)
        return sorted(active, key=lambda record: (-record.last_failure_at, record.name))

    def backoff(self, revision: str) -> Backoff | None:
        return next((backoff for backoff in self.backoffs if backoff.revision == revision), None)


def detour_name(workload: Ref) -> str:
    digest = hashlib.sha256("/".join((workload.group, workload.kind, workload.name, workload.uid)).encode())
    stem = re.sub(r"[^a-z0-9]+", "-", f"{workload.kind}-{workload.name}".lower())[:52].strip("-")
    return f"{stem}-{digest.hexdigest()[:10]}"


_TIMES = ("since", "lastFailureAt", "expiresAt")


def _load(entries: list[Json] | None) -> list[Json]:
    return [{k: parse_time(v) if k in _TIMES else v for k, v in entry.items()} for entry in entries or ()]


def _dump(entries: object) -> list[Json]:
    return [
        {k: format_time(v, "milliseconds") if k in _TIMES else v for k, v in entry.items()}
        for entry in msgspec.to_builtins(entries)
    ]


def parse_detour(body: Json) -> Detour:
    status = body.get("status") or {}
    return Detour(
        **identity(body),
        workload=msgspec.convert(body["spec"]["workload"], Ref),
        generation=body["metadata"].get("generation", 0),
        mode=status.get("mode", ""),
        nodes=msgspec.convert(_load(status.get("nodes")), tuple[NodeRecord, ...]),
        ended=msgspec.convert(_load(status.get("ended")), tuple[NodeRecord, ...]),
        backoffs=msgspec.convert(_load(status.get("backoffs")), tuple[Backoff, ...]),
        proven=tuple(status.get("provenRevisions") or ()),
        last_eviction_at=parse_time(status.get("lastEvictionAt")),
        conditions=parse_conditions(status),
    )


def detour_status(detour: Detour) -> Json:
    shown = [record.name for record in detour.nodes]
    status: Json = {
        "mode": detour.mode,
        "summary": ",".join(shown[:3]) + (f" +{len(shown) - 3}" if len(shown) > 3 else ""),
        "nodes": _dump(detour.nodes),
        "ended": _dump(detour.ended),
        "backoffs": _dump(detour.backoffs),
        "provenRevisions": list(detour.proven),
        # Status is no subresource, so that one write stores a first record; each write is a generation.
        "conditions": dump_conditions(detour.conditions, detour.generation + 1),
    }
    # In a merge patch, null removes it.
    status["until"] = format_time(max(record.expires_at for record in detour.nodes)) if detour.nodes else None
    if detour.last_eviction_at:
        status["lastEvictionAt"] = format_time(detour.last_eviction_at, "milliseconds")
    return status


def dump_detour(detour: Detour) -> Json:
    workload = msgspec.to_builtins(detour.workload)
    meta: Json = {"name": detour.name, "namespace": detour.namespace}
    if detour.workload.uid:
        meta["ownerReferences"] = [workload]
    return {
        "apiVersion": names.API_VERSION,
        "kind": "Detour",
        "metadata": meta,
        "spec": {"workload": workload},
        "status": detour_status(detour),
    }
