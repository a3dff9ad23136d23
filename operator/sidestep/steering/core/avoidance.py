"""Decides which avoided nodes a pod is required to stay off, and which it only prefers to avoid.

A required exclusion is frozen into the pod. So it takes evidence that justifies a wait, or else free room on
another node, and a way to take it back: see `release.py`.
"""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from sidestep.model.base import names
from sidestep.model.base.record import some
from sidestep.model.crds.detour import Detour, NodeRecord
from sidestep.model.pods import kueue
from sidestep.model.pods.pod import Pod
from sidestep.model.store.store import Store
from sidestep.model.workloads.workload import PodWorkload
from sidestep.nodehealth.verdict.suspects import is_current
from sidestep.scheduling.eligibility import Eligible
from sidestep.scheduling.fit import may_preempt
from sidestep.steering.core.free_retries import failed_other_jobs, recent_records
from sidestep.steering.core.node_match import label_value
from sidestep.steering.core.pod_checks import PodChecks
from sidestep.steering.core.quarantines import (
    covers,
    domains_among,
    eligible_among,
    has_probe_fault,
    nodes_with_devices,
    steering_preferences,
    steering_quarantines,
    target_of,
)
from sidestep.steering.core.release import release_label, why_no_release_term

_KEEP_ONE = "it must keep one eligible node"
_NONE_ELIGIBLE = "no node is eligible just now"
_KARPENTER = "no other node is known to have room, and Karpenter adds none for a pod that names a hostname"
_OTHER_REVISION = "only another revision has failed there, and nothing shows that the node is at fault"
_PREEMPTS = "it could preempt other pods, and no probe has found a fault there"
_THIN = "the evidence is too thin to make a pod wait"
# For a new pod, free room is looked for on this many nodes. Missing it costs a preference or a release term.
_QUICK_LOOK = 500


class Avoidance(NamedTuple):
    """The nodes, and the domains as KEY=VALUE, that a pod's required and preferred affinity will exclude."""

    required: tuple[str, ...] = ()
    preferred: tuple[str, ...] = ()
    # Why the preferred ones are not required.
    why: str = ""
    # The key of the node label that will take the required ones back, if replacing the pod will not.
    release: str = ""
    # The preferred ones that only the risk of a preemption, or of an endless wait, keeps from being required.
    too_risky: tuple[str, ...] = ()
    # Further nodes to prefer against, for a doubt, an experiment or other Jobs' free retries. No eviction or
    # back-off depends on them.
    doubted: tuple[str, ...] = ()

    @property
    def likely_to_hold(self) -> tuple[str, ...]:
        """The targets that the pod must avoid, or is asked to with good prospects."""
        return (*self.required, *self.too_risky)

    def __str__(self) -> str:
        parts = [f"required to avoid {some(sorted(self.required))}"] if self.required else []
        if self.preferred:
            parts.append(f"only asked to avoid {some(sorted(self.preferred))}, because {self.why}")
        return "; ".join(parts) or "free to go anywhere"


def choose(
    pod: Pod,
    workload: PodWorkload,
    detour: Detour | None,
    store: Store,
    now: float,
    checks: PodChecks,
    *,
    keeping: tuple[str, ...] = (),
    need_room: str = "",
    ahead: int = 0,
) -> Avoidance:
    """Split the quarantines and the workload's records into required and preferred exclusions.

    The pod always keeps an eligible node, and quarantines are required first. `keeping` is what the pod
    already has as required, which cannot be undone. `need_room` is a reason to require a node only if the
    others have free room, after `ahead` evicted siblings have taken theirs.
    """
    choice = _Choice(pod, workload, detour, store, now, keeping, checks)
    if choice.required:
        choice.limit_to_free_room(need_room, ahead)
        choice.prevent_preemption()
    if choice.required:
        choice.add_release_label(ahead)
    result = choice.result()
    doubted = steering_preferences(pod, store, now, crashes=workload.settings.crashes)
    if doubted := [*dict.fromkeys((*doubted, *failed_other_jobs(pod, store, now)))]:
        return result._replace(doubted=_worth_a_term(doubted, result, pod, workload, store, checks))
    return result


