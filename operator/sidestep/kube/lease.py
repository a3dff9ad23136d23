"""Leader election on a Lease, and the leader's mode and namespace filter, which it publishes there."""

import asyncio
import contextlib
import logging
import math
import secrets
import socket
from dataclasses import dataclass
from typing import NamedTuple

from sidestep.kube.client import ApiError, Client
from sidestep.kube.clock import Clock
from sidestep.kube.resources import LEASES
from sidestep.model.modes import Mode, parse_mode
from sidestep.model.names import PREFIX
from sidestep.model.record import Json, Labels
from sidestep.model.times import format_time, parse_time

_MODE = f"{PREFIX}mode"
_WATCHED = f"{PREFIX}watch-namespaces"
_IGNORED = f"{PREFIX}ignore-namespaces"


@dataclass(frozen=True, kw_only=True)
class OperatorScope:
    """The operator's mode and namespace filter, published as Lease annotations for the CLI."""

    mode: Mode = Mode.ENFORCE
    watch_namespace: tuple[str, ...] = ()
    ignore_namespace: tuple[str, ...] = ()

    @property
    def filtered(self) -> bool:
        return bool(self.watch_namespace or self.ignore_namespace)

    @property
    def scope(self) -> str:
        """The filter in words, such as "only ml, batch"."""
        names = ", ".join(self.watch_namespace or self.ignore_namespace)
        return f"{'only' if self.watch_namespace else 'all but'} {names}"

    def watches(self, namespace: str) -> bool:
        if self.watch_namespace:
            return namespace in self.watch_namespace
        return namespace not in self.ignore_namespace

    def annotations(self) -> Labels:
        """Return the Lease annotations. Empty ones are included, to replace those of an earlier leader."""
        return {
            _MODE: str(self.mode),
            _WATCHED: ",".join(self.watch_namespace),
            _IGNORED: ",".join(self.ignore_namespace),
        }


def parse_remit(annotations: Labels) -> OperatorScope:
    """Read an operator's scope from the annotations of its Lease."""
    mode = parse_mode(annotations.get(_MODE, ""))
    watched, ignored = (
        tuple(filter(None, annotations.get(key, "").split(","))) for key in (_WATCHED, _IGNORED)
    )
    return OperatorScope(
        mode=Mode.ENFORCE if mode is None else mode, watch_namespace=watched, ignore_namespace=ignored
    )


log = logging.getLogger(__name__)

NAME = "sidestep"
# Fractions of the lease time. A leader stops writing well before another may start, and a
# follower that notices a renewal one poll late still takes over within the lease time.
_POLL, _TRUSTED, _ABANDONED = 0.1, 0.6, 0.75


class Leader(NamedTuple):
    identity: str
    remit: OperatorScope


async def leader(client: Client, namespace: str) -> Leader | None:
    """Return the current leader, or None, for a command to report.

    This compares the leader's clock with ours, so it allows a minute for skew.
    """
    lease = await client.get(LEASES, namespace, NAME) or {}
    spec: Json = lease.get("spec") or {}
    fresh = client.clock.now() < parse_time(spec.get("renewTime")) + spec.get("leaseDurationSeconds", 0) + 60
    if not (fresh and spec.get("holderIdentity")):
        return None
    return Leader(spec["holderIdentity"], parse_remit(lease["metadata"].get("annotations") or {}))


class Lease:
    """Acquires and renews the Lease that makes one replica the leader.

    The Lease's age is measured on this process's monotonic clock, so replicas' clocks need not agree.
    """

    def __init__(
        self,
        client: Client,
        namespace: str,
        duration: float,
        remit: OperatorScope,
        *,
        clock: Clock | None = None,
    ) -> None:
        self._clock = clock or client.clock
        self.identity = f"{socket.gethostname()}_{secrets.token_hex(4)}"
        self.poll = duration * _POLL
        # When the previous holder last renewed, by its own clock; 0 if there was none.
        self.previous_renewal = 0.0
        self._client = client
        self._namespace = namespace
        self._duration = duration
        self._scope = remit
        self._renewed_at = -math.inf
        self._seen: tuple[str, float] = ("", 0.0)
        self._acquired = asyncio.Event()

    @property
    def held(self) -> bool:
        """Whether this replica renewed the Lease recently enough that no other can have taken it."""
        return self._clock.monotonic() - self._renewed_at < self._duration * _TRUSTED

    async def acquired(self) -> None:
        """Wait until this replica holds the Lease."""
        while not self.held:
            self._acquired.clear()
            await self._acquired.wait()

    async def run(self) -> None:
        """Keep trying to acquire or renew the Lease, until cancelled."""
        while True:
            try:
                async with asyncio.timeout(self._duration * _TRUSTED):
                    await self._step()
            except (ApiError, TimeoutError) as error:
                if getattr(error, "status", 0) != 409:
                    log.warning("Cannot renew or read the Lease: %s", str(error) or "no answer in time")
            # A follower looks again at the very moment that the Lease would count as abandoned.
            left = self._seen[1] + self._duration * _ABANDONED - self._clock.monotonic()
            await self._clock.sleep(left + 0.01 if 0 < left < self.poll else self.poll)

    async def release(self) -> None:
        """Give the Lease up, so that another replica can take over at once."""
        self._renewed_at = -math.inf
        with contextlib.suppress(ApiError, TimeoutError):
            async with asyncio.timeout(2):
                lease = await self._client.get(LEASES, self._namespace, NAME)
                if lease and lease["spec"].get("holderIdentity") == self.identity:
                    lease["spec"].update(
                        holderIdentity="", renewTime=format_time(self._clock.now(), "microseconds")
                    )
                    await self._client.replace(LEASES, lease)

    async def _step(self) -> None:
        lease = await self._client.get(LEASES, self._namespace, NAME)
        spec: Json = (lease or {}).get("spec") or {}
        holder = spec.get("holderIdentity")
        if holder != self.identity:
            self._renewed_at = -math.inf
            if not self._vacant(lease, spec):
                return
        started, now = self._clock.monotonic(), format_time(self._clock.now(), "microseconds")
        claim = {**spec, "holderIdentity": self.identity, "renewTime": now}
        claim["leaseDurationSeconds"] = math.ceil(self._duration)
        if holder != self.identity:
            claim.update(acquireTime=now, leaseTransitions=spec.get("leaseTransitions", -1) + 1)
            self.previous_renewal = parse_time(spec.get("renewTime"))
        meta: Json = lease["metadata"] if lease else {"name": NAME, "namespace": self._namespace}
        meta["annotations"] = {**(meta.get("annotations") or {}), **self._scope.annotations()}
        write = self._client.replace if lease else self._client.create
        await write(LEASES, {"metadata": meta, "spec": claim})
        self._renewed_at = started
        self._acquired.set()

    def _vacant(self, lease: Json | None, spec: Json) -> bool:
        if lease is None and not self._seen[0]:
            return True
        if lease is not None:
            if not spec.get("holderIdentity"):
                return True
            if (version := lease["metadata"]["resourceVersion"]) != self._seen[0]:
                self._seen = (version, self._clock.monotonic())
        # The holder of a Lease that was deleted may not know yet, so that one is waited out too.
        duration: float = spec.get("leaseDurationSeconds", self._duration)
        return self._clock.monotonic() - self._seen[1] > duration * _ABANDONED
