"""The expiring per-workload cache that the webhook steers from: a projection of the Detours."""

import math
from collections.abc import Callable, Mapping

from cachetools import LRUCache, TLRUCache
from msgspec.structs import replace

from sidestep.model.detour import Detour, detour_name
from sidestep.model.record import Ref
from sidestep.model.store import Store
from sidestep.steering.core.gates import LIFETIME

Key = tuple[str, Ref]


def _in_force_until(key: Key, detour: Detour, now: float) -> float:
    ends = [*(record.expires_at for record in detour.nodes), *(b.since + LIFETIME for b in detour.backoffs)]
    return max(ends, default=now)


class DetourCache:
    """On the leader a new record is in force at once, as a draft, before it has been stored."""

    def __init__(self, store: Store, clock: Callable[[], float]) -> None:
        self._store = store
        self._clock = clock
        # A full cache would drop live entries; the number of Detours is the real bound.
        self._in_force: TLRUCache[Key, Detour] = TLRUCache(math.inf, _in_force_until, timer=clock)
        self._drafts: dict[str, dict[Ref, Detour]] = {}
        self._stored_at: dict[Key, dict[str, float]] = {}
        self._cleared_at: LRUCache[Key, float] = LRUCache(10_000)
        self._forgot_at: LRUCache[Key, float] = LRUCache(10_000)
        store.detours.listen(self._stored)

    def concerns(self, namespace: str) -> bool:
        return bool(self._store.detours.within(namespace)) or namespace in self._drafts

    def in_force(self, key: Key) -> Detour | None:
        return self._in_force.get(key)

    def stored(self, key: Key) -> Detour | None:
        return self._store.detours.named(key[0], detour_name(key[1]))

    def latest(self, key: Key) -> Detour:
        namespace, workload = key
        draft = self._drafts.get(namespace, {}).get(workload)
        return (
            draft
            or self.stored(key)
            or Detour(namespace=namespace, name=detour_name(workload), workload=workload)
        )

    def stored_at(self, key: Key) -> Mapping[str, float]:
        return self._stored_at.get(key, {})

    def cleared_at(self, key: Key) -> float:
        """When a record was last taken away before its time, or the whole Detour was."""
        return self._cleared_at.get(key, 0.0)

    def forgot_at(self, key: Key) -> float:
        """When any record last went, an ended one too."""
        return self._forgot_at.get(key, 0.0)

    def draft(self, detour: Detour) -> None:
        self._drafts.setdefault(detour.namespace, {})[detour.workload] = detour
        self._project((detour.namespace, detour.workload), detour)

    def discard(self, key: Key) -> None:
        drafts = self._drafts.get(key[0], {})
        drafts.pop(key[1], None)
        if not drafts:
            self._drafts.pop(key[0], None)
        self._project(key, self.stored(key))

    def discard_all(self) -> None:
        for key in [
            (namespace, workload) for namespace, drafts in self._drafts.items() for workload in drafts
        ]:
            self.discard(key)

    def _project(self, key: Key, detour: Detour | None) -> None:
        self._in_force.pop(key, None)
        if detour:
            self._in_force[key] = detour

    def _stored(self, old: Detour | None, new: Detour | None) -> None:
        detour = new or old
        if detour is None:
            return
        key, now = (detour.namespace, detour.workload), self._clock()
        kept = {record.name for record in (*new.nodes, *new.ended)} if new else set()
        if old and any(record.name not in kept for record in old.nodes):
            self._cleared_at[key] = now
        if old and any(record.name not in kept for record in (*old.nodes, *old.ended)):
            self._forgot_at[key] = now
        seen = self._stored_at.pop(key, {})
        if new and new.nodes:
            self._stored_at[key] = {record.name: seen.get(record.name, now) for record in new.nodes}
        self.discard(key)  # What is stored wins over a draft, so that clearing always works.


def content(detour: Detour) -> Detour:
    """What is remembered, apart from how it is stored."""
    return replace(detour, uid="", version=0, generation=0)


def outline(detour: Detour) -> object:
    """What other replicas steer by. A change to anything else can wait a moment to be stored."""
    return [(r.name, r.since) for r in detour.nodes], detour.backoffs, detour.proven, detour.last_eviction_at
