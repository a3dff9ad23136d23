"""The eviction rate limit, shared fairly between namespaces."""

import asyncio
import logging
import secrets
import time
from collections import deque
from collections.abc import Awaitable, Callable
from typing import TypeVar

from cachetools import TTLCache

from sidestep.kube.client import ApiError, Client, preconditions
from sidestep.kube.lease import Lease
from sidestep.kube.resources import EVENTS, PODS, Resource
from sidestep.model.errors import SidestepError
from sidestep.model.modes import Mode
from sidestep.model.pod import Pod
from sidestep.model.record import Json, Record, Ref, clip, printable
from sidestep.model.store import Store
from sidestep.model.times import format_time
from sidestep.runtime.metrics import WRITES

WINDOW = 60.0
# A namespace that has not asked again for this long has given up its place.
PATIENCE = 5.0


class EvictionLimiter:
    """At most `limit` grants in any minute. Those refused queue up, and a grant sends one to the back."""

    def __init__(self) -> None:
        self._granted: deque[float] = deque()
        self._waiting: dict[str, float] = {}

    def take(self, namespace: str, limit: int, now: float) -> bool:
        while self._granted and self._granted[0] <= now - WINDOW:
            self._granted.popleft()
        self._waiting = {name: asked for name, asked in self._waiting.items() if asked > now - PATIENCE}
        self._waiting[namespace] = now
        if list(self._waiting).index(namespace) >= limit - len(self._granted):
            return False
        del self._waiting[namespace]
        self._granted.append(now)
        return True


log = logging.getLogger(__name__)

T = TypeVar("T")
_EVENT_REPEATS_AFTER = 1800


class WriteSkipped(SidestepError):
    """The write was not sent: this replica does not lead, or the mode has been lowered meanwhile."""


class Writer:
    def __init__(self, client: Client, lease: Lease, store: Store) -> None:
        self._client = client
        self._lease = lease
        self._store = store
        self._turns = EvictionLimiter()
        self._said: TTLCache[int, bool] = TTLCache(maxsize=20_000, ttl=_EVENT_REPEATS_AFTER)
        self._events: asyncio.Queue[Json] = asyncio.Queue(maxsize=1000)

    async def create(self, resource: Resource, body: Json, *, any_replica: bool = False) -> Json:
        return await self._write(resource, "create", lambda: self._client.create(resource, body), any_replica)

    async def replace(
        self,
        resource: Resource,
        body: Json,
        subresource: str = "",
        *,
        enforcing: bool = False,
        any_replica: bool = False,
    ) -> Json:
        """`enforcing` marks a change to a user's object, which Observe and a pause forbid."""
        self._check_mode(enforcing)
        return await self._write(
            resource, "update", lambda: self._client.replace(resource, body, subresource), any_replica
        )

    async def patch(
        self,
        resource: Resource,
        namespace: str,
        name: str,
        patch: Json | list[Json],
        subresource: str = "",
        *,
        enforcing: bool = False,
    ) -> Json:
        self._check_mode(enforcing)
        return await self._write(
            resource, "patch", lambda: self._client.patch(resource, namespace, name, patch, subresource)
        )

    async def delete(self, resource: Resource, record: Record, *, any_replica: bool = False) -> bool:
        options = {"preconditions": preconditions(record)}
        return await self._write(
            resource,
            "delete",
            lambda: self._client.delete(resource, record.namespace, record.name, options),
            any_replica,
        )

    async def evict(self, pod: Pod) -> bool:
        """Evicts the pod only as it was when judged. False if its namespace must wait for its turn."""
        self._check_mode(enforcing=True)
        if not self._turns.take(pod.namespace, self._store.defaults.evictions_per_minute, time.monotonic()):
            return False
        eviction = {
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": {"name": pod.name, "namespace": pod.namespace},
            "deleteOptions": {"preconditions": preconditions(pod)},
        }
        path = PODS.path(pod.namespace, pod.name, "eviction")
        await self._write(PODS, "evict", lambda: self._client.request("POST", path, eviction))
        return True

    def event(self, about: Ref, namespace: str, reason: str, message: str, *, warning: bool = False) -> None:
        """Posts in the background, and drops a repeat within half an hour. Followers post nothing."""
        key = hash((namespace, about, reason, message))
        if not self._lease.held or key in self._said or self._events.full():
            return
        self._said[key] = True
        message, now = clip(printable(message), 1000), format_time(time.time())
        log.info("%s %s: %s", f"{namespace}/{about}".lstrip("/"), reason, message)
        involved = {"apiVersion": about.api_version, "kind": about.kind, "name": about.name, "uid": about.uid}
        self._events.put_nowait(
            {
                "metadata": {
                    "name": f"sidestep.{secrets.token_hex(10)}",
                    "namespace": namespace or "default",
                },
                "involvedObject": {**involved, "namespace": namespace},
                "type": "Warning" if warning else "Normal",
                "reason": reason,
                "message": message,
                "source": {"component": "sidestep"},
                "reportingComponent": "sidestep.dev/operator",
                "firstTimestamp": now,
                "lastTimestamp": now,
                "count": 1,
            }
        )

    async def post_events(self) -> None:
        while True:
            try:
                await self.create(EVENTS, await self._events.get())
            except SidestepError as error:
                log.debug("An event was not posted: %s", error)

    def _check_mode(self, enforcing: bool) -> None:
        mode, limit = self._store.ceiling(time.time())
        if enforcing and mode < Mode.ENFORCE:
            raise WriteSkipped(f"{limit} allows no changes")

    async def _write(
        self, resource: Resource, verb: str, call: Callable[[], Awaitable[T]], any_replica: bool = False
    ) -> T:
        if not (any_replica or self._lease.held):
            raise WriteSkipped("this replica does not hold the Lease")
        try:
            answer = await call()
        except ApiError as error:
            WRITES.labels(resource.plural, verb, "conflict" if error.overtaken else "error").inc()
            raise
        WRITES.labels(resource.plural, verb, "ok").inc()
        return answer
