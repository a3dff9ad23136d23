"""Keeps one table of the Store equal to the cluster, from lists and watch events."""

import asyncio
import time

from sidestep.kube.sources import Source
from sidestep.model.record import Json
from sidestep.model.store import Store
from sidestep.runtime.metrics import LISTINGS, OBJECTS, WATCH_AGE


class Mirror:
    """Follows one resource in one namespace, or in all of them."""

    def __init__(self, source: Source, store: Store, namespace: str = "") -> None:
        self.source = source
        self.namespace = namespace
        self.complete = False
        self.heard_at = time.monotonic()
        self._store = store
        self._table = store.table(source.kind)
        self._seen: set[str] = set()
        self._listed_version = 0
        OBJECTS.labels(source.resource.plural).set_function(lambda: len(self._table))
        WATCH_AGE.labels(source.resource.plural).set_function(lambda: time.monotonic() - self.heard_at)

    def on_page(self, page: Json, *, first: bool) -> None:
        """After the last page, drops what was deleted while nobody was watching."""
        if first:
            self._seen = set()
        for body in page.get("items") or ():
            self._seen.add(body["metadata"]["uid"])
            self.source.put(self._store, body)
        if page["metadata"].get("continue"):
            return
        self._listed_version = int(page["metadata"]["resourceVersion"])
        known = self._table.within(self.namespace) if self.namespace else self._table
        for uid in [r.uid for r in known if r.uid not in self._seen and r.version <= self._listed_version]:
            self._drop(uid)
        self._seen = set()
        self.complete = True
        LISTINGS.labels(self.source.resource.plural).inc()

    def on_event(self, kind: str | None, body: Json) -> None:
        meta = body["metadata"]
        # An event that was still queued during a new listing could bring a deleted object back.
        if int(meta["resourceVersion"]) > self._listed_version:
            # A deletion carries the last state, which may be all that is ever seen of a failure.
            self.source.put(self._store, body)
        if kind == "DELETED":
            self._drop(meta["uid"])

    def _drop(self, uid: str) -> None:
        if self.source.lingers:
            asyncio.get_running_loop().call_later(self.source.lingers, self._table.remove, uid)
        else:
            self._table.remove(uid)
