"""What a check is given, and what it answers."""

from collections.abc import Awaitable, Callable
from typing import Literal, NamedTuple

from sidestep.kube import sources
from sidestep.kube.client import Client
from sidestep.model.store import Store


class Site(NamedTuple):
    client: Client
    # Sidestep's own.
    namespace: str
    # Where a pod is tried out.
    probe_namespace: str

    async def policies(self) -> Store:
        store = Store()
        await sources.fill(self.client, store, [sources.POLICIES])
        return store


class Finding(NamedTuple):
    status: Literal["ok", "warning", "error"]
    detail: str


Check = Callable[[Site], Awaitable[Finding | None]]


def ok(detail: str) -> Finding:
    return Finding("ok", detail)


def warning(detail: str) -> Finding:
    return Finding("warning", detail)


def error(detail: str) -> Finding:
    return Finding("error", detail)
