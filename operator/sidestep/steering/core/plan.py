"""The whole decision for one workload: a snapshot and a clock in, a plan with its reasons out."""

import math
from typing import NamedTuple

from msgspec.structs import replace

from sidestep.model.conditions import Condition, condition, stamped
from sidestep.model.detour import Detour
from sidestep.model.modes import Mode
from sidestep.model.times import format_duration
from sidestep.steering.core import evictions, gates
from sidestep.steering.core.avoidance import choose
from sidestep.steering.core.evictions import Eviction
from sidestep.steering.core.records import learn
from sidestep.steering.core.snapshot import Member, Snapshot

_NO_PATH = "Neither our webhook nor our gate sees its new pods, so they are not steered."


class Plan(NamedTuple):
    detour: Detour
    counted: list[Member]
    settled: list[str]
    adjustments: list[gates.Adjustment]
    # Blocked ones too, each with its reason.
    evictions: list[Eviction]
    # When to decide again if nothing changes; infinity for never.
    wake_at: float

    def due(self, now: float) -> list[Eviction]:
        return [eviction for eviction in self.evictions if not eviction.block and eviction.not_before <= now]


def decide(snapshot: Snapshot, now: float) -> Plan:
    lesson = learn(snapshot, now)
    detour = gates.back_off(lesson.detour, lesson.counted, snapshot, now)
    gated = [m for m in snapshot.members if m.pod.gates]
    adjustments = [adjustment for m in gated if (adjustment := gates.adjust(m, detour, snapshot.store, now))]

    wanted = evictions.for_stuck(sorted(lesson.stuck, key=_age), detour, snapshot, now)
    wanted += [e for m in snapshot.members if (e := evictions.for_stranded(m, detour, snapshot, now))]
    wanted = [eviction for eviction in wanted if eviction.member.pod.uid not in snapshot.evicted]
    wanted.sort(key=lambda eviction: _age(eviction.member))
    wanted = [_after_refusal(eviction, snapshot) for eviction in wanted]
    wanted = evictions.one_costly_at_a_time(wanted, snapshot)

    sample = _representative(snapshot)
    if sample:
        detour = replace(detour, mode=str(sample.subject.mode))
    conditions = (
        _steering(detour, sample, snapshot, now),
        _blocked(wanted),
        _backing_off(detour, sample, snapshot),
    )
    times = [
        *lesson.wake,
        *(gates.held_until(m, detour) for m in gated),
        *(eviction.not_before for eviction in wanted),
        detour.last_eviction_at + evictions.REPLACED_WITHIN if wanted else math.inf,
        *(entry.since + gates.LIFETIME for entry in detour.backoffs),
    ]
    return Plan(
        detour=replace(detour, conditions=stamped(conditions, detour.conditions, now)),
        counted=lesson.counted,
        settled=lesson.settled,
        adjustments=adjustments,
        evictions=wanted,
        wake_at=min((at for at in times if at > now), default=math.inf),
    )


def _age(found: Member) -> tuple[float, str]:
    return found.pod.created_at, found.pod.name


def _after_refusal(eviction: Eviction, snapshot: Snapshot) -> Eviction:
    refusal, retry_at = snapshot.refused.get(eviction.member.pod.uid, (None, 0.0))
    return eviction._replace(refusal=refusal, not_before=max(eviction.not_before, retry_at))


def _representative(snapshot: Snapshot) -> Member | None:
    """The pod that the workload's next one will most likely resemble."""
    found = [m for m in (*snapshot.members, *snapshot.failures) if not m.pod.exempt]
    return max(found, key=lambda m: (m.subject.mode, _age(m)), default=None)


def _steering(detour: Detour, sample: Member | None, snapshot: Snapshot, now: float) -> Condition:
    if not detour.nodes:
        return condition("Steering", False, "NothingAvoided", "No record is in force.")
    if sample is None:
        unknown = condition("Steering", True, "NoPods", "Its next pods will be judged when they come.")
        return next((c for c in detour.conditions if c.type == "Steering"), unknown)
    opt_in = sample.subject.opt_in
    avoidance = choose(sample.pod, sample.subject, detour, snapshot.store, now)
    if opt_in.mode < Mode.ENFORCE:
        text = f"The mode is {opt_in.mode}, set by {opt_in.decided_by}. New pods would be {avoidance}."
        return condition("Steering", False, str(opt_in.mode), text)
    if not snapshot.reaches(sample.pod):
        return condition("Steering", False, "NoSteeringPath", _NO_PATH)
    reason = (
        "Required" if not avoidance.preferred else "PartlyRequired" if avoidance.required else "OnlyPreferred"
    )
    return condition("Steering", True, reason, f"New pods are {avoidance}.")


def _blocked(wanted: list[Eviction]) -> Condition:
    blocked = [(eviction, eviction.obstacle) for eviction in wanted if eviction.obstacle]
    if not blocked:
        return condition("EvictionBlocked", False, "None", "No eviction is held back.")
    eviction, block = blocked[0]
    more = f" In all, {len(blocked)} pods are held back." if len(blocked) > 1 else ""
    text = f"{eviction.held_back_by(block)}.{more}"
    return condition("EvictionBlocked", True, block.reason, text)


def _backing_off(detour: Detour, sample: Member | None, snapshot: Snapshot) -> Condition:
    if not detour.backoffs:
        return condition("BackingOff", False, "None", "New pods are not delayed.")
    if sample and not snapshot.reaches(sample.pod):
        return condition("BackingOff", False, "NoSteeringPath", _NO_PATH)
    delay = format_duration(max(entry.delay_seconds for entry in detour.backoffs))
    enforced = detour.mode == str(Mode.ENFORCE)
    wait = "wait" if enforced else "would wait"
    text = f"Pods are rejected on nodes that they cannot avoid, so new ones {wait} {delay}."
    return condition("BackingOff", enforced, "SteeringRanOut" if enforced else detour.mode, text)
