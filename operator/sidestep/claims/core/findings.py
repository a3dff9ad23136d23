"""What is wrong with a claim just now."""

import enum
from collections.abc import Iterator

import msgspec

from sidestep.claims.core import reservations
from sidestep.claims.core.snapshot import ClaimSnapshot, named_nodes
from sidestep.model.claim import Consumer
from sidestep.model.pod import Pod
from sidestep.model.record import some


class Reason(enum.StrEnum):
    STALE = "StaleReservation"
    MISSING = "MissingReservation"
    PINNED = "PinnedToBadNode"
    IDLE = "Idle"
    STUCK_DELETING = "StuckDeleting"
    TERMINATING = "HeldByTerminatingPod"
    FOREIGN = "ForeignConsumer"
    FULL = "FullyReserved"
    UNAVAILABLE = "UnavailableOnNode"
    WRONG_OWNER = "WrongOwner"
    NAMED_BY_FINISHED = "NamedByFinishedPod"


# Findings with the same key are the same trouble, seen at different times.
Key = tuple[Reason, Consumer | None]


class Finding(msgspec.Struct, frozen=True):
    reason: Reason
    detail: str
    # Whom it concerns, unless that is the claim as a whole.
    consumer: Consumer | None = None

    @property
    def key(self) -> Key:
        return self.reason, self.consumer


def diagnose(situation: ClaimSnapshot, now: float) -> list[Finding]:
    return [
        *_of_consumers(situation, now),
        *_of_pods(situation),
        *_of_finished(situation),
        *_of_claim(situation),
    ]


def _of_consumers(situation: ClaimSnapshot, now: float) -> Iterator[Finding]:
    for consumer in situation.claim.consumers:
        pod = situation.holder(consumer)
        if not consumer.is_pod:
            yield Finding(Reason.FOREIGN, f"reserved for {consumer}, which is not a pod", consumer)
        elif pod is None:
            fate = "has been replaced by another pod" if consumer.name in situation.pods else "is gone"
            yield Finding(Reason.STALE, f"reserved for {consumer}, which {fate}", consumer)
        elif reservations.done(pod):
            yield Finding(Reason.STALE, f"reserved for {consumer}, which has finished", consumer)
        elif 0 < pod.deleted_at <= now:  # A deletionTimestamp is the end of the grace period.
            detail = f"reserved for {consumer}, which is past its grace period on {pod.node}"
            yield Finding(Reason.TERMINATING, detail, consumer)


def _of_pods(situation: ClaimSnapshot) -> Iterator[Finding]:
    claim = situation.claim
    for pod in situation.wanting:
        who = reservations.consumer_of(pod)
        if reservations.wrongly_owned(claim, pod):
            owner = f"another object, {claim.controller}" if claim.controller else "nobody"
            yield Finding(Reason.WRONG_OWNER, f"made for {who} from a template, but owned by {owner}", who)
        elif not (claim.allocated and pod.node and pod.live):
            continue
        elif situation.nodes is not None and pod.node not in situation.nodes:
            yield Finding(Reason.UNAVAILABLE, f"{who} is bound to {pod.node}, out of the devices' reach", who)
        elif not reservations.reserved_for(claim, pod):
            yield Finding(Reason.MISSING, f"{who} is bound to {pod.node} without a reservation", who)


def _of_finished(situation: ClaimSnapshot) -> Iterator[Finding]:
    """The controller manager fights itself over these, unless a foreign consumer stops its clean-up."""
    claim = situation.claim
    if not (claim.allocated and situation.users) or not all(consumer.is_pod for consumer in claim.consumers):
        return
    for pod in situation.pods.values():
        if pod.finished and pod.node and not pod.deleted_at and reservations.names(pod, claim):
            who = reservations.consumer_of(pod)
            yield Finding(
                Reason.NAMED_BY_FINISHED, f"in use, and still named by {who}, which has finished", who
            )


def _of_claim(situation: ClaimSnapshot) -> Iterator[Finding]:
    claim = situation.claim
    if reservations.fully_reserved(claim):
        yield Finding(Reason.FULL, f"all {reservations.MAX_CONSUMERS} reservations are taken")
    if reservations.in_use(claim) or situation.users:
        return
    if claim.deleting and reservations.DELETE_PROTECTION in claim.finalizers:
        yield Finding(Reason.STUCK_DELETING, "deleted and unused, but still protected by its finalizer")
    elif not claim.allocated:
        return
    elif situation.nodes == frozenset():
        nodes = some(named_nodes(claim))
        where = f"on {nodes}, which is gone" if nodes else "where no node is left"
        yield Finding(Reason.PINNED, f"unreserved, and allocated {where}")
    elif pod := _avoider(situation):
        where = some(sorted(situation.nodes or ()))
        yield Finding(Reason.PINNED, f"unreserved, and allocated on {where}, which pod/{pod.name} avoids")
    else:
        yield Finding(Reason.IDLE, f"{some(claim.devices) or 'it is'} allocated, and reserved for nobody")


def _avoider(situation: ClaimSnapshot) -> Pod | None:
    """A waiting pod that has been steered off every node where the devices are."""
    if nodes := situation.nodes:
        return next((pod for pod in situation.wanting if nodes.issubset(pod.exclusions.nodes)), None)
    return None
