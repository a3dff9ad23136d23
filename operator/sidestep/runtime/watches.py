"""Runs all watches: kopf's for the resources that have a kopf handler, and an Informer for each other one.

kopf calls its handlers for watch events, but its listings are taken from the HTTP session that it is
given, and it sees them empty. That spares it a task and a memo per object, and only the session shows when
a listing is complete, what was deleted during a gap, and whether a watch is connected. The session and
WatchStream also turn the answers on which kopf would stop into ones on which it tries again.
"""

import asyncio
import io
import logging
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any, Protocol, cast
from urllib.parse import unquote, urlsplit

import aiohttp
import kopf
import msgspec

from sidestep.kube.client import PAGE_SIZE
from sidestep.kube.clock import SYSTEM_CLOCK, Clock
from sidestep.kube.sources import Source
from sidestep.model.base.record import Json, clip
from sidestep.runtime.annotations import AnnotationReader
from sidestep.runtime.feed import Feed
from sidestep.runtime.informer import Backoff, Informer
from sidestep.runtime.manager import (
    HasClient,
    HasClock,
    HasLease,
    HasOptions,
    HasReflectors,
    HasStore,
    HasSynced,
)
from sidestep.runtime.pacing import ReadSpacing
from sidestep.runtime.reflector import Reflector

log = logging.getLogger(__name__)

_ERROR = b'{"type":"ERROR"'
_EXPIRED = b'"code":410'
# The one error on which kopf lists again.
_LIST_AGAIN = b'{"type":"ERROR","object":{"code":410}}\n'

# Registers kopf handlers for some of the reflectors, and returns a Feed for each of those.
Subscribe = Callable[[kopf.OperatorRegistry, Sequence[Reflector]], Sequence[Feed]]


class _Runtime(HasOptions, HasClient, HasStore, HasLease, HasClock, HasSynced, HasReflectors, Protocol):
    sources: list[Source]


