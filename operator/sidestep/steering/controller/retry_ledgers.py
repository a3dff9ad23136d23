"""Writes the RetryLedgers. Any replica appends to them, and the leader notes which retries were used."""

import asyncio
import weakref
from dataclasses import dataclass, field
from typing import Protocol

from msgspec.structs import replace

from sidestep.kube import sources
from sidestep.kube.client import ApiError
from sidestep.kube.resources import RETRY_LEDGERS
from sidestep.model.base import names
from sidestep.model.base.record import Json, Ref
from sidestep.model.crds.retry_ledger import (
    Retry,
    RetryLedger,
    RetryState,
    dump_retry,
    ledger_name,
    new_ledger,
)
from sidestep.model.pods.pod import Pod
from sidestep.runtime.manager import HasClock, HasStore, HasWriter
from sidestep.runtime.queue import WorkQueue
from sidestep.steering.controller import metrics
from sidestep.steering.core.free_retries import ledger_of
from sidestep.steering.core.reasons import EventReason


class _Runtime(HasClock, HasStore, HasWriter, Protocol):
    """The parts of the Runtime that this module uses."""


@dataclass
class _Batch:
    """A Job's entries that are not stored yet. Those that wait for a write will share the next one."""

    retries: set[Retry] = field(default_factory=set)
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)


class RetryLedgers:
    """Appends to ledgers, and turns an entry from Reserved to Used once its pod has failed uncounted."""

    def __init__(self, runtime: _Runtime) -> None:
        self._runtime = runtime
        self._store = runtime.store
        self._batches: weakref.WeakValueDictionary[str, _Batch] = weakref.WeakValueDictionary()
        self._queue: WorkQueue[str] = WorkQueue("steering", self._settle, workers=2, clock=runtime.clock)
        self._store.retry_ledgers.listen(self._ledger_changed)
        self._store.pods.listen(self._pod_changed)

    async def append(self, pod: Pod, retry: Retry) -> None:
        """Add an entry to the ledger of the pod's Job. The Store then shows which place it got, if any.

        The API server puts concurrent appends in order, so replicas agree on who is within the cap.
        """
        assert pod.controller
        batch = self._batches.setdefault(pod.controller.uid, _Batch())
        batch.retries.add(retry)
        try:
            async with batch.lock:
                # If a shared write fails or runs out of time, its other entries go into the next.
                if retry in batch.retries:
                    retries = sorted(batch.retries, key=lambda entry: entry.at)
                    sources.RETRY_LEDGERS.put(self._store, await self._write(pod, pod.controller, retries))
                    batch.retries.difference_update(retries)
        finally:
            batch.retries.discard(retry)

    async def _write(self, pod: Pod, job: Ref, retries: list[Retry]) -> Json:
        writer = self._runtime.writer
        if ledger_of(pod, self._store) is None:
            try:
                return await writer.create(
                    RETRY_LEDGERS, new_ledger(pod.namespace, job, retries), any_replica=True
                )
            except ApiError as error:
                if error.status != 409:
                    raise
        patch = [{"op": "add", "path": "/status/retries/-", "value": dump_retry(retry)} for retry in retries]
        return await writer.patch(RETRY_LEDGERS, pod.namespace, ledger_name(job), patch, any_replica=True)

    async def run(self) -> None:
        """Settle the ledgers for as long as this replica leads."""
        await self._queue.run(self._look_at_all)

    def _look_at_all(self) -> None:
        for ledger in self._store.retry_ledgers:
            self._ledger_changed(None, ledger)

    def _ledger_changed(self, old: RetryLedger | None, new: RetryLedger | None) -> None:
        if new and (new.orphaned or new.has(RetryState.RESERVED)):
            self._queue.add(new.uid)

    def _pod_changed(self, old: Pod | None, new: Pod | None) -> None:
        if new and names.FREE_RETRY in new.annotations:
            self._ledger_changed(None, ledger_of(new, self._store))

    async def _settle(self, uid: str) -> None:
        """Count and announce a retry only now, since the API server may have given up on the webhook."""
        if (ledger := self._store.retry_ledgers.get(uid)) is None:
            return
        if ledger.orphaned:
            await self._runtime.writer.delete(RETRY_LEDGERS, ledger)
            return
        used = [
            retry
            for retry in ledger.taken.values()
            if retry.state is RetryState.RESERVED
            and (pod := self._store.pods.get(retry.pod_uid))
            and pod.phase == "Failed"
            and names.FREE_RETRY in pod.annotations
        ]
        if not used:
            return
        patch: list[Json] = []
        for retry in used:
            path = f"/status/retries/{ledger.retries.index(retry)}"
            settled = replace(retry, state=RetryState.USED, at=self._runtime.clock.now())
            patch.append({"op": "test", "path": f"{path}/podUID", "value": retry.pod_uid})
            patch.append({"op": "replace", "path": path, "value": dump_retry(settled)})
        writer = self._runtime.writer
        sources.RETRY_LEDGERS.put(
            self._store, await writer.patch(RETRY_LEDGERS, ledger.namespace, ledger.name, patch)
        )
        metrics.FREE_RETRIES.inc(len(used))
        for retry in used:
            text = f"Pod {retry.pod} failed on {retry.node} ({retry.reason}), and is replaced without charge"
            writer.event(ledger.job, ledger.namespace, EventReason.FREE_RETRY, text)
