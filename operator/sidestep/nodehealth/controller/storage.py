"""Stores each case's status as its NodeHealth, and deletes the records that are no longer needed."""

import asyncio
import contextlib
from typing import Protocol

from msgspec.structs import replace

from sidestep.kube.client import ApiError, if_unchanged
from sidestep.kube.resources import NODE_HEALTHS
from sidestep.kube.sources import NODE_HEALTH
from sidestep.model.base.record import Json
from sidestep.model.crds.nodehealth import State, Status, dump_node_health, dump_part
from sidestep.nodehealth.core.case import Case
from sidestep.nodehealth.core.monitor import Monitor
from sidestep.nodehealth.core.overview import outdated
from sidestep.nodehealth.core.pacing import CountPacer
from sidestep.nodehealth.core.statuses import Change
from sidestep.runtime.manager import HasClock, HasStore, HasWriter
from sidestep.runtime.queue import WorkQueue

# A change that no replica steers by waits this long for more.
_COALESCE = 1.0
# A probe that needs no image often has its verdict within this time, and one write then stores that.
_COALESCE_DOUBT = 0.1
# Every quarantine counts every steered pod, so with many of them each count is stored less often.
_COALESCE_PER_QUARANTINE = 0.2
_LAST_WRITES_TIMEOUT = 1.5


class _Needs(HasStore, HasWriter, HasClock, Protocol): ...


class Storage:
    def __init__(self, runtime: _Needs) -> None:
        # The API server's words, while it forbids these writes.
        self.refusal = ""
        self._runtime = runtime
        self._store = runtime.store
        self._monitor: Monitor | None = None
        self._pacer = CountPacer()
        self._queue: WorkQueue[str] = WorkQueue("node-health", self._save, clock=runtime.clock)

    async def run(self, monitor: Monitor) -> None:
        def seed() -> None:
            for name in monitor.cases:
                self.check(name)

        self._monitor = monitor
        try:
            await self._queue.run(seed)
        finally:
            self._monitor, self._pacer, self.refusal = None, CountPacer(), ""
            await self._save_counts(monitor)

    async def _save_counts(self, monitor: Monitor) -> None:
        """Store the open incidents at once, since the next leader cannot count pods that are deleted."""
        cases = [case for case in monitor.cases.values() if case.incidents.open]
        for case in cases:
            case.status = case.incidents.written_into(case.status)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_LAST_WRITES_TIMEOUT):
                await asyncio.gather(*map(self._write, cases), return_exceptions=True)

    def changed(self, change: Change) -> None:
        """Store a quarantine's beginning or end at once, and any other change a little later."""
        before, after = change.before, change.case.status
        self._pacer.changed(change.case.name, before, after, self._runtime.clock.monotonic())
        if before.avoided_by != after.avoided_by:
            delay = 0.0
        elif after.doubt and after.doubt != before.doubt:
            delay = _COALESCE_DOUBT
        elif State.QUARANTINED not in (before.state, after.state):
            delay = _COALESCE
        elif (before.state, before.scope, before.basis) != (after.state, after.scope, after.basis):
            delay = 0.0
        else:
            delay = self._count_delay
        self._queue.add(change.case.name, delay)

    def check(self, name: str) -> None:
        """Soon compare the stored record with its case, since someone else may have written to it."""
        self._queue.add(name, self._count_delay)

    @property
    def _count_delay(self) -> float:
        return max(_COALESCE, _COALESCE_PER_QUARANTINE * len(self._store.quarantine_records[True]))

    async def prune(self, monitor: Monitor) -> None:
        for record in outdated(self._store, monitor.cases, self._runtime.clock.now()):
            if record.name not in monitor.cases:
                await self._runtime.writer.delete(NODE_HEALTHS, record)

    async def _save(self, name: str) -> float | None:
        monitor = self._monitor
        if not (monitor and (case := monitor.cases.get(name))):
            self._pacer.forget(name)
            return None
        status, stored = case.status, self._store.node_health.named("", name)
        before, now = stored.status if stored else Status(), self._runtime.clock.monotonic()
        if wait := self._pacer.wait(name, before, status, now, pause=self._count_delay):
            return wait
        try:
            await self._write(case)
        except Exception as error:
            self._pacer.stop_holding(name)
            if isinstance(error, ApiError) and error.status == 403:
                self.refusal = str(error)
            raise
        if case.status == status:
            monitor.forget_if_idle(name, self._runtime.clock.now())
        return None

    async def _write(self, case: Case) -> None:
        writer, stored = self._runtime.writer, self._store.node_health.named("", case.name)
        if stored is None:
            if not case.worth_storing:
                return
            body = await writer.create(NODE_HEALTHS, dump_node_health(case.name, case.spec, case.status))
        else:
            patch: list[Json] = []
            if (status := dump_part(case.status)) != dump_part(stored.status):
                patch.append({"op": "add", "path": "/status", "value": status})
            if case.stale_override:
                spec = replace(stored.spec, override=None, until=0.0, note="")
                patch.append({"op": "add", "path": "/spec", "value": dump_part(spec)})
            if not patch:
                return
            body = await writer.patch(NODE_HEALTHS, "", case.name, [if_unchanged(stored.version), *patch])
        self.refusal = ""
        NODE_HEALTH.put(self._store, body)
