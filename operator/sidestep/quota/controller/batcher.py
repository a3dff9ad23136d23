"""Decides a namespace's reviews in batches, each with one look at the cluster and one write.

Taken one by one, the last of a burst would run out of time and be admitted unchecked.
"""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass

from sidestep.kube.client import ApiError
from sidestep.model.record import Labels
from sidestep.quota.controller.ledgers import crowded, swap
from sidestep.quota.core.change import Change
from sidestep.quota.core.headroom import QuotaHeadroom
from sidestep.quota.core.usage import NamespaceUsage
from sidestep.quota.core.verdict import Verdict, in_turn, needs_census, without_entry
from sidestep.quota.reader import QuotaState, read_books, read_ledger, read_survey
from sidestep.runtime.admission import DEADLINE
from sidestep.runtime.manager import Runtime, report

# The most workloads that one batch reads to see whether their entries still hold.
_MAX_WORKLOADS = 32


@dataclass
class _Ticket:
    change: Change
    # Those of its own pods; None if it can have none that matter.
    labels: Labels | None
    verdict: asyncio.Future[Verdict]


class AdmissionBatcher:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._waiting: dict[str, list[_Ticket]] = {}
        self._tasks: dict[str, asyncio.Task[None]] = {}

    async def decide(self, change: Change, pod_labels: Labels | None) -> Verdict:
        """Returns once a workload that fits has its reservation."""
        namespace = change.namespace
        ticket = _Ticket(change, pod_labels, asyncio.get_running_loop().create_future())
        self._waiting.setdefault(namespace, []).append(ticket)
        if namespace not in self._tasks:
            self._tasks[namespace] = asyncio.create_task(self._serve(namespace))
        return await ticket.verdict

    async def _serve(self, namespace: str) -> None:
        batch: list[_Ticket] = []
        try:
            # A ticket is done when it is answered or its review has timed out. The rest lost a race.
            while batch := [t for t in (*batch, *self._waiting.pop(namespace, ())) if not t.verdict.done()]:
                try:
                    async with asyncio.timeout(DEADLINE):
                        await self._round(namespace, batch)
                except Exception as error:
                    for ticket in batch:
                        if not ticket.verdict.done():
                            ticket.verdict.set_exception(error)
        finally:
            del self._tasks[namespace]

    async def _round(self, namespace: str, batch: list[_Ticket]) -> None:
        client = self._runtime.client
        ledger = await read_ledger(client, namespace)
        # Tickets that came meanwhile can join, since the swap fails if the ledger is out of date.
        batch += self._waiting.pop(namespace, ())
        survey = await read_survey(client, ledger)
        books, verdicts = await self._judge(survey, batch)
        try:
            if any(v.entry for v in verdicts) and not await swap(self._runtime, survey.ledger, books.entries):
                return
        except ApiError as error:
            report("quota", error)
            verdicts = [
                without_entry(t.change, v, "could not be written")
                for t, v in zip(batch, verdicts, strict=True)
            ]
        for ticket, verdict in zip(batch, verdicts, strict=True):
            if not ticket.verdict.done():
                ticket.verdict.set_result(verdict)

    async def _judge(
        self, survey: QuotaState, batch: Sequence[_Ticket]
    ) -> tuple[QuotaHeadroom, list[Verdict]]:
        """Lists pods only if the answer could depend on them."""
        defaults, changes = survey.defaults(self._runtime.store), [ticket.change for ticket in batch]
        books = QuotaHeadroom(survey.quotas, survey.ledger.entries, NamespaceUsage())
        verdicts = in_turn(changes, books, defaults, time.time())
        if not needs_census(books, verdicts):
            return books, verdicts
        only = [t.labels for t in batch if t.labels is not None] if crowded(self._runtime, survey) else None
        books = await read_books(
            self._runtime.client, survey, defaults, only=only, max_workloads=_MAX_WORKLOADS
        )
        return books, in_turn(changes, books, defaults, time.time())