def _worth_a_term(
    doubted: list[str], avoidance: Avoidance, pod: Pod, workload: PodWorkload, store: Store, checks: PodChecks
) -> tuple[str, ...]:
    """Return the doubted nodes that the pod could use and does not avoid already, leaving it another."""
    avoided = (*avoidance.required, *avoidance.preferred)
    constraints, eligible = checks.nodes_for(pod, [])
    nodes = [name for name in doubted if name in eligible and not covers(avoided, name, store)]
    nodes = _leaving_one(nodes, avoided, eligible)
    if store.karpenter and not all(label_value(name, store) for name in nodes):
        # Karpenter adds no node for a pod that names a hostname.
        excluded = frozenset(eligible_among((*avoided, *nodes), eligible))
        needed = checks.places_needed(pod, workload)
        if not checks.has_room(pod, needed, constraints, eligible, excluded, _QUICK_LOOK + len(excluded)):
            nodes = [name for name in nodes if label_value(name, store)]
    return tuple(nodes)


def may_wait_for(
    pod: Pod, workload: PodWorkload, detour: Detour, store: Store, now: float, checks: PodChecks
) -> Avoidance:
    """Return as required the exclusions that still justify the wait of a pod that fits nowhere else."""
    choice = _Choice(pod, workload, detour, store, now, (), checks)
    choice.only_prefer(choice.thin, _THIN)
    choice.prevent_preemption()
    return choice.result()


