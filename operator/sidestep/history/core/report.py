"""Builds the report from the NodeHealths and the IncidentHistory, for the command and the page alike."""

import enum
import re
import statistics
from collections.abc import Iterator

import msgspec
from msgspec.structs import replace

from sidestep.history.core.stored import (
    DAY,
    HOUR,
    KEPT_FOR,
    MAX_WORKLOADS,
    MINUTE,
    MINUTES_KEPT_FOR,
    NAME,
    Counts,
    DetourIncident,
    IncidentHistory,
    Status,
    start_of,
)
from sidestep.model.base.errors import SidestepError
from sidestep.model.base.record import some
from sidestep.model.base.times import format_time, parse_duration
from sidestep.model.crds.nodehealth import MAX_INCIDENTS, Basis, Incident, NodeHealth
from sidestep.model.store.store import Store
from sidestep.nodehealth.verdict.outages import parts_of
from sidestep.nodehealth.verdict.quarantine import nodes_in
from sidestep.nodehealth.verdict.shared_traits import shared_trait_notes
from sidestep.nodehealth.verdict.wording import MEANINGS, Preference, check_for, preferences

_MOST_PERIODS = 90
_PERIODS = (MINUTE, 5 * MINUTE, HOUR, 3 * HOUR, 12 * HOUR, DAY)


class Kind(enum.StrEnum):
    QUARANTINE = "Quarantine"
    DETOUR = "Detour"


class _Part(msgspec.Struct, frozen=True, kw_only=True, rename="camel"):
    """A part of the report, whose fields are printed in camel case."""


class Row(_Part, frozen=True, kw_only=True):
    """One incident, with its figures from beginning to end. `until` is 0 while it lasts."""

    # The node's name, or the label of a zone or pool.
    node: str
    kind: Kind
    # The name of its NodeHealth, if it has one.
    record: str = ""
    namespace: str = ""
    workloads: tuple[str, ...] = ()
    reason: str
    basis: str = ""
    scope: str
    mode: str
    first_failure: float
    since: float
    until: float
    seconds_to_detect: float | None = None
    pods_lost: int
    pods_avoidable: int
    pods_steered: int
    evictions: int | None = None
    # These two count only the time inside the report's window.
    node_hours_out: float = 0.0
    gpu_hours_out: float = 0.0
    # For a zone or pool: the nodes whose own incidents are part of this one.
    nodes: tuple[str, ...] = ()

    def concerns(self, name: str) -> bool:
        """Check whether it is an incident of the node, zone or pool with exactly this name."""
        return name in (self.node, self.record, *self.nodes)


class Offender(_Part, frozen=True, kw_only=True):
    node: str
    incidents: int
    pods_lost: int
    node_hours_out: float


class FailedCheck(_Part, frozen=True, kw_only=True):
    """The quarantines that one check began."""

    check: str
    meaning: str
    incidents: int
    pods_lost: int


class Totals(_Part, frozen=True, kw_only=True):
    incidents: int
    quarantines: int
    detours: int
    pods_lost: int
    pods_avoidable: int
    pods_steered: int
    evictions: int
    free_retries: int
    # The Jobs that the charge would have failed, and those of them that were charged under Observe.
    jobs_saved: int
    jobs_saved_observed: int
    node_hours_out: float
    gpu_hours_out: float
    median_seconds_to_detect: float | None
    longest_seconds_to_detect: float | None


class Report(_Part, frozen=True, kw_only=True):
    since: float
    until: float
    totals: Totals
    # Newest first.
    incidents: tuple[Row, ...]
    repeat_offenders: tuple[Offender, ...]
    # The costliest first.
    failed_checks: tuple[FailedCheck, ...]
    # Those in force at the end. They leave no history.
    preferences: tuple[Preference, ...]
    period_seconds: int
    periods: tuple[Counts, ...]
    # What the failing nodes share, and what the figures leave out.
    notes: tuple[str, ...]


