"""The one write that puts a claim's findings right."""

from collections.abc import Collection

import msgspec

from sidestep.claims.core import reservations
from sidestep.claims.core.findings import Finding, Key, Reason, diagnose
from sidestep.claims.core.snapshot import ClaimSnapshot
from sidestep.model.claim import Claim
from sidestep.model.record import Json


class Repair(msgspec.Struct, frozen=True, kw_only=True):
    before: Claim
    after: Claim
    findings: tuple[Finding, ...]

    @property
    def deallocates(self) -> bool:
        return self.before.allocated and not self.after.allocated

    @property
    def subresource(self) -> str:
        return "status" if self.before.finalizers == self.after.finalizers else ""

    @property
    def patch(self) -> Json:
        """A merge patch that fails if the claim has changed since it was judged."""
        meta: Json = {"uid": self.before.uid, "resourceVersion": str(self.before.version)}
        if not self.subresource:
            return {"metadata": {**meta, "finalizers": list(self.after.finalizers)}}
        status: Json = {"reservedFor": msgspec.to_builtins(list(self.after.consumers)) or None}
        if self.deallocates:
            # What drivers have reported is valid only for allocated devices.
            status.update(allocation=None, devices=None)
        return {"metadata": meta, "status": status}


def plan_repair(
    situation: ClaimSnapshot, due: Collection[Key], now: float, *, release_idle: bool
) -> Repair | None:
    """Repairs those of the `due` findings that still hold and can be repaired safely."""
    claim, findings = situation.claim, diagnose(situation, now)
    if repair := _of_reservations(situation, findings, due):
        return repair
    unused = (Reason.PINNED, Reason.STUCK_DELETING, *([Reason.IDLE] if release_idle else []))
    for finding in findings:
        if finding.key in due and finding.reason in unused:
            step = reservations.deallocate if claim.allocated else reservations.unprotect
            return Repair(before=claim, after=step(claim), findings=(finding,))
    return None


def plan_unprotect(claim: Claim) -> Repair | None:
    """The write that follows a deallocation, since a status write cannot touch finalizers.

    Left on, the finalizer would block a later deletion: the controller manager of 1.32 never notices one.
    """
    after = reservations.unprotect(claim)
    return Repair(before=claim, after=after, findings=()) if after != claim else None


def _of_reservations(
    situation: ClaimSnapshot, findings: list[Finding], due: Collection[Key]
) -> Repair | None:
    claim, repaired, freed = situation.claim, [], set()
    for finding in findings:
        if finding.reason is Reason.STALE and finding.consumer and finding.key in due:
            claim = reservations.unreserve(claim, finding.consumer)
            repaired.append(finding)
            freed.add(finding.consumer.uid)
    emptied = bool(repaired) and not reservations.in_use(claim)
    for finding in findings:
        # A pod that only a stale entry was covering gets its own at once, due or not.
        if (
            finding.reason is Reason.MISSING
            and finding.consumer
            and (finding.key in due or emptied or finding.consumer.uid in freed)
        ):
            reserved = reservations.reserve(claim, situation.pods[finding.consumer.name])
            if reserved != claim:
                claim = reserved
                repaired.append(finding)
    if not repaired:
        return None
    if not reservations.in_use(claim):
        if situation.users:
            # Dropping the entry but keeping the allocation would leak it: nobody deallocates after that.
            return None
        claim = reservations.deallocate(claim)
    return Repair(before=situation.claim, after=claim, findings=tuple(repaired))
