"""Runs kopf's watches, and feeds the Store from them.

Watch events arrive through `kopf.on.event`. Listings are taken from the HTTP session that kopf is given,
and kopf sees them empty. That spares it a task and a memo per object, and it is the only place that
shows when a listing is complete, what a watch gap has deleted, and whether a watch is alive.
"""

import asyncio
import itertools
import logging
import re
import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from typing import Any, cast

import aiohttp
import kopf
import msgspec

from sidestep.kube.client import PAGE_SIZE
from sidestep.kube.resources import Resource
from sidestep.model.record import Json, clip
from sidestep.runtime.manager import Runtime
from sidestep.runtime.mirror import Mirror


class Watches:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        # Set as soon as kopf gives up, which is before `run` ends.
        self.failure: asyncio.Future[BaseException | None] = asyncio.get_running_loop().create_future()
        self._readers: dict[Mirror, asyncio.Task[Any]] = {}
        only = runtime.options.watch_namespace
        self._mirrors = {
            source.resource.path(namespace): Mirror(source, runtime.store, namespace)
            for source in runtime.sources
            for namespace in (only if only and source.resource.namespaced else ("",))
        }

    def stalled(self) -> list[str]:
        """The server ends each watch after the timeout, so a live one has been reopened since."""
        oldest = time.monotonic() - 3 * self._runtime.options.watch_timeout
        return [str(mirror.source.resource) for mirror in self._mirrors.values() if mirror.heard_at < oldest]

    async def run(self, started: Callable[[], None]) -> None:
        """`started` is called once kopf has set its signal handlers.

        When this ends, kopf cancels every task that began after it.
        """
        registry = kopf.OperatorRegistry()
        kopf.on.login(registry=registry)(self._login)
        for source in self._runtime.sources:
            self._subscribe(registry, source.resource)
        earlier = asyncio.all_tasks()
        tasks = await kopf.spawn_tasks(
            registry=registry,
            settings=self._settings(),
            standalone=True,
            clusterwide=not self._runtime.options.watch_namespace,
            namespaces=self._runtime.options.watch_namespace,
            # kopf would look the user up, and a container's user has no entry in /etc/passwd.
            identity=cast(Any, self._runtime.lease.identity),
        )
        for task in tasks:
            task.add_done_callback(self.on_end)
        started()
        await kopf.run_tasks(tasks, ignored=earlier)

    def on_end(self, task: asyncio.Task[object]) -> None:
        """For the task of `run`, and each of kopf's: the first to end gives the cause."""
        if self.failure.done():
            return
        self.failure.set_result(None if task.cancelled() else task.exception())
        if self.failure.result():
            # kopf leaves the other watches running. Cancelled along with all other tasks, as the process
            # exits, they can swallow the cancellation and keep it alive.
            for reader in self._readers.values():
                reader.cancel()

    def _settings(self) -> kopf.OperatorSettings:
        settings = kopf.OperatorSettings()
        settings.posting.enabled = False
        settings.scanning.disabled = True
        # kopf strips its own finalizer from what it watches, and other kopf operators use the default name.
        settings.persistence.finalizer = "sidestep.dev/unused"
        settings.persistence.diffbase_storage = _NoDiffBase()
        settings.persistence.progress_storage = _NoProgress([])
        settings.queueing.idle_timeout = 0.05
        settings.networking.error_backoffs = _KeepTrying()
        settings.networking.connect_timeout = 5
        settings.networking.request_timeout = 60
        settings.watching.chunk_size = PAGE_SIZE
        settings.watching.server_timeout = round(self._runtime.options.watch_timeout)
        settings.watching.inactivity_timeout = self._runtime.options.watch_timeout + 5
        ignored = [f"metadata.namespace!={name}" for name in self._runtime.options.ignore_namespace]
        for source in self._runtime.sources:
            if fields := ",".join(
                filter(None, [source.fields, *(ignored if source.resource.namespaced else ())])
            ):
                settings.watching.field_selectors[source.resource[:3]] = fields
        return settings

    def _subscribe(self, registry: kopf.OperatorRegistry, resource: Resource) -> None:
        mirrors = {m.namespace: m for m in self._mirrors.values() if m.source.resource == resource}

        @kopf.on.event(
            group=resource.group,
            version=resource.version,
            plural=resource.plural,
            id=str(resource),
            registry=registry,
        )
        async def on_event(event: Any, namespace: str | None, **_: Any) -> None:
            (mirrors.get("") or mirrors[namespace or ""]).on_event(event["type"], event["object"])

    async def _login(self, **_: Any) -> kopf.AiohttpSession:
        watches = self

        class Response(aiohttp.ClientResponse):
            async def start(self, connection: Any) -> aiohttp.ClientResponse:
                await super().start(connection)
                if connection.closed and not self.content.is_eof():
                    # Reading on would raise a RuntimeError, which stops kopf.
                    raise aiohttp.ClientConnectionError("closed as the answer began")
                watches._on_headers(self)
                return self

            async def json(self, **_: Any) -> Any:
                return await watches._on_body(self)

        credentials = self._runtime.client.credentials
        # kopf closes the session before it logs in again, so each login makes a new one.
        return kopf.AiohttpSession(server=credentials.server, aiohttp_session=credentials.session(Response))

    def _mirror(self, response: aiohttp.ClientResponse) -> Mirror | None:
        path = response.url.path
        return self._mirrors.get(path[max(path.rfind("/api/"), path.rfind("/apis/")) :])

    def _on_headers(self, response: aiohttp.ClientResponse) -> None:
        mirror = self._mirror(response)
        if mirror and (task := asyncio.current_task()):
            self._readers[mirror] = task
        if response.status == 401:
            self._runtime.client.credentials.refused()
            # kopf would cut every watch and log in again without a pause; on this error it backs off.
            raise aiohttp.ClientConnectionError("the cluster does not accept these credentials")
        if not mirror:
            return
        if response.status == 200:
            mirror.heard_at = time.monotonic()
            self._runtime.store.unserved.discard(mirror.source.kind)
            if "watch" in response.url.query:
                response.content = cast(Any, WatchStream(response.content, str(mirror.source.resource)))
        elif response.status == 410 and "continue" in response.url.query:
            # kopf would stop on the 410; on this error it lists again.
            raise aiohttp.ClientPayloadError("the listing expired")
        elif response.status == 404:
            self._runtime.store.unserved.add(mirror.source.kind)
            # kopf would stop on this too, but a CRD that was deleted is often applied again at once.
            raise aiohttp.ClientConnectionError(
                f"{mirror.source.resource} is not served; is its CRD missing?"
            )

    async def _on_body(self, response: aiohttp.ClientResponse) -> Any:
        try:
            body: Json = msgspec.json.decode(await response.read())
        except msgspec.DecodeError:
            raise aiohttp.ContentTypeError(response.request_info, ()) from None
        mirror = self._mirror(response)
        if not mirror or response.status != 200:
            return body
        await asyncio.sleep(0)
        mirror.on_page(body, first="continue" not in response.url.query)
        if all(mirror.complete for mirror in self._mirrors.values()):
            self._runtime.synced.set()
        return {"metadata": body["metadata"], "items": []}


