"""`--watch`: follows resources by list and watch, and prints each row when it appears, changes or goes."""

import asyncio
from collections.abc import Awaitable, Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

import click

from sidestep.cli.output import print_data, say
from sidestep.kube.client import ApiError, Client, selector_error
from sidestep.kube.follow import Cursor
from sidestep.kube.pause import NAME as PAUSE_LEASE
from sidestep.kube.pause import paused_until
from sidestep.kube.resources import LEASES, Resource
from sidestep.kube.sources import Source
from sidestep.model.base.errors import SidestepError
from sidestep.model.base.record import Json, printable
from sidestep.model.store.store import Store

T = TypeVar("T")

_RETRY_DELAYS = (0.5, 1, 2, 3, 5)
# Changes that arrive within this time are printed together.
_SETTLE = 0.1
# Records and overrides end by the clock, with no event. Looking at them takes no request.
_RECHECK = 1.0


def flags(function: Callable[..., T]) -> Callable[..., T]:
    """Add --watch and --output-watch-events."""
    watch = click.option(
        "-w",
        "--watch",
        is_flag=True,
        help="After listing, print each change: a row, or in JSON and YAML a document.",
    )
    events = click.option(
        "--output-watch-events", is_flag=True, help="With --watch, mark each row ADDED, MODIFIED or DELETED."
    )
    return watch(events(function))


def check_flags(*, watch: bool, events: bool) -> None:
    if events and not watch:
        raise click.UsageError("--output-watch-events needs --watch")


@dataclass(kw_only=True)
class Feed(Cursor):
    """One resource to follow, and what to do with its objects."""

    put: Callable[[Json], object] = lambda body: None
    remove: Callable[[str], object] = lambda uid: None
    # Awaited after each listing and each event.
    then: Callable[[], Awaitable[None]] | None = None
    # The command goes on without it if it is forbidden or not served at the start.
    optional: bool = False
    uids: set[str] = field(default_factory=set, init=False)


def feed_of(source: Source, store: Store, *, optional: bool = False) -> Feed:
    """Return a Feed that keeps one table of the Store current."""
    return Feed(
        resource=source.resource,
        put=lambda body: source.put(store, body, force=True),
        remove=store.table(source.kind).remove,
        optional=optional,
    )


def pause_feed(client: Client, own_namespace: str, store: Store) -> Feed:
    """Return a Feed that keeps the Store's pause current."""

    async def read() -> None:
        store.paused_until = await paused_until(client, own_namespace)

    fields = f"metadata.name={PAUSE_LEASE}"
    return Feed(resource=LEASES, namespace=own_namespace, fields=fields, then=read, optional=True)


class Line(NamedTuple):
    """One row of a watched table."""

    # The row is printed again when this changes. It leaves out ages and countdowns.
    state: object
    cells: Sequence[str]
    # What `-o json` and `-o yaml` print.
    item: Json
    # What the table shows once the row has gone.
    last_cells: Sequence[str]


class Printer:
    """Prints the header once, and then only the rows that differ from those last given."""

    def __init__(self, headers: Sequence[str], output: str, *, events: bool = False) -> None:
        self._headers = ["EVENT", *headers] if events else list(headers)
        self._output, self._events = output, events
        self._lines: Mapping[Hashable, Line] = {}
        self._widths: list[int] = []

    def show(self, lines: Mapping[Hashable, Line]) -> None:
        before, self._lines = self._lines, lines
        changes = [("DELETED", line) for key, line in before.items() if key not in lines]
        changes += [
            ("MODIFIED" if key in before else "ADDED", line)
            for key, line in lines.items()
            if key not in before or before[key].state != line.state
        ]
        if self._output in ("json", "yaml"):
            for event, line in changes:
                if self._output == "yaml":
                    click.echo("---")
                print_data({"type": event, "object": line.item} if self._events else line.item, self._output)
        elif changes:
            rows = [
                [
                    *[event] * self._events,
                    *map(printable, line.last_cells if event == "DELETED" else line.cells),
                ]
                for event, line in changes
            ]
            self._print(rows if self._widths else [self._headers, *rows])

    def _print(self, rows: list[list[str]]) -> None:
        """Print aligned rows. As in kubectl, a column only ever grows."""
        least = self._widths or [len("MODIFIED") * self._events, *[0] * (len(self._headers) - 1)]
        self._widths = [max(width, *map(len, cells)) for width, *cells in zip(least, *rows, strict=True)]
        for row in rows:
            click.echo("  ".join(map(str.ljust, row, self._widths)).rstrip())