class _Choice:
    """One pod's exclusions. It begins with all that the evidence allows, and each step requires fewer."""

    def __init__(
        self,
        pod: Pod,
        workload: PodWorkload,
        detour: Detour | None,
        store: Store,
        now: float,
        keeping: tuple[str, ...],
        checks: PodChecks,
    ) -> None:
        self._pod, self._workload, self._store = pod, workload, store
        self._keeping, self._checks = keeping, checks
        # The quarantined targets, and the nodes that only the workload's own records name.
        self._quarantined: list[str] = []
        self._own: dict[str, NodeRecord] = {}
        self._why = self._release = ""
        self._unconvicted: list[str] = []
        self._too_risky: list[str] = []
        self.required: list[str] = []
        # Those of `required` that must not make the pod wait.
        self.thin: list[str] = []

        records = {r.name: r for r in detour.avoided(now) if is_current(r, store)} if detour else {}
        retried = {r.name: r for r in recent_records(pod, store, now)}
        self._retried, records = retried.keys(), retried | records
        quarantines = steering_quarantines(pod, workload, store, now)
        if pod.exempt or not (quarantines or set(records).difference(keeping)):
            return
        self._constraints, self._eligible = checks.nodes_for(pod, list(records))
        usable = [q for q in quarantines if self._eligible.could_use(q.domain or q.name)]
        if pod.claims and not records:
            self._constraints, self._eligible = checks.nodes_for(pod, nodes_with_devices(usable, store))
        self._collect([*dict.fromkeys(map(target_of, usable))], records)

        doubt = pod.placement.opaque or self._constraints.doubt
        if kueue.may_narrow(pod.gates, pod.labels):
            doubt = "Kueue may yet narrow its nodes"
        if doubt:
            self._why = f"its eligible nodes cannot be known: {doubt}"
            return
        firm = _leaving_one(self._quarantined, keeping, self._eligible)
        self.required = list(firm)
        if self._own:
            # What is kept counts towards the percentage, unless a quarantine accounts for it.
            quarantined = {target_of(q) for q in quarantines}.intersection(keeping)
            self._require_own(detour or Detour(workload=workload.ref), (*quarantined, *firm), now)
        if len(firm) < len(self._quarantined):
            self._why = _KEEP_ONE if self._eligible.count(up_to=1) else _NONE_ELIGIBLE

    def _collect(self, closed: list[str], records: dict[str, NodeRecord]) -> None:
        """Note the targets that need a term, and that a term may name."""
        store, keeping = self._store, self._keeping
        closed = [target for target in closed if target not in keeping]
        if domains := domains_among((*closed, *keeping)):
            # A node of an avoided domain needs no term of its own.
            closed = [target for target in closed if target in domains or not covers(domains, target, store)]
        settled = {*keeping, *closed}
        own = [name for name in records if name not in settled and not covers(domains, name, store)]
        unnamed: Collection[str] = ()
        if store.karpenter:
            by_hostname = {t for t in (*closed, *own) if t not in domains and not label_value(t, store)}
            if by_hostname and not self._has_room(1, (*closed, *own), quick=False):
                unnamed, self._why = by_hostname, _KARPENTER
        self._quarantined = [target for target in closed if target not in unnamed]
        self._own = {name: records[name] for name in own if name not in unnamed}

    def _require_own(self, detour: Detour, quarantined: tuple[str, ...], now: float) -> None:
        """Add the nodes that the workload's own records allow to be required."""
        pod, store = self._pod, self._store
        convicted = {name for name in self._own if has_probe_fault(name, pod, store, now)}
        binding = [
            name
            for name, r in self._own.items()
            if name in convicted or name in self._retried or _binds(r, pod, detour)
        ]
        if len(binding) < len(self._own):
            self._why = _OTHER_REVISION
        # A pod that went back to where its Job has just had a free retry would waste the next one.
        unlimited = self._retried or _free_of_percentage(pod, detour, now)
        percent = 100 if unlimited else self._workload.settings.max_avoided_percent
        added, limited_by = _within_percent(binding, self._keeping, quarantined, self._eligible, percent)
        if len(added) < len(binding):
            self._why = limited_by
        self.required += added
        self._unconvicted = [name for name in added if name not in convicted]
        self.thin = [name for name in self._unconvicted if not self._own[name].persistent]

    def only_prefer(self, targets: Collection[str], why: str) -> None:
        if targets:
            self.required = [target for target in self.required if target not in targets]
            self.thin = [target for target in self.thin if target not in targets]
            self._why = why

    def _decline_risk(self, targets: Collection[str], why: str) -> None:
        risky = [target for target in self.required if target in targets]
        self._too_risky += risky
        self.only_prefer(risky, why)

    def prevent_preemption(self) -> None:
        """Only prefer what no probe has convicted, if the pod could preempt: free room is not reserved."""
        if self._unconvicted and may_preempt(self._pod, self._store):
            self._decline_risk(self._unconvicted, _PREEMPTS)

    def limit_to_free_room(self, need_room: str, ahead: int) -> None:
        """Only prefer what would leave the pod and its unbound siblings without room, unless it may wait."""
        # With only some namespaces watched, room is unknown. The scheduler's answer then decides.
        if not (need_room or (self.thin and not self._store.partial)):
            return
        needed = ahead + self._checks.places_needed(self._pod, self._workload)
        whom = f"{needed} pods" if needed > 1 else "it"
        own = [name for name in self.required if name in self._own]
        for targets in (self.thin, own, self.required) if need_room else (self.thin,):
            if targets and not self._has_room(needed, self.required, quick=not need_room):
                why = f"the other eligible nodes are not known to have room for {whom}, and "
                self.only_prefer(targets, why + (need_room or _THIN))

    def add_release_label(self, ahead: int) -> None:
        """Give the pod a release label if it needs one, and only prefer what nothing could take back."""
        pod, store = self._pod, self._store
        no_release_term = why_no_release_term(pod, store)
        own = any(name in self._own for name in self.required)
        # The check for room has misled us before, so replacing such a pod could go on for ever.
        again = [name for name in self.thin if self._own[name].left_pod_waiting]
        if self._checks.replaced_for_free(pod, self._workload):
            if no_release_term:
                self.only_prefer(again, f"{_THIN}, and {no_release_term}")
                return
            if not (again or self._expected_to_wait(ahead)):
                return
        elif no_release_term:
            self._decline_risk(self.required, f"it could not be replaced for free, and {no_release_term}")
            return
        self._release = release_label(pod, self._workload, self.required, store, own_records=own)

    def _expected_to_wait(self, ahead: int) -> bool:
        """Check whether another controller's gate holds the pod, or no other node is seen to have room."""
        pod = self._pod
        if not names.OUR_GATES.issuperset(pod.gates):
            return True
        if self.thin and not self._store.partial:  # Room has been found already.
            return False
        needed = ahead + self._checks.places_needed(pod, self._workload)
        return not self._has_room(needed, self.required, quick=True)

    def _has_room(self, needed: int, targets: Iterable[str], *, quick: bool) -> bool:
        excluded = frozenset(eligible_among((*self._keeping, *targets), self._eligible))
        look_at = _QUICK_LOOK + len(excluded) if quick else None
        return self._checks.has_room(self._pod, needed, self._constraints, self._eligible, excluded, look_at)

    def result(self) -> Avoidance:
        required = set(self.required)
        preferred = tuple(target for target in (*self._quarantined, *self._own) if target not in required)
        kept_too = (*self._keeping, *self.required)
        return Avoidance(kept_too, preferred, self._why, self._release, tuple(self._too_risky))


