"""The argument and the result of a `sidestep doctor` check."""

from collections.abc import Awaitable, Callable
from typing import Literal, NamedTuple

from sidestep.kube import sources
from sidestep.kube.client import Client
from sidestep.model.store.store import Store


class Site(NamedTuple):
    """The installation that is being checked."""

    client: Client
    # The namespace in which Sidestep is installed.
    namespace: str
    # The namespace in which the dry runs are made.
    probe_namespace: str

    async def policies(self) -> Store:
        """Return a Store that holds the cluster's SidestepPolicies."""
        store = Store()
        await sources.fill(self.client, store, [sources.POLICIES])
        return store


class Finding(NamedTuple):
    """The result of one check. Only an error makes the command fail."""

    status: Literal["ok", "warning", "error"]
    detail: str


Check = Callable[[Site], Awaitable[Finding | None]]


def ok(detail: str) -> Finding:
    return Finding("ok", detail)


def warning(detail: str) -> Finding:
    return Finding("warning", detail)


def error(detail: str) -> Finding:
    return Finding("error", detail)