def parse_window(text: str) -> float:
    """Return the seconds in a duration that may begin with days, such as 7d or 1d12h."""
    days, rest = match.groups() if (match := re.fullmatch(r"([0-9]{1,4})d(.*)", text)) else ("", text)
    try:
        seconds = int(days or 0) * DAY + (parse_duration(rest) if rest or not days else 0)
    except SidestepError:
        raise SidestepError(f"{text[:40]!r} is not a duration such as 90m, 24h or 7d") from None
    if seconds < MINUTE:
        raise SidestepError(f"{text[:40]!r} is less than 1m, and pods are counted by the minute")
    return seconds


def build_report(store: Store, window: float, now: float) -> Report:
    """Report on the last `window` seconds, from the start of the minute or hour in which they begin."""
    # An hour short of what is kept by the minute, since the operator's clock may be ahead of this one.
    step = MINUTE if window <= MINUTES_KEPT_FOR - HOUR else HOUR
    start = start_of(now - min(window, KEPT_FOR), step)
    record = store.table(IncidentHistory).named("", NAME)
    history = record.status if record else Status()
    quarantines = [(health, incident) for health in store.node_health for incident in health.status.incidents]
    rows = _quarantine_rows(quarantines, store, start, now)
    # The window is applied last, since it may hold a quarantine and not the detour that is part of its row.
    rows = [row for row in _with_detours(rows, history.detours, store, now) if not 0 < row.until < start]
    rows.sort(key=lambda row: (-row.since, row.node, row.namespace))
    counts = [c for c in history.counts if c.at >= start]
    if not record:
        counts = [_whole(incident) for _, incident in quarantines if not 0 < incident.until < start]
    width = next(w for w in _PERIODS if w >= step and (now - start) / w <= _MOST_PERIODS)
    periods = _periods(counts, start, now, width)
    steered = sum(c.pods_steered for c in counts)
    return Report(
        since=start,
        until=now,
        totals=_totals(rows, counts),
        incidents=tuple(rows),
        repeat_offenders=_offenders(rows, now),
        failed_checks=_failed_checks(rows),
        preferences=tuple(preferences(store, now)),
        period_seconds=width,
        periods=periods,
        notes=(*shared_trait_notes(store, now), *_notes(store, record, rows, steered, start, window)),
    )


def _whole(incident: Incident) -> Counts:
    return Counts(
        at=incident.since,
        pods_lost=incident.pods_lost,
        pods_avoidable=incident.avoidable,
        pods_steered=incident.distinct_pods_steered,
        evictions=incident.evictions,
    )


def _quarantine_rows(
    quarantines: list[tuple[NodeHealth, Incident]], store: Store, start: float, now: float
) -> list[Row]:
    """Return a row for each quarantine, except that a zone's or pool's takes in those of its nodes."""
    rows, taken = [], set[tuple[str, float]]()
    for health, incident in sorted(quarantines, key=lambda q: (not q[0].spec.domain, q[1].since)):
        if (health.name, incident.since) in taken:
            continue
        parts = parts_of(health.spec.domain, incident, store, now) if health.spec.domain else []
        parts = [(record, own) for record, own in parts if (record.name, own.since) not in taken]
        taken.update((record.name, own.since) for record, own in parts)
        row = _quarantine_row(health, incident, start, now)
        rows.append(_with_parts(row, [(health, incident), *parts], start, now) if parts else row)
    return rows


def _with_parts(row: Row, parts: list[tuple[NodeHealth, Incident]], start: float, now: float) -> Row:
    """Return a domain's row with the figures of all `parts`, of which the first is its own quarantine."""
    rows = [_quarantine_row(health, incident, start, now) for health, incident in parts]
    since, first_failure = min(r.since for r in rows), min(r.first_failure or r.since for r in rows)
    return replace(
        row,
        nodes=tuple(sorted({part.node for part in rows[1:]})),
        first_failure=first_failure,
        since=since,
        until=max(r.until for r in rows) if all(r.until for r in rows) else 0.0,
        seconds_to_detect=round(max(0.0, since - first_failure), 3),
        pods_lost=sum(r.pods_lost for r in rows),
        pods_avoidable=sum(r.pods_avoidable for r in rows),
        # A pod that avoids the domain and its nodes is in each of their counts.
        pods_steered=max(sum(i.distinct_pods_steered for _, i in parts), *(r.pods_steered for r in rows)),
        evictions=sum(incident.evictions for _, incident in parts),
        node_hours_out=round(sum(r.node_hours_out for r in rows), 4),
        gpu_hours_out=round(sum(r.gpu_hours_out for r in rows), 4),
    )


