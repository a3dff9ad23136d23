"""Follows ownerReferences upwards, such as from a pod to its ReplicaSet and Deployment."""

import asyncio

from cachetools import LRUCache, TTLCache

from sidestep.kube.client import ApiError, Client
from sidestep.kube.resources import Resource
from sidestep.model.base.record import Ref
from sidestep.model.pods.owner import Chain, Owner, needs_body, owners_whose_annotations_count, parse_owner

# Half of the 10 s within which a changed annotation must take effect.
FRESH = 5.0
# For callers that only need to know who owns what, which hardly ever changes.
ANY_AGE = 600.0
MAX_DEPTH = 8

_Key = tuple[str, Ref]


class Owners:
    """Reads owners on demand and caches them, since they can be of any kind and are not watched."""

    def __init__(self, client: Client) -> None:
        self._clock = client.clock
        self._client = client
        self._known: TTLCache[_Key, tuple[float, Owner]] = TTLCache(
            maxsize=50_000, ttl=ANY_AGE, timer=self._clock.monotonic
        )
        self._reading: dict[_Key, asyncio.Task[Owner]] = {}
        # By API version and kind. Discovery would otherwise put a request before most reads.
        self._resources: LRUCache[tuple[str, str], Resource] = LRUCache(256)

    async def chain(self, namespace: str, controller: Ref | None, *, max_age: float = FRESH) -> Chain:
        """Return `controller` and the controllers above it, nearest first.

        An owner that is gone or forbidden ends the chain. Any other failure raises ApiError.
        """
        owners: list[Owner] = []
        while controller and len(owners) < MAX_DEPTH and all(o.ref != controller for o in owners):
            if not (owner := self._cached((namespace, controller), max_age)):
                self._read_ahead((namespace, controller), max_age)
                owner = await self.owner(namespace, controller, max_age=max_age)
            owners.append(owner)
            controller = owner.controller
        return tuple(owners)

    async def owner(self, namespace: str, ref: Ref, *, max_age: float = FRESH) -> Owner:
        """Return one owner, from the cache if it was read within `max_age` seconds."""
        if not max_age:
            return await self._read(namespace, ref)
        key = (namespace, ref)
        # A webhook that runs out of time must not cancel the read for the others.
        return self._cached(key, max_age) or await asyncio.shield(self._shared_read(key))

    def _cached(self, key: _Key, max_age: float) -> Owner | None:
        if known := self._known.get(key):
            read_at, owner = known
            if self._clock.monotonic() - read_at < (
                max_age if owners_whose_annotations_count((owner,)) else max_age * 12
            ):
                return owner
        return None

    def _read_ahead(self, key: _Key, max_age: float) -> None:
        """Start reading the controller that this owner had last time, since that hardly ever changes."""
        known = self._known.get(key)
        above = known[1].controller if known and max_age else None
        if above and not self._cached((key[0], above), max_age):
            self._shared_read((key[0], above))

    def _shared_read(self, key: _Key) -> asyncio.Task[Owner]:
        if key not in self._reading:
            task = self._reading[key] = asyncio.create_task(self._read(*key))
            task.add_done_callback(lambda done: self._finish(key, done))
        return self._reading[key]

    def _finish(self, key: _Key, task: asyncio.Task[Owner]) -> None:
        del self._reading[key]
        if not task.cancelled():
            task.exception()  # Its callers report it, if any are left.

    async def _read(self, namespace: str, ref: Ref) -> Owner:
        started, body, resource, forbidden = self._clock.monotonic(), None, None, ""
        kind = (ref.api_version, ref.kind)
        try:
            if resource := self._resources.get(kind) or await self._client.find(*kind):
                body = await self._client.get(
                    resource, namespace, ref.name, metadata_only=not needs_body(ref)
                )
        except ApiError as error:
            if error.status not in (400, 403, 405):
                raise
            if resource and error.status == 403:
                forbidden = resource.plural
        if resource and body:
            self._resources[kind] = resource
        else:
            self._resources.pop(kind, None)  # Its CRD may have changed.
        same = body is not None and body["metadata"].get("uid") == ref.uid
        owner = (
            parse_owner(ref, body) if body and same else Owner(ref=ref, readable=False, forbidden=forbidden)
        )
        self._known[namespace, ref] = (started, owner)
        return owner