class _KeepTrying(Iterable[float]):
    """kopf stops once its back-offs run out, but an API server that is away will come back."""

    def __iter__(self) -> Iterator[float]:
        return itertools.chain((0.2, 0.5, 1, 1, 1, 2, 2), itertools.repeat(3))


class _NoDiffBase(kopf.DiffBaseStorage):
    """The stock storages deep-copy every body, for handlers that Sidestep does not have."""

    def build(self, **_: Any) -> kopf.BodyEssence:
        return {}

    def fetch(self, **_: Any) -> None:
        return None

    def store(self, **_: Any) -> None:
        return None


class _NoProgress(kopf.MultiProgressStorage):
    def clear(self, *, essence: kopf.BodyEssence) -> kopf.BodyEssence:
        return essence


log = logging.getLogger(__name__)

_ERROR = re.compile(rb'\n(\{"type":"ERROR".*)')
_EXPIRED = b'"code":410'
# The one error on which kopf lists again.
_LIST_AGAIN = b'{"type":"ERROR","object":{"code":410}}\n'


class WatchStream:
    """Stands in for a response's `content`."""

    def __init__(self, content: aiohttp.StreamReader, what: str, pause: float = 1) -> None:
        self._content = content
        self._what = what
        self._pause = pause

    def __getattr__(self, name: str) -> Any:
        return getattr(self._content, name)

    async def iter_chunked(self, size: int) -> AsyncIterator[bytes]:
        """Whole lines only: an event that was cut short is sent again when the watch resumes."""
        rest = b""
        async for chunk in self._content.iter_chunked(size):
            whole, end, rest = (rest + chunk).rpartition(b"\n")
            error = _ERROR.search(b"\n" + whole)
            if error and _EXPIRED not in error[1]:
                yield whole[: error.start()]
                cause = clip(error[1].decode(errors="replace"), 1024)
                log.warning("Listing %s again, since its watch failed: %s", self._what, cause)
                await asyncio.sleep(self._pause)
                yield _LIST_AGAIN
                return
            yield whole + end
