"""Applies listings and watch events to one table of the Store, and tracks the health of that watch."""

import asyncio
import math
from collections.abc import Iterable

from sidestep.kube.clock import SYSTEM_CLOCK, Clock
from sidestep.kube.sources import Source
from sidestep.model.base.record import Json, Record
from sidestep.model.store.store import Store
from sidestep.runtime.metrics import LISTINGS, OBJECTS, WATCH_AGE

# The server ends every watch after its timeout. Reopening it within these seconds is not a gap.
_REOPENS_WITHIN = 2.0
# After a longer gap etcd may have been restored. A watch from a resourceVersion that the server has not
# reached again would then be silent, with no error.
_RESUMES_WITHIN = 10.0

# By resource, the reflectors of all its watched namespaces, which share one series of each metric.
_siblings: dict[str, list["Reflector"]] = {}


class Reflector:
    """Keeps the Store's copy of one resource current, for one namespace or for all of them.

    It makes no requests: kopf or an Informer reports to it through the `on_` methods.
    """

    def __init__(
        self, source: Source, store: Store, namespace: str = "", *, clock: Clock = SYSTEM_CLOCK
    ) -> None:
        self.source = source
        self.namespace = namespace
        # Whether a listing has ever been applied to its last page.
        self.complete = False
        # Whether the resource is missing or, for an optional source, forbidden.
        self.unserved = False
        # When the server last answered a listing or opened a watch, by `clock.monotonic()`.
        self.heard_at = clock.monotonic()
        self.clock = clock
        self._store = store
        self._table = store.table(source.kind)
        self._lingering: dict[str, asyncio.TimerHandle] = {}

        self._connected_since = 0.0
        self._connected_until = -math.inf
        self._resumable_until = -math.inf

        self._listed_version = 0
        self._newest_version = 0
        # About the listing in progress.
        self._seen: set[str] = set()
        self._deleted_before: frozenset[str] | None = None
        self._restored = False

        plural = source.resource.plural
        siblings = _siblings[plural] = [self, *(m for m in _siblings.get(plural, ()) if m._store is store)]
        LISTINGS.labels(plural)
        OBJECTS.labels(plural).set_function(lambda: len(self._table))
        WATCH_AGE.labels(plural).set_function(lambda: clock.monotonic() - min(m.heard_at for m in siblings))

    @property
    def connected(self) -> bool:
        """Whether the watch is open, or is just being reopened after the server's routine timeout.

        A connection that drops packets silently counts as open until it times out, at most 5 s after
        `--watch-timeout`.
        """
        return self.clock.monotonic() < self._connected_until

    @property
    def connected_since(self) -> float | None:
        """The `clock.monotonic()` since which the watch has had no gap, or None while it is not connected."""
        return self._connected_since if self.connected else None

    @property
    def resumable(self) -> bool:
        """Whether a watch may go on from the last resourceVersion, without a new listing."""
        return self.clock.monotonic() < self._resumable_until

    @property
    def synced(self) -> bool:
        """Whether the operator may start as far as this resource is concerned."""
        return self.complete or (self.source.optional and self.unserved)

    def on_listing(self) -> None:
        """Note that a listing is being requested, so that it will overrule everything known until now."""
        self._connected_until = -math.inf
        self._deleted_before = self._table.recently_deleted()
        self._newest_version = max(self._newest_version, max((r.version for r in self._records()), default=0))

    def on_page(self, page: Json, *, first: bool) -> None:
        """Apply one page of a listing. After the last, drop the objects that were not listed."""
        self.heard_at = self.clock.monotonic()
        version = int(page["metadata"].get("resourceVersion") or 0)
        if first:
            self._seen = set()
            # Only a restore of etcd makes a listing older than what was known before it.
            self._restored = version < self._newest_version
            if self._deleted_before is None:
                self._deleted_before = self._table.recently_deleted()
        for body in page.get("items") or ():
            meta = body["metadata"]
            self._seen.add(meta["uid"])
            if timer := self._lingering.pop(meta["uid"], None):
                timer.cancel()
            self.source.put(self._store, body, force=self._went_back(meta, version))
        if page["metadata"].get("continue"):
            return
        for record in [r for r in self._records() if r.uid not in self._seen]:
            if record.version <= version:
                self._drop(record.uid)
            elif self._restored:  # If we created it since the restore, the watch will bring it back.
                self._drop(record.uid, final=False)
        self._listed_version = self._newest_version = version
        self._seen, self._deleted_before = set(), None
        self._resumable_until = self.clock.monotonic() + _RESUMES_WITHIN
        self.complete = True
        LISTINGS.labels(self.source.resource.plural).inc()

    def on_event(self, kind: str | None, body: Json) -> None:
        """Apply one watch event, whose `kind` is ADDED, MODIFIED or DELETED."""
        meta = body["metadata"]
        version = int(meta["resourceVersion"])
        self._newest_version = max(self._newest_version, version)
        # An event that was still queued during a new listing could bring a deleted object back.
        if version > self._listed_version:
            # A deletion carries the last state, which may be all that is ever seen of a failure.
            self.source.put(self._store, body)
        if kind == "DELETED":
            self._drop(meta["uid"])

    def on_watch_opened(self) -> None:
        self.heard_at = self.clock.monotonic()
        if not self.connected:
            self._connected_since = self.heard_at
        self._connected_until = self._resumable_until = math.inf
        self.unserved = False
        siblings = _siblings[self.source.resource.plural]
        if not any(m.unserved for m in siblings if m._table is self._table):
            self._store.unserved.discard(self.source.kind)

    def on_watch_closed(self, *, failed: bool) -> None:
        """Note that the watch has ended, or could not be opened. A failure counts as a gap at once."""
        now = self.clock.monotonic()
        self._connected_until = min(self._connected_until, -math.inf if failed else now + _REOPENS_WITHIN)
        self._resumable_until = min(self._resumable_until, now + _RESUMES_WITHIN)

    def on_unserved(self, *, missing: bool) -> None:
        """Note that the resource is `missing` (404) or else forbidden (403), until a watch opens again."""
        self.unserved = True
        self._store.unserved.add(self.source.kind)
        if self.source.optional:
            self.heard_at = self.clock.monotonic()
            for uid in [r.uid for r in self._records()] if missing else ():
                self._table.remove(uid)

    def _records(self) -> Iterable[Record]:
        return self._table.within(self.namespace) if self.namespace else self._table

    def _went_back(self, meta: Json, listed_version: int) -> bool:
        """Return whether a restore of etcd has returned this listed object to an earlier state.

        The cluster's resourceVersion may have overtaken its old value since, so each object is checked too.
        """
        if self._restored or meta["uid"] in (self._deleted_before or ()):
            return True
        held = self._table.named(meta.get("namespace", ""), meta.get("name", ""))
        return held is not None and int(meta.get("resourceVersion") or 0) < held.version <= listed_version

    def _drop(self, uid: str, *, final: bool = True) -> None:
        def remove() -> None:
            self._lingering.pop(uid, None)
            self._table.remove(uid, final=final)

        if not self.source.lingers:
            remove()
        elif uid not in self._lingering:
            self._lingering[uid] = self.clock.call_later(self.source.lingers, remove)