def _binds(record: NodeRecord, pod: Pod, detour: Detour) -> bool:
    """Check whether the pod's own revision has failed there, or one that did has since started elsewhere."""
    return pod.revision in record.revisions or not set(record.revisions).isdisjoint(detour.proven)


def _free_of_percentage(pod: Pod, detour: Detour, now: float) -> bool:
    """Check whether the revision has started since its failures, or the pod may replace one that we evict."""
    moving = now < detour.moving_until and any(record.revision == pod.revision for record in detour.nodes)
    return moving or pod.revision in detour.proven


def _leaving_one(targets: list[str], keeping: tuple[str, ...], eligible: Eligible) -> list[str]:
    """Return the targets that can be required, taken in order, so that an eligible node is left."""

    def leaves_one(chosen: Iterable[str]) -> bool:
        excluded = len(eligible_among((*keeping, *chosen), eligible))
        return eligible.count(up_to=excluded + 1) > excluded

    if leaves_one(targets):
        return targets
    chosen: list[str] = []
    left = set(eligible) - eligible_among(keeping, eligible)
    for target in targets:
        if len(covered := eligible_among((target,), eligible) & left) < len(left):
            chosen.append(target)
            left -= covered
    return chosen


def _within_percent(
    nodes: list[str], keeping: tuple[str, ...], quarantined: tuple[str, ...], eligible: Eligible, percent: int
) -> tuple[list[str], str]:
    """Return the nodes that can be required on the workload's own evidence, and why no more can.

    The percentage is of the eligible nodes that are not `quarantined`.
    """
    closed = eligible_among(quarantined, eligible)
    candidates = [name for name in nodes if name in eligible]
    kept = len(eligible_among(keeping, eligible) - closed)
    # Stop counting once there are enough eligible nodes to require every candidate.
    enough = (len(candidates) + kept) * 100 // max(percent, 1) + 1
    count = eligible.count(up_to=len(closed) + enough) - len(closed)
    limit = min(count - 1, max(1, count * percent // 100))
    added = candidates[: max(0, limit - kept)]
    if count > kept:
        # Excluding a cordoned or tainted node costs nothing, and it may come back still broken.
        added += [name for name in nodes if name not in eligible]
    if not count:
        return added, _NONE_ELIGIBLE
    if limit >= count - 1:
        return added, _KEEP_ONE
    return (
        added,
        f"at most {percent}% of its eligible nodes are excluded until a pod of its revision has started",
    )
