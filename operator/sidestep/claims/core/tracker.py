"""When a finding is due, and when to stop repairing it."""

from collections.abc import Hashable, Iterable

from cachetools import LRUCache

from sidestep.claims.core.findings import Finding, Key, Reason
from sidestep.claims.core.repair import Repair

MAX_REPEATS = 3
REPEAT_WINDOW = 3600.0
MAX_CONFLICTS = 5


class FindingTracker:
    """Claims are known by UID. A finding's clock starts again whenever it has been absent."""

    def __init__(self) -> None:
        self._since: dict[str, dict[Key, float]] = {}
        self._conflicts: dict[str, int] = {}
        self._made: LRUCache[Hashable, list[float]] = LRUCache(maxsize=20_000)

    def observe(self, claim: str, findings: Iterable[Finding], now: float) -> dict[Key, float]:
        """Takes all of the claim's findings, and returns the age of each."""
        known = self._since.pop(claim, {})
        since = {finding.key: known.get(finding.key, now) for finding in findings}
        if since:
            self._since[claim] = since
        return {key: now - start for key, start in since.items()}

    def forget(self, claim: str) -> None:
        self._since.pop(claim, None)
        self._conflicts.pop(claim, None)

    def conflicted(self, claim: str) -> None:
        """Someone else is at work on a claim that keeps changing, and gets another turn."""
        self._conflicts[claim] = self._conflicts.get(claim, 0) + 1
        if self._conflicts[claim] >= MAX_CONFLICTS:
            self.forget(claim)

    def repaired(self, repair: Repair, now: float) -> None:
        self._conflicts.pop(repair.before.uid, None)
        for finding in repair.findings:
            self._since.get(repair.before.uid, {}).pop(finding.key, None)
            attempt = _attempt(repair, finding)
            self._made[attempt] = [*self._made.get(attempt, ()), now][-MAX_REPEATS:]

    def contested(self, repair: Repair, now: float) -> dict[Key, str]:
        """The parts of the repair that something has undone before, each with the words for that."""
        found = {}
        for finding in repair.findings:
            times = self._made.get(_attempt(repair, finding), [])
            if times and finding.reason is Reason.STALE:
                # While a claim stays allocated, the controller manager reserves it again for a finished pod.
                found[finding.key] = (
                    "it was removed once and came back. kube-controller-manager does that until a finished "
                    "pod is deleted"
                )
            elif len(times) == MAX_REPEATS and now - times[0] < REPEAT_WINDOW:
                found[finding.key] = f"something has undone this repair {MAX_REPEATS} times within an hour"
        return found


def _attempt(repair: Repair, finding: Finding) -> Hashable:
    """It is a new attempt once the finished pod has gone, or once the allocation can go too."""
    return repair.before.uid, finding, repair.deallocates