def _quarantine_row(health: NodeHealth, incident: Incident, start: float, now: float) -> Row:
    hours = max(0.0, (incident.until or now) - max(incident.since, start)) / HOUR
    detected = round(max(0.0, incident.since - incident.first_failure), 3)
    return Row(
        node=health.subject,
        kind=Kind.QUARANTINE,
        record=health.name,
        reason=incident.reason,
        basis=incident.basis,
        scope=str(incident.scope),
        mode=incident.mode,
        first_failure=incident.first_failure,
        since=incident.since,
        until=incident.until,
        seconds_to_detect=detected if incident.first_failure and incident.basis is not Basis.ADMIN else None,
        pods_lost=incident.pods_lost,
        pods_avoidable=incident.avoidable,
        pods_steered=incident.pods_steered,
        evictions=incident.evictions,
        node_hours_out=round(hours * incident.nodes, 4) if incident.scope.every_pod else 0.0,
        gpu_hours_out=round(hours * incident.gpus, 4),
    )


def _with_detours(
    quarantines: list[Row], detours: tuple[DetourIncident, ...], store: Store, now: float
) -> list[Row]:
    """Add a row for each detour. One whose lost pods a quarantine of its node counts is part of that row."""
    rows = list(quarantines)
    by_node: dict[str, list[int]] = {}
    for index, row in enumerate(rows):
        health = store.node_health.named("", row.record)
        inside = nodes_in(health.spec.domain, store) if health and health.spec.domain else ()
        for name in {row.node, *row.nodes, *(node.name for node in inside)}:
            by_node.setdefault(name, []).append(index)
    for detour in detours:
        own = (i for i in by_node.get(detour.node, ()) if rows[i].since <= detour.until)
        during = [i for i in own if not 0 < rows[i].until < detour.since]
        if during:
            row = rows[index := min(during, key=lambda i: (rows[i].node != detour.node, rows[i].since))]
            rows[index] = replace(
                row,
                pods_avoidable=row.pods_avoidable + detour.quarantine_avoidable,
                pods_steered=row.pods_steered + (0 if detour.pods_lost else detour.pods_steered),
            )
        if detour.pods_lost or (detour.pods_steered and not during):
            rows.append(_detour_row(detour, now))
    return rows


def _detour_row(incident: DetourIncident, now: float) -> Row:
    workloads = some(incident.workloads, limit=2)
    if len(incident.workloads) >= MAX_WORKLOADS:
        workloads = f"{', '.join(incident.workloads[:2])}, and at least {MAX_WORKLOADS - 2} more"
    return Row(
        node=incident.node,
        kind=Kind.DETOUR,
        namespace=incident.namespace,
        workloads=incident.workloads,
        reason=incident.reason,
        scope=f"{incident.namespace}: {workloads}",
        mode=incident.mode,
        first_failure=0.0,
        since=incident.since,
        until=incident.until if incident.until <= now else 0.0,
        pods_lost=incident.pods_lost,
        pods_avoidable=incident.pods_avoidable,
        pods_steered=incident.pods_steered,
    )


def _totals(rows: list[Row], counts: list[Counts]) -> Totals:
    detected = [row.seconds_to_detect for row in rows if row.seconds_to_detect is not None]
    return Totals(
        incidents=len(rows),
        quarantines=sum(row.kind is Kind.QUARANTINE for row in rows),
        detours=sum(row.kind is Kind.DETOUR for row in rows),
        pods_lost=sum(c.pods_lost for c in counts),
        pods_avoidable=sum(c.pods_avoidable for c in counts),
        pods_steered=sum(c.pods_steered for c in counts),
        evictions=sum(c.evictions for c in counts),
        free_retries=sum(c.free_retries for c in counts),
        jobs_saved=sum(c.jobs_saved for c in counts),
        jobs_saved_observed=sum(c.jobs_saved_observed for c in counts),
        node_hours_out=round(sum(row.node_hours_out for row in rows), 4),
        gpu_hours_out=round(sum(row.gpu_hours_out for row in rows), 4),
        median_seconds_to_detect=round(statistics.median(detected), 3) if detected else None,
        longest_seconds_to_detect=max(detected, default=None),
    )


