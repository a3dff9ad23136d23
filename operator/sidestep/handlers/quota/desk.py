"""Decides a namespace's reviews in batches, each with one look at the cluster and one write.

Taken one by one, the last of a burst would run out of time and be admitted unchecked.
"""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from sidestep.cluster.client import ApiError
from sidestep.cluster.quota import Survey, read_books, read_ledger, read_survey
from sidestep.handlers.admission import DEADLINE
from sidestep.handlers.quota.ledgers import crowded, swap
from sidestep.handlers.quota.metrics import UNRESERVED
from sidestep.handlers.runtime import Runtime, report
from sidestep.model.record import Labels
from sidestep.quota.books import Books
from sidestep.quota.census import Census
from sidestep.quota.defaults import Defaults
from sidestep.quota.ledger import MAX_ENTRIES
from sidestep.quota.verdict import Change, Verdict, judge

# The most workloads that one batch reads to see whether their entries still hold.
_MAX_WORKLOADS = 32


@dataclass
class _Ticket:
    change: Change
    # Those of its own pods; None if it can have none that matter.
    labels: Labels | None
    dry_run: bool
    verdict: asyncio.Future[Verdict]


class Desk:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._waiting: dict[str, list[_Ticket]] = {}
        self._tasks: dict[str, asyncio.Task[None]] = {}

    async def decide(self, change: Change, pod_labels: Labels | None, *, dry_run: bool) -> Verdict:
        """Returns once a workload that fits has its reservation."""
        namespace = change.namespace
        ticket = _Ticket(change, pod_labels, dry_run, asyncio.get_running_loop().create_future())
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
            reserves = any(v.entry and not t.dry_run for t, v in zip(batch, verdicts, strict=True))
            if reserves and not await swap(self._runtime, survey.ledger, books.entries):
                return
        except ApiError as error:
            report("quota", error)
            verdicts = [
                v if t.dry_run else _unreserved(t.change, v, "could not be written")
                for t, v in zip(batch, verdicts, strict=True)
            ]
        for ticket, verdict in zip(batch, verdicts, strict=True):
            if not ticket.verdict.done():
                ticket.verdict.set_result(verdict)

    async def _judge(self, survey: Survey, batch: Sequence[_Ticket]) -> tuple[Books, list[Verdict]]:
        """Lists pods only if the answer could depend on them."""
        defaults = survey.defaults(self._runtime.store)
        books = Books(survey.quotas, survey.ledger.entries, Census())
        verdicts = _in_turn(batch, books, defaults)
        counted = all(quota.hard.keys() <= quota.used.keys() for quota in survey.quotas)
        if (
            counted
            and len(books.entries) < MAX_ENTRIES
            and not any(v.refusal or v.cautions for v in verdicts)
        ):
            return books, verdicts
        only = [t.labels for t in batch if t.labels is not None] if crowded(self._runtime, survey) else None
        books = await read_books(
            self._runtime.client, survey, defaults, only=only, max_workloads=_MAX_WORKLOADS
        )
        return books, _in_turn(batch, books, defaults)


def _in_turn(batch: Sequence[_Ticket], books: Books, defaults: Defaults) -> list[Verdict]:
    verdicts = []
    for ticket in batch:
        verdict = judge(ticket.change, books, defaults, time.time())
        if verdict.entry and not ticket.dry_run:
            if len(books.entries) < MAX_ENTRIES:
                books.add(verdict.entry)
            else:
                verdict = _unreserved(ticket.change, verdict, f"has {MAX_ENTRIES} entries")
        verdicts.append(verdict)
    return verdicts


def _unreserved(change: Change, verdict: Verdict, why: str) -> Verdict:
    if not verdict.entry:
        return verdict
    UNRESERVED.inc()
    note = f"{change} fits, but no room was reserved for it: the QuotaLedger {why}"
    return replace(verdict, entry=None, notes=[*verdict.notes, note])