class Watches:
    """Makes a Reflector for each source and watched namespace, feeds them, and sets `runtime.synced`."""

    def __init__(self, runtime: _Runtime, *, subscribe: Subscribe) -> None:
        self._runtime = runtime
        # Set as soon as kopf or an Informer gives up, which is before `run` ends.
        self.failure: asyncio.Future[BaseException | None] = asyncio.get_running_loop().create_future()
        self._readers: dict[Reflector, asyncio.Task[Any]] = {}
        self._streams: dict[Reflector, object] = {}
        only = runtime.options.watch_namespace
        runtime.reflectors[:] = [
            Reflector(source, runtime.store, namespace, clock=runtime.clock)
            for source in runtime.sources
            for namespace in (dict.fromkeys(only) if only and source.resource.namespaced else ("",))
        ]
        self._annotations = AnnotationReader(
            runtime.client, runtime.store, runtime.reflectors, fields=self._fields, on_done=self._check_synced
        )
        self._registry = kopf.OperatorRegistry()
        kopf.on.login(registry=self._registry)(self._login)
        # A proxy such as Rancher's serves the API under a path of its own.
        prefix = urlsplit(runtime.client.credentials.server).path.rstrip("/")
        self._feeds = {feed.reflector: feed for feed in subscribe(self._registry, runtime.reflectors)}
        self._through_kopf = {
            unquote(prefix + reflector.source.resource.path(reflector.namespace)): reflector
            for reflector in self._feeds
        }

    def stalled(self) -> list[str]:
        """Return the resources whose watch has not been reopened for three watch timeouts.

        The server ends each watch after one timeout, so a working watch is never that old.
        """
        oldest = self._runtime.clock.monotonic() - 3 * self._runtime.options.watch_timeout
        return [
            str(reflector.source.resource)
            for reflector in self._runtime.reflectors
            if reflector.heard_at < oldest
        ]

    async def run(self, started: Callable[[], None]) -> None:
        """Watch until cancelled. `started` is called once kopf has set its signal handlers.

        When this ends, kopf cancels every task that began after it.
        """
        informers = [
            asyncio.create_task(self._informer(reflector).run())
            for reflector in self._runtime.reflectors
            if reflector not in self._through_kopf.values()
        ]
        informers.append(asyncio.create_task(self._annotations.run()))
        for task in informers:
            task.add_done_callback(self.on_end)
        try:
            await self._run_kopf(started)
        finally:
            for task in informers:
                task.cancel()
            await asyncio.gather(*informers, return_exceptions=True)

    def _informer(self, reflector: Reflector) -> Informer:
        return Informer(
            self._runtime.client,
            reflector,
            fields=self._fields(reflector.source),
            timeout=self._runtime.options.watch_timeout,
            on_progress=self._check_synced,
        )

    def _fields(self, source: Source) -> str:
        """Return the source's field selector, extended to leave out the ignored namespaces."""
        ignored = self._runtime.options.ignore_namespace if source.resource.namespaced else ()
        return ",".join(filter(None, [source.fields, *(f"metadata.namespace!={name}" for name in ignored)]))

    def _check_synced(self) -> None:
        if self._annotations.current and all(reflector.synced for reflector in self._runtime.reflectors):
            self._runtime.synced.set()

    async def _run_kopf(self, started: Callable[[], None]) -> None:
        earlier = asyncio.all_tasks()
        tasks = await kopf.spawn_tasks(
            registry=self._registry,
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
        """Record in `failure` why the first of the watch tasks ended. It is their done callback."""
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
        settings.networking.error_backoffs = Backoff()  # kopf stops if its back-offs run out.
        settings.networking.connect_timeout = 5
        settings.networking.request_timeout = 60
        # A streamed listing would arrive as watch events, and bypass `_on_body`.
        settings.watching.initial_streaming = False
        settings.watching.chunk_size = PAGE_SIZE
        settings.watching.server_timeout = round(self._runtime.options.watch_timeout)
        settings.watching.inactivity_timeout = self._runtime.options.watch_timeout + 5
        for reflector in self._through_kopf.values():
            if fields := self._fields(reflector.source):
                settings.watching.field_selectors[reflector.source.resource[:3]] = fields
        return settings

    async def _login(self, **_: Any) -> kopf.AiohttpSession:
        """Give kopf an HTTP session whose responses pass through this class first."""
        watches = self

        class Response(aiohttp.ClientResponse):
            async def start(self, connection: Any) -> aiohttp.ClientResponse:
                resumable = watches._on_request(self)
                await super().start(connection)
                if connection.closed and not self.content.is_eof():
                    # Reading on would raise a RuntimeError, which stops kopf.
                    raise aiohttp.ClientConnectionError("closed as the answer began")
                watches._on_headers(self, resumable)
                return self

            async def json(self, **_: Any) -> Any:
                return await watches._on_body(self)

        credentials = self._runtime.client.credentials
        # kopf closes the session before it logs in again, so each login makes a new one.
        return kopf.AiohttpSession(server=credentials.server, aiohttp_session=credentials.session(Response))

    def _reflector(self, response: aiohttp.ClientResponse) -> Reflector | None:
        return self._through_kopf.get(response.url.path)

    def _on_request(self, response: aiohttp.ClientResponse) -> bool:
        """Note the start of a listing. Return whether a watch may resume, however slow its answer is."""
        reflector, query = self._reflector(response), response.url.query
        if reflector and "watch" not in query and "continue" not in query:
            reflector.on_listing()
        return bool(reflector and reflector.resumable)

    def _on_headers(self, response: aiohttp.ClientResponse, resumable: bool) -> None:
        reflector = self._reflector(response)
        if reflector and (task := asyncio.current_task()):
            self._readers[reflector] = task
        if reflector and response.status != 200:
            reflector.on_watch_closed(failed=True)
        if response.status == 401:
            self._runtime.client.credentials.refused()
            # kopf would cut every watch and log in again without a pause; on this error it backs off.
            raise aiohttp.ClientConnectionError("the cluster does not accept these credentials")
        if not reflector:
            return
        if response.status == 200 and "watch" in response.url.query:
            response.content = cast(Any, self._stream(reflector, response, resumable))
        elif response.status == 410 and "continue" in response.url.query:
            # kopf would stop on the 410; on this error it lists again.
            raise aiohttp.ClientPayloadError("the listing expired")

    def _stream(
        self, reflector: Reflector, response: aiohttp.ClientResponse, resumable: bool
    ) -> "WatchStream":
        def on_end(failed: bool) -> None:
            # A stream that kopf abandons ends only when it is collected, perhaps after the next has opened.
            if self._streams.get(reflector) is on_end:
                reflector.on_watch_closed(failed=failed)

        self._streams[reflector] = on_end
        if resumable:
            reflector.on_watch_opened()
        return WatchStream(
            response.content,
            self._feeds[reflector],
            clock=self._runtime.clock,
            expired=not resumable,
            on_end=on_end,
            transport=response.connection.transport if response.connection else None,
        )

    async def _on_body(self, response: aiohttp.ClientResponse) -> Any:
        try:
            body: Json = msgspec.json.decode(await response.read())
        except msgspec.DecodeError:
            raise aiohttp.ContentTypeError(response.request_info, ()) from None
        reflector = self._reflector(response)
        if not reflector or response.status != 200:
            return body
        await asyncio.sleep(0)
        reflector.on_page(body, first="continue" not in response.url.query)
        self._check_synced()
        return {"metadata": body["metadata"], "items": []}


class _NoDiffBase(kopf.DiffBaseStorage):
    """Stores nothing. kopf's own storages deep-copy every body, for handlers that Sidestep does not have."""

    def build(self, **_: Any) -> kopf.BodyEssence:
        return {}

    def fetch(self, **_: Any) -> None:
        return None

    def store(self, **_: Any) -> None:
        return None


class _NoProgress(kopf.MultiProgressStorage):
    """Stores nothing either, for the same reason."""

    def clear(self, *, essence: kopf.BodyEssence) -> kopf.BodyEssence:
        return essence


def _split(data: bytes) -> tuple[list[bytes], bytes, bytes]:
    """Return the whole lines before the first ERROR event, that event if any, and an unfinished line."""
    events: list[bytes] = []
    for line in io.BytesIO(data):  # This finds line ends several times faster than `bytes.split`.
        if not line.endswith(b"\n"):
            return events, b"", line
        if line.startswith(_ERROR):
            return events, line[:-1], b""
        events.append(line[:-1])
    return events, b"", b""


class WatchStream:
    """Wraps the body of one of kopf's watches, so that any error in it makes kopf list again and not stop.

    With `expired` it makes kopf list again at once. `on_end` is told whether the watch ended in a failure.
    `feed` takes the events, and says what kopf gets in their place.
    """

    def __init__(
        self,
        content: aiohttp.StreamReader,
        feed: Feed,
        pause: float = 1,
        *,
        clock: Clock = SYSTEM_CLOCK,
        expired: bool = False,
        on_end: Callable[[bool], None] = lambda failed: None,
        transport: asyncio.Transport | None = None,
    ) -> None:
        self._spacing = ReadSpacing(transport)
        self._feed = feed
        self._clock = clock
        self._expired = expired
        self._on_end = on_end
        self._content = content
        self._pause = pause

    def __getattr__(self, name: str) -> Any:
        return getattr(self._content, name)

    async def iter_chunked(self, size: int) -> AsyncIterator[bytes]:
        """Yield whole lines only: an event that was cut short is sent again when the watch resumes."""
        if self._expired:
            yield _LIST_AGAIN
            return
        rest, failed, feed = b"", True, self._feed
        try:
            feed.on_watch_opened()
            async for chunk in self._content.iter_chunked(size):
                events, error, rest = _split(rest + chunk)
                async for line in feed.take(events):
                    yield line
                if error:
                    yield await self._on_error(error)
                    return
                await self._spacing.after(len(chunk))
            failed = False
        except (aiohttp.ClientError, TimeoutError):
            self._on_end(True)
            yield feed.bookmark()
            raise
        finally:
            self._on_end(failed)
        yield feed.bookmark()

    async def _on_error(self, line: bytes) -> bytes:
        """Return the line that stands for an ERROR event."""
        self._on_end(True)
        if _EXPIRED in line:
            return line + b"\n"
        what, cause = self._feed.reflector.source.resource, clip(line.decode(errors="replace"), 1024)
        log.warning("Listing %s again, since its watch failed: %s", what, cause)
        await self._clock.sleep(self._pause)
        return _LIST_AGAIN
