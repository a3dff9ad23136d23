"""Decides whether a new or changed workload fits its namespace's quotas.

`judge` decides one change. `in_turn` decides a batch in order, so that each takes room from the next.
"""

from collections.abc import Iterable, Iterator, Sequence

import msgspec
from msgspec.structs import replace

from sidestep.quota.core.change import Change
from sidestep.quota.core.charges import Part
from sidestep.quota.core.defaults import Defaults
from sidestep.quota.core.demand import Demand, Outlook
from sidestep.quota.core.fields import FieldError
from sidestep.quota.core.headroom import Line, QuotaHeadroom, beyond
from sidestep.quota.core.ledger import MAX_ENTRIES, Entry
from sidestep.quota.core.settle import CONFIRM_WITHIN

_MAX_SHORTAGES = 4


class Verdict(msgspec.Struct, frozen=True, kw_only=True):
    # Why it does not fit; empty if it does.
    refusal: str = ""
    # Why none of its pods could be created, whatever the room.
    obstacles: Sequence[str] = ()
    # Warnings about what may not fit later, such as a rollout's extra pod.
    cautions: Sequence[str] = ()
    notes: Sequence[str] = ()
    # By quota, what it asks for beyond what its own pods hold.
    needs: dict[str, dict[str, int]] = {}
    # What to put in the ledger if it is admitted.
    entry: Entry | None = None
    # It fits, but the ledger could not take its entry.
    unreserved: bool = False

    @property
    def warnings(self) -> list[str]:
        return [*self.obstacles, *self.cautions, *self.notes]


def unreadable(change: Change, error: FieldError) -> str:
    return f"{change} was not checked against quota: {error}"


def judge(change: Change, books: QuotaHeadroom, defaults: Defaults, now: float) -> Verdict:
    """Decide one change. Only the keys on which the workload grows are checked."""
    try:
        before, after = change.demands(defaults)
    except FieldError as error:
        return Verdict(notes=[unreadable(change, error)])
    own = [] if after.scheduled else books.census.own(change.key, after.ownership, after.parts)

    def growth(parts: Sequence[Part], since: Sequence[Part]) -> Iterator[tuple[Line, int]]:
        """Yield each quota key on which `parts` exceed `since`, and how much more the workload needs."""
        for quota in books.quotas:
            if grown := beyond(quota.charge(parts), quota.charge(since)):
                lines, needed = books.lines(quota, change.key), books.needed(quota, parts, own)
                yield from ((lines[key], needed.get(key, 0)) for key in grown)

    obstacles = list(_obstacles(after, books))
    # A workload that could create no pod had no reservation, so the edit that fixes it is checked in full.
    podless = all(part.traits is None for part in own)
    repaired = podless and not obstacles and any(_obstacles(before, books))
    asked = list(growth(after.parts, () if repaired else before.parts))
    refusal, cautions = _shortages(asked, held=own), []
    if after.scheduled and refusal:
        if never := [(line, amount) for line, amount in asked if amount > line.hard]:
            refusal = f"could never run: each run {_shortages(never)}"
        else:
            refusal, cautions = "", [f"{change} could not run just now: each run {refusal}"]
    later: dict[str, str] = {}
    for outlook, since in () if refusal else _outlooks(change, before, after):
        if shortage := _shortages(list(growth(outlook.parts, since)), held=own):
            later.setdefault(outlook.when, shortage)
    cautions += [f"{change} may not fit {when}: it {shortage}" for when, shortage in later.items()]
    needs: dict[str, dict[str, int]] = {}
    for line, amount in asked:
        needs.setdefault(line.quota, {})[line.key] = amount
    reserves = asked and not (refusal or obstacles or after.scheduled or change.dry_run)
    return Verdict(
        refusal=refusal and f"{change} {refusal}",
        obstacles=[f"{change} can create no {obstacle}" for obstacle in obstacles],
        cautions=cautions,
        notes=[f"{change} {note}" for note in dict.fromkeys(after.notes)],
        needs=needs,
        entry=_entry(change, after, now) if reserves else None,
    )


def _shortages(asked: Sequence[tuple[Line, int]], held: Sequence[Part] = ()) -> str:
    texts = [
        f"needs {line.show(amount)} {'more ' if held else ''}{line.key}; quota {line.quota} has "
        f"{line.show(line.free)} available ({line.show(line.hard)} hard, {line.show(line.used)} used, "
        f"{line.show(line.reserved)} reserved)"
        for line, amount in asked
        if amount > line.free
    ]
    rest = len(texts) - _MAX_SHORTAGES
    return ". It also ".join(texts[:_MAX_SHORTAGES]) + (f". {rest} more keys fall short" if rest > 0 else "")


def _obstacles(demand: Demand, headroom: QuotaHeadroom) -> Iterator[str]:
    for part in (part for part in demand.parts if part.count):
        if part.flaw:
            yield f"{part.role}: {part.flaw}"
        for quota in headroom.quotas:
            if keys := quota.unmet(part):
                yield f"{part.role}: quota {quota.name} requires every container to set {', '.join(keys)}"


def _outlooks(change: Change, before: Demand, after: Demand) -> Iterator[tuple[Outlook, Sequence[Part]]]:
    """Yield each later demand to warn about, with the demand that an earlier write was warned of."""
    for index, outlook in enumerate(after.outlooks):
        yield outlook, before.outlooks[index].parts if index < len(before.outlooks) else ()
    if after.must_surge and any(part.count for part in before.parts) and change.replaces_pods(before, after):
        when = "during its rollout, which must add a pod before it removes one"
        # The first step adds a new pod to the old ones, and the last has one old pod left.
        yield Outlook(when, [*before.parts, *(part.times(1) for part in after.parts)]), ()
        yield Outlook(when, [*after.parts, *(part.times(1) for part in before.parts)]), ()


def reservation(change: Change, defaults: Defaults, now: float) -> Entry | None:
    """Return the entry for a change whether it fits or not, or None if it has nothing to reserve."""
    try:
        _, demand = change.demands(defaults)
    except FieldError:
        return None
    entry = _entry(change, demand, now)
    return entry if entry.parts and not demand.scheduled else None


def _entry(change: Change, demand: Demand, now: float) -> Entry:
    meta = change.new["metadata"]
    return Entry(
        kind=change.key[0],
        name=change.key[1],
        uid=meta.get("uid", ""),
        generation=meta.get("generation") or 1,
        admitted_at=now,
        expires_at=now + CONFIRM_WITHIN,
        parts=[part for part in demand.parts if part.count],
        ownership=demand.ownership,
    )


def in_turn(
    changes: Iterable[Change], books: QuotaHeadroom, defaults: Defaults, now: float, *, bounded: bool = True
) -> list[Verdict]:
    """Decide the changes in order, and add the entries of those that fit to `books`.

    If `bounded`, no more entries are added than a ledger can hold.
    """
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
    """Return the verdict with a warning in place of its entry. `why` follows "the QuotaLedger"."""
    if not verdict.entry:
        return verdict
    note = f"{change} fits, but no room was reserved for it: the QuotaLedger {why}"
    return replace(verdict, entry=None, unreserved=True, notes=[*verdict.notes, note])


def needs_census(books: QuotaHeadroom, verdicts: Sequence[Verdict]) -> bool:
    """Return whether listing the namespace's pods could change verdicts that were reached without."""
    return (
        any(not quota.hard.keys() <= quota.used.keys() for quota in books.quotas)
        or len(books.entries) >= MAX_ENTRIES
        or any(verdict.refusal or verdict.cautions for verdict in verdicts)
    )
