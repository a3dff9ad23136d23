"""Judges workloads one after another, so that each takes its room from those that follow."""

from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from sidestep.quota.books import Books
from sidestep.quota.change import Change
from sidestep.quota.defaults import Defaults
from sidestep.quota.ledger import MAX_ENTRIES
from sidestep.quota.verdict import Verdict, judge


def in_turn(
    changes: Iterable[Change], books: Books, defaults: Defaults, now: float, *, bounded: bool = True
) -> list[Verdict]:
    """Adds their entries to `books`; if `bounded`, only as many as a ledger can hold."""
    verdicts = []
    for change in changes:
        verdict = judge(change, books, defaults, now)
        if bounded and len(books.entries) >= MAX_ENTRIES:
            verdict = without_entry(change, verdict, f"has {MAX_ENTRIES} entries")
        if verdict.entry:
            books.add(verdict.entry)
        verdicts.append(verdict)
    return verdicts


def without_entry(change: Change, verdict: Verdict, why: str) -> Verdict:
    """`why` is the rest of a sentence about the ledger."""
    if not verdict.entry:
        return verdict
    note = f"{change} fits, but no room was reserved for it: the QuotaLedger {why}"
    return replace(verdict, entry=None, unreserved=True, notes=[*verdict.notes, note])


def needs_census(books: Books, verdicts: Sequence[Verdict]) -> bool:
    """Whether verdicts that were reached without listing pods could change with a listing."""
    return (
        any(not quota.hard.keys() <= quota.used.keys() for quota in books.quotas)
        or len(books.entries) >= MAX_ENTRIES
        or any(verdict.refusal or verdict.cautions for verdict in verdicts)
    )
