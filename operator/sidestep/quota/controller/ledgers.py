"""What the webhook and the leader both do with a namespace's ledger."""

import time
from collections.abc import Sequence

from sidestep.kube.client import ApiError
from sidestep.quota.core.ledger import NAME, Entry, Ledger, State, entry_body, ledger_body
from sidestep.quota.core.settle import next_look
from sidestep.quota.reader import LEDGERS, QuotaState, read_books, read_ledger, read_survey
from sidestep.runtime.manager import Runtime
from sidestep.runtime.queue import WorkQueue

# Listing more pods than this would take too much of a review's 2 s.
MAX_CENSUS = 1000


def crowded(runtime: Runtime, survey: QuotaState) -> bool:
    pods = runtime.store.pods.within(survey.ledger.namespace)
    if len(pods) <= MAX_CENSUS:
        return False
    return survey.counts_finished_pods or sum(not pod.finished for pod in pods) > MAX_CENSUS


async def swap(runtime: Runtime, ledger: Ledger, entries: Sequence[Entry]) -> bool:
    """False if someone else has written since `ledger` was read."""
    writer = runtime.writer
    try:
        if not entries:
            await writer.delete(LEDGERS, ledger, any_replica=True)
        elif ledger.uid:
            await writer.replace(LEDGERS, ledger_body(ledger, entries), any_replica=True)
        else:
            await writer.create(LEDGERS, ledger_body(ledger, entries), any_replica=True)
    except ApiError as error:
        if error.status == 409 or (error.status == 404 and ledger.uid):
            return False
        raise
    return True


_SOONEST, _LATEST = 0.2, 15.0
# One namespace's upkeep takes at most a tenth of the time.
_REST = 9


class LedgerController:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._ledgers = runtime.store.table(Ledger)
        self._queue = WorkQueue("quota", self._settle, workers=2)
        self._rests_until: dict[str, float] = {}
        self._ledgers.listen(self._changed)

    async def run(self) -> None:
        def seed() -> None:
            for ledger in self._ledgers:
                self._queue.add(ledger.namespace)

        await self._queue.run(seed)

    def _changed(self, old: Ledger | None, new: Ledger | None) -> None:
        if old and not new:
            self._rests_until.pop(old.namespace, None)
        elif new and new.name == NAME and (not old or any(e.state is State.ADMITTED for e in new.entries)):
            # Soon, because a workload that is deleted before it was ever seen looks like a slow create.
            self._queue.add(new.namespace, 0.05)

    async def _settle(self, namespace: str) -> float | None:
        runtime, began = self._runtime, time.monotonic()
        if (rest := self._rests_until.pop(namespace, 0) - began) > 0:
            self._rests_until[namespace] = began + rest
            return rest
        ledger = await read_ledger(runtime.client, namespace)
        if not ledger.uid:
            return None
        survey = await read_survey(runtime.client, ledger)
        only = () if crowded(runtime, survey) else None
        entries = (
            await read_books(runtime.client, survey, survey.defaults(runtime.store), only=only)
        ).entries
        if (took := time.monotonic() - began) > _SOONEST:
            self._rests_until[namespace] = time.monotonic() + min(_LATEST, (took - _SOONEST) * _REST)
        changed = not entries or [*map(entry_body, entries)] != [*map(entry_body, ledger.entries)]
        if changed and not await swap(runtime, ledger, entries):
            return _SOONEST
        return max(_SOONEST, min(_LATEST, next_look(entries, time.time()))) if entries else None
