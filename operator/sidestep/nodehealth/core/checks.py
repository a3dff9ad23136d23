"""The two sequences of probes: one that decides on a quarantine, and one that decides on its end."""

from dataclasses import dataclass, field

from sidestep.model.crds.nodehealth import EVERY_POD, Result, Scope
from sidestep.model.crds.policy import Settings
from sidestep.model.store.outages import Outages
from sidestep.nodehealth.core.probes import Outcome, Probe, patience

FIRST_REST, LONGEST_WAIT = 5.0, 120.0
FIRST_RECHECK = 10.0
# A quarantine lapses when no probe could run for this long.
LAPSE_AFTER = 1800.0
IDLE_NODE_WAIT = 3600.0
_WINDOW, _FAILURES = 6, 3
# For a node that may fail only now and then: the failures that convict it, and the passes in a row that
# clear or release it, or make a control. One that fails three pods in ten gets those once in 5,000 tries.
_SCATTERED_FAILURES, MANY_PASSES, _MOST_RESULTS = 5, 24, 80
_BETWEEN_MANY_PASSES = 1.0
# How often a probe must pass at the start, where users' pods have failed again since it last did.
_PASSES_WHEN_THOROUGH = 12
LONGEST_DOUBT = 60.0
_MAX_RELAPSES = 9
# The waits after a probe that found no room, or was preempted, before its check is put off.
_QUICK_RETRIES = (0.0, 0.0, 0.1, 0.3, 1.0)


@dataclass
class Check:
    """Repeats one probe on an accused node until it has clearly passed or clearly failed."""

    probe: Probe
    not_before: float = 0.0
    # A device's or an admin's probe says nothing new until the built-in one has passed.
    awaits_sandbox: bool = False
    results: list[Result] = field(default_factory=list)
    # When the first failure of this round ended, and when the last one began.
    failing_since: float = 0.0
    last_failure_began: float = 0.0
    last_failure: Outcome | None = None
    # The pods that would fail as the last probe did.
    scope: Scope = EVERY_POD
    # How long the slowest of the failures since the last pass took.
    longest_failure: float = 0.0
    retry_delay: float = FIRST_REST
    misses: int = 0
    # When its node was first accused, which is its place in the queue.
    wanted_since: float = 0.0
    # Users' pods keep failing there, so a pass or two may be luck.
    thorough: bool = False
    # Until when new pods prefer other nodes; None while nothing has failed, and 0 after a verdict.
    doubt_until: float | None = None
    # It fails on a node that is alone in its pool, and has only ever passed in other pools. No verdict can
    # follow, so the doubt lasts, and the probe is repeated ever less often.
    set_aside: bool = False

    def record(self, outcome: Outcome, began: float, now: float) -> None:
        self.results.append(outcome.result)
        self.misses = 0
        if outcome.result is Result.FAILED:
            self.failing_since = self.failing_since or now
            self.last_failure_began, self.last_failure = began, outcome
            self.longest_failure = max(self.longest_failure, now - began)
        else:
            self.last_failure, self.longest_failure = None, 0.0

    def patience(self, settings: Settings) -> float:
        """Return how long the next probe may wait for its sandbox. One long wait in vain shows a hang."""
        return patience(settings) if self.longest_failure < self.probe.timeout(settings) else 0.0

    @property
    def failed(self) -> bool:
        """Check for three failures among the last six results, or five of 24, the newest being one."""
        window = self.results[-_WINDOW:]
        scattered = self.thorough and self.results[-MANY_PASSES:].count(Result.FAILED) >= _SCATTERED_FAILURES
        return window[-1:] == [Result.FAILED] and (window.count(Result.FAILED) >= _FAILURES or scattered)

    @property
    def passed(self) -> bool:
        """Check for a pass at the first try, or for too many passes to leave room for a conviction."""
        results = self.results
        if Result.FAILED not in results:
            return len(results) >= (_PASSES_WHEN_THOROUGH if self.thorough else 1)
        if self.thorough:
            return Result.FAILED not in results[-MANY_PASSES:] or len(results) >= _MOST_RESULTS
        if results[-_WINDOW:].count(Result.PASSED) > _WINDOW - _FAILURES:
            return True
        return len(results) >= 2 * _WINDOW and not self.failed

    @property
    def intermittent(self) -> bool:
        return Result.PASSED in self.results

    @property
    def retrying(self) -> bool:
        return 0 < self.misses < len(_QUICK_RETRIES)

    def retry_soon(self, now: float) -> bool:
        """Keep the results so far and try again, a few times. Return False once those are used up.

        A bad node frees its devices as fast as it rejects pods, so the probe has to compete for one.
        """
        if self.misses >= len(_QUICK_RETRIES):
            return False
        self.not_before = now + _QUICK_RETRIES[self.misses]
        self.misses += 1
        return True

    def retry_later(self, now: float) -> None:
        """Start over after a wait, which doubles each time."""
        self.results, self.failing_since, self.longest_failure = [], 0.0, 0.0
        self.not_before = now + self.retry_delay
        self.retry_delay = min(2 * self.retry_delay, IDLE_NODE_WAIT if self.set_aside else LONGEST_WAIT)
        if self.set_aside:
            self.doubt_until = self.not_before + LONGEST_WAIT
        elif self.doubt_until is not None:
            self.doubt_until = 0.0


@dataclass
class Recheck:
    """Schedules the probes of a quarantined node or domain, and says when they release it."""

    due_at: float
    delay: float = FIRST_RECHECK
    last_at: float = 0.0
    # When its present run of passes began; 0 if the last probe did not pass.
    passing_since: float = 0.0
    passes: int = 0
    # Since when no probe could run; 0 if the last one could.
    blocked_since: float = 0.0
    # For the check with controls that comes before a repair: when it began, and when it next may.
    confirming_since: float = 0.0
    confirm_not_before: float = 0.0

    def record(
        self, result: Result, now: float, *, relapses: int, idle: bool = False, intermittent: bool = False
    ) -> bool:
        """Schedule the next probe, and return whether the passes have lasted long enough for a release.

        `idle` says that an autoscaler might remove the node, which frequent probes would keep it from doing.
        """
        self.last_at = now
        self.blocked_since = (self.blocked_since or now) if result is Result.INCONCLUSIVE else 0.0
        if result is Result.PASSED:
            self.passing_since = self.passing_since or now
            needed = FIRST_RECHECK * 2.0 ** min(relapses, _MAX_RELAPSES)
            left = self.passing_since + needed - now
            self.due_at = now + min(left, max(FIRST_RECHECK, needed / 4), LONGEST_WAIT)
            self.passes += 1
            if intermittent and self.passes < MANY_PASSES:
                self.due_at = now + _BETWEEN_MANY_PASSES
                return False
            return left <= 0
        if result is Result.FAILED:
            self.passing_since, self.passes = 0.0, 0
        self.delay = min(2 * self.delay, LONGEST_WAIT)
        self.due_at = now + (IDLE_NODE_WAIT if idle and result is Result.FAILED else self.delay)
        return False

    def recheck_now(self, now: float) -> None:
        """Probe at once on a sign of repair, but no more often than a node that passes would be."""
        if not self.passing_since:
            self.due_at = min(self.due_at, max(now, self.last_at + FIRST_REST))

    def lapsed(self, now: float, outages: Outages) -> bool:
        return bool(self.blocked_since) and now >= outages.deadline(self.blocked_since, LAPSE_AFTER)