def _periods(counts: list[Counts], start: float, now: float, width: int) -> tuple[Counts, ...]:
    """Add the counts up by period, with empty periods too. The first may be shorter than the others."""
    first, last = int(start // width), int(now // width)
    periods = [Counts(at=max(start, float(number * width))) for number in range(first, last + 1)]
    for entry in counts:
        index = min(max(int(entry.at // width), first), last) - first
        periods[index] = periods[index].plus(entry)
    return tuple(periods)


def _offenders(rows: list[Row], now: float) -> tuple[Offender, ...]:
    """Return the nodes that went bad more than once. Incidents that overlap count as one."""
    by_node: dict[str, list[Row]] = {}
    for row in reversed(rows):
        by_node.setdefault(row.node, []).append(row)
    found = []
    for node, own in by_node.items():
        times, end = 0, 0.0
        for row in own:
            times, end = times + (row.since > end), max(end, row.until or now)
        if times > 1:
            lost, hours = sum(row.pods_lost for row in own), sum(row.node_hours_out for row in own)
            found.append(Offender(node=node, incidents=times, pods_lost=lost, node_hours_out=round(hours, 4)))
    return tuple(
        sorted(found, key=lambda offender: (-offender.incidents, -offender.pods_lost, offender.node))
    )


def _failed_checks(rows: list[Row]) -> tuple[FailedCheck, ...]:
    found = (
        FailedCheck(check=check, meaning=meaning, incidents=len(own), pods_lost=sum(r.pods_lost for r in own))
        for check, meaning in MEANINGS.items()
        if (own := [row for row in rows if check_for(row.reason) == check])
    )
    return tuple(sorted(found, key=lambda failed: -failed.pods_lost))


def _notes(
    store: Store, record: IncidentHistory | None, rows: list[Row], steered: int, start: float, window: float
) -> Iterator[str]:
    """Yield what the figures are known to leave out.

    These cases cannot be seen from what is stored, so they get no note:

    - A steered or lost pod is missed if it, or the object that counted it, is deleted before a leader has
      stored the count. So are the evictions of the seconds before a leader is killed.
    - A pod that keeps crashing through two quarantines is in both rows, and once in the total.
    - While an older quarantine lasts elsewhere, a zone's row has the steered pods of whichever part of it
      steered most.
    - A workload gets no Detour record for a node that a quarantine keeps it off, so its pods there are in
      the total only if the quarantine counts them.
    - A deleted NodeHealth takes its quarantines and their hours with it. Their pods stay in the totals.
    """
    if window > KEPT_FOR:
        yield f"Only the last {KEPT_FOR // DAY} days are kept."
    if NodeHealth in store.unserved:
        yield "NodeHealths cannot be read, so no quarantine is listed."
    if not record and (rows or IncidentHistory in store.unserved):
        why = "cannot be read" if IncidentHistory in store.unserved else "has not been written"
        yield f"The IncidentHistory {why}, so the totals leave out detours, and count each quarantine whole."
    elif early := sum(row.since < start for row in rows):
        yield (
            f"{early} of the incidents began before {format_time(start)}. "
            "Their rows count all their pods, and the totals only those since then."
        )
    if sum(bool(row.pods_steered) for row in rows) > 1 and sum(row.pods_steered for row in rows) > steered:
        yield "A pod that avoids several nodes is steered in each of their rows, and once in the total."
    full = [
        health.subject
        for health in store.node_health
        if len(health.status.incidents) >= MAX_INCIDENTS and health.status.incidents[-1].since > start
    ]
    if full:
        yield (
            f"Only the newest {MAX_INCIDENTS} quarantines are kept of {some(sorted(full))}. "
            "Older ones are missing from the incidents and the hours out."
        )
    if record and record.status.dropped_until >= start:
        yield (
            f"Some detours that ended by {format_time(record.status.dropped_until)} were dropped for room. "
            "Their pods are still in the totals."
        )
    if record and record.status.inexact_at >= start:
        yield (
            f"Up to {format_time(record.status.inexact_at)}, not every pod could be tracked, "
            "so some may be missing or counted twice."
        )
