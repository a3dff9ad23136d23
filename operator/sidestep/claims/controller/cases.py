"""Judges claims from the Store, and keeps the verdicts on those that have findings."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from cachetools import LRUCache

from sidestep.claims.controller.metrics import FINDINGS
from sidestep.claims.core import messages
from sidestep.claims.core.findings import Finding, Key, diagnose
from sidestep.claims.core.mode import consent, restraint
from sidestep.claims.core.repair import plan_repair
from sidestep.claims.core.report import NAME, Entry, Report
from sidestep.claims.core.snapshot import ClaimSnapshot, situation_of
from sidestep.claims.core.tracker import FindingTracker
from sidestep.kube.client import ApiError
from sidestep.kube.resources import Resource
from sidestep.model.claim import Claim
from sidestep.model.modes import Mode
from sidestep.model.optin import OptIn
from sidestep.model.pod import Pod
from sidestep.model.record import Ref
from sidestep.runtime.manager import Runtime, report

# With the owner cache's 5 s, this keeps a changed annotation's effect within 10 s.
RECHECK = 4.0


@dataclass(frozen=True, kw_only=True)
class Case:
    claim: Claim
    entries: tuple[Entry, ...] = ()
    # The findings to repair now.
    due: frozenset[Key] = frozenset()
    # Seconds until it should be judged again, even if nothing is heard of it.
    again: float = RECHECK


class Cases:
    def __init__(
        self, runtime: Runtime, resource: Resource, listener: Callable[[Case | None, Case | None], None]
    ) -> None:
        """`listener(old, new)` hears of every verdict, whoever asked for it."""
        self.patience = FindingTracker()
        # A workload's opt-in must outlast its pod, since that is when a reservation goes stale.
        self.departed: LRUCache[str, Pod] = LRUCache(maxsize=10_000)
        self._runtime = runtime
        self._store = runtime.store
        self._resource = resource
        self._listener = listener
        self._open: dict[str, dict[str, Case]] = {}

    def within(self, namespace: str) -> dict[str, Case]:
        return dict(self._open.get(namespace, {}))

    def get(self, namespace: str, name: str) -> Case | None:
        return self._open.get(namespace, {}).get(name)

    def close_all(self) -> None:
        """A new term as leader must not trust clocks that ran while it was not looking."""
        for namespace in list(self._open):
            for name in self.within(namespace):
                self._keep(namespace, name, None)

    def event(self, claim: Claim, reason: str, message: str, *, warning: bool = False) -> None:
        about = Ref(self._resource.api_version, self._resource.kind, claim.name, claim.uid)
        self._runtime.writer.event(about, claim.namespace, reason, message, warning=warning)

    async def judge(self, namespace: str, name: str) -> Case | None:
        claim, case, now = self._store.claims.named(namespace, name), None, time.time()
        if claim:
            situation = situation_of(claim, self._store)
            findings = diagnose(situation, now)
            ages = self.patience.observe(claim.uid, findings, time.monotonic())
            if findings:
                try:
                    case = await self._weigh(situation, findings, ages, now)
                except ApiError as error:
                    # Without its owners the mode is not known: say what was said before, and repair nothing.
                    report("claims", error)
                    old = self.get(namespace, name)
                    case = Case(claim=claim, entries=old.entries if old else ())
            elif any(pod.deleted_at for pod in situation.users):
                case = Case(claim=claim)  # No event will tell when the grace period has ended.
        self._keep(namespace, name, case)
        return case

    async def _weigh(
        self, situation: ClaimSnapshot, findings: list[Finding], ages: dict[Key, float], now: float
    ) -> Case:
        claim, settings = situation.claim, self._store.defaults
        due = {key for key, age in ages.items() if age >= settings.claims_after}
        again = min([RECHECK, *(settings.claims_after - age for key, age in ages.items() if key not in due)])
        # What is in the report stays there while a new leader's clocks catch up.
        stored = self._store.table(Report).named(claim.namespace, NAME)
        reported = {entry.reason for entry in (stored.entries if stored else ()) if entry.claim == claim.name}
        reported -= {reason for reason, _ in due}
        shown = [finding for finding in findings if finding.key in due or finding.reason in reported]
        if not shown:
            return Case(claim=claim, again=again)
        opinion = await self._opinion(situation, now)
        if opinion.mode is Mode.DISABLED:
            return Case(claim=claim)

        keys = {finding.key for finding in shown}
        repair = plan_repair(situation, keys, now, release_idle=settings.release_idle_claims)
        possible = keys.intersection(finding.key for finding in repair.findings) if repair else set()
        if opinion.mode is Mode.ENFORCE:
            withheld = self.patience.contested(repair, time.monotonic()) if repair else {}
        else:
            withheld = dict.fromkeys(possible, restraint(opinion))
        return Case(
            claim=claim,
            entries=messages.entries(claim.name, shown, withheld),
            due=frozenset((possible & due).difference(withheld)),
            again=again,
        )

    async def _opinion(self, situation: ClaimSnapshot, now: float) -> OptIn:
        claim, owners = situation.claim, self._runtime.owners
        pods = [
            *situation.wanting,
            *filter(None, (situation.holder(c) or self.departed.get(c.uid) for c in claim.consumers)),
        ]
        # Siblings have one opinion between them.
        distinct = {(pod.controller, tuple(pod.annotations.items())): pod for pod in pods}
        chains = [(pod, await owners.chain(claim.namespace, pod.controller)) for pod in distinct.values()]
        # A pod that owns the claim is among those already, and reading it would be a call per pod.
        spoken_for = any(pod.ref == claim.controller for pod in pods)
        above = () if spoken_for else await owners.chain(claim.namespace, claim.controller)
        opinions = consent(claim, above, chains, self._store, now)
        for opinion in opinions:
            for reason, message in opinion.warnings:
                self.event(claim, reason, message, warning=True)
        return opinions[0]

    def _keep(self, namespace: str, name: str, case: Case | None) -> None:
        cases = self._open.setdefault(namespace, {})
        if old := cases.pop(name, None):
            for entry in old.entries:
                FINDINGS.labels(entry.reason).dec()
            if not case or case.claim.uid != old.claim.uid:
                self.patience.forget(old.claim.uid)
        if case:
            cases[name] = case
            for entry in case.entries:
                FINDINGS.labels(entry.reason).inc()
                if not (old and entry in old.entries):
                    self.event(case.claim, entry.reason, entry.message, warning=True)
        if not cases:
            del self._open[namespace]
        self._listener(old, case)