class Watcher:
    """Keeps Feeds current through lost connections and expired resourceVersions."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._feeds: list[Feed] = []
        self._changed = asyncio.Event()
        self._lost: set[Resource] = set()

    async def add(self, feed: Feed) -> bool:
        """List the Feed for the first time. Return False if it is optional and cannot be listed."""
        try:
            await self._list(feed)
        except ApiError as error:
            if feed.optional and error.status in (403, 404):
                return False
            raise selector_error(feed.labels, error) from None
        self._feeds.append(feed)
        return True

    async def run(self, show: Callable[[], None]) -> None:
        """Call `show` now, after each change and every second, until cancelled."""
        tasks = [asyncio.create_task(job) for job in (self._show(show), *map(self._follow, self._feeds))]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _show(self, show: Callable[[], None]) -> None:
        while True:
            self._changed.clear()
            show()
            timer = self._client.clock.call_later(_RECHECK, self._changed.set)
            await self._changed.wait()
            timer.cancel()
            await self._client.clock.sleep(_SETTLE)

    async def _follow(self, feed: Feed) -> None:
        opened, failures = False, 0
        while True:
            try:
                if not feed.version:
                    await self._list(feed)
                async with feed.follow(self._client) as changes:
                    opened = True
                    self._found(feed)
                    async for kind, body in changes:
                        await self._apply(feed, kind, body)
                        failures = 0
            except SidestepError as error:
                status = error.status if isinstance(error, ApiError) else 0
                # Later on, a 403 or a 404 may come from an API server that is still starting.
                if status == 403 and not opened:
                    if not feed.optional:
                        raise
                    say(f"Changes to {feed.resource} are not followed: {error}", err=True)
                    return
                if status != 410:
                    self._lose(feed, error)
                await self._client.clock.sleep(_RETRY_DELAYS[min(failures, len(_RETRY_DELAYS) - 1)])
                failures += 1
            else:
                failures = 0
                await self._client.clock.sleep(_RETRY_DELAYS[0])

    def _lose(self, feed: Feed, error: SidestepError) -> None:
        if not self._lost:
            say(f"The watch is interrupted, and will be tried again: {error}", err=True)
        self._lost.add(feed.resource)

    def _found(self, feed: Feed) -> None:
        if self._lost == {feed.resource}:
            say("Watching again.", err=True)
        self._lost.discard(feed.resource)

    async def _list(self, feed: Feed) -> None:
        listed, version = set(), ""
        async for page in self._client.pages(
            feed.resource, feed.namespace, labels=feed.labels, fields=feed.fields
        ):
            version = page["metadata"]["resourceVersion"]
            for body in page["items"] or ():
                feed.put(body)
                listed.add(body["metadata"]["uid"])
                feed.uids.add(body["metadata"]["uid"])
        for uid in feed.uids - listed:
            feed.remove(uid)
        feed.uids = listed
        await self._done(feed)
        feed.version = version

    async def _apply(self, feed: Feed, kind: str, body: Json) -> None:
        meta = body["metadata"]
        if kind != "DELETED":
            feed.put(body)
            feed.uids.add(meta["uid"])
        elif meta["uid"] in feed.uids:
            feed.remove(meta["uid"])
            feed.uids.remove(meta["uid"])
        await self._done(feed)

    async def _done(self, feed: Feed) -> None:
        if feed.then:
            await feed.then()
        self._changed.set()
