"""Finds gangs that have failed as a whole, and tells which of their nodes was at fault.

A gang is the pods of a multi-node Job, JobSet or training job. The one that exits first is often a victim,
while the culprit hangs until it is stopped. So all of a failed gang's nodes are accused.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from sidestep.model.base.record import Ref, some
from sidestep.model.crds.nodehealth import Basis, Result
from sidestep.model.pods.group_restarts import group_keys
from sidestep.model.pods.owner import Chain
from sidestep.model.pods.pod import Pod
from sidestep.model.store.store import Store
from sidestep.nodehealth.core.accusations import Accusation
from sidestep.nodehealth.core.case import Case, quarantine_for
from sidestep.nodehealth.core.controls import ProbeLog
from sidestep.nodehealth.core.probes import checks_for
from sidestep.nodehealth.core.targets import could_run, free_devices
from sidestep.nodehealth.verdict.quarantine import in_scope
from sidestep.nodehealth.verdict.wording import cause

FELL_WITH_ITS_GANG = Accusation("GangFailed", "it ended with the other pods of its workload", False, True)
# The others must go down within this time of the first.
_FALLS_WITHIN = 60.0
# Nodes with no verdict are waited for this long from the fall; longer if one may yet prove the culprit.
_SHORT_WAIT, _LONGEST_WAIT = 40.0, 600.0
_MAX_GANGS, _MAX_IN_NAMESPACE = 200, 20
_LOOK_EVERY = 1.0
_JOB_SET_LABELS, _JOB_SET_VERSION = "jobset.sigs.k8s.io/", "jobset.x-k8s.io/v1alpha2"


class GangVerdict(NamedTuple):
    """What the checks of a failed gang's nodes found. `pod` is the one that failed first."""

    pod: Pod
    culprits: tuple[str, ...]
    message: str

    def workload(self, chain: Chain) -> Ref:
        """Return the pod's top owner. A JobSet that restarts deletes its Jobs, which cuts the chain short."""
        labels, top = self.pod.labels, chain[-1].ref if chain else self.pod.ref
        if top.kind == "Job" and (name := labels.get(f"{_JOB_SET_LABELS}jobset-name")):
            return Ref(_JOB_SET_VERSION, "JobSet", name, labels.get(f"{_JOB_SET_LABELS}jobset-uid", ""))
        return top


@dataclass(slots=True)
class _Gang:
    first: Pod
    failed_at: float
    # The pods that were running with the first, as they were then, and those that have ended since.
    others: list[Pod]
    down: set[str] = field(default_factory=set)
    succeeded: set[str] = field(default_factory=set)
    fell_at: float = 0.0


class Gangs:
    """`cases` are the Monitor's open ones."""

    def __init__(self, store: Store, log: ProbeLog, cases: dict[str, Case]) -> None:
        self._store = store
        self._log = log
        self._cases = cases
        # Those that may be falling, by what their pods share; and those whose nodes are being checked.
        self._falling: dict[object, _Gang] = {}
        self._fallen: list[_Gang] = []
        self._looked_at = 0.0

    def pod_exited(self, pod: Pod, now: float) -> None:
        """Take a pod whose program has failed, and watch whether the pods that ran with it follow."""
        store, owner = self._store, pod.controller
        group = next(iter(group_keys(pod.namespace, pod.labels)), None)
        # The pods of a Deployment or StatefulSet run each by itself.
        key = group or (owner.uid if owner and owner.group not in ("apps", "") else None)
        if key is None or key in self._falling:
            return
        namespaces = [gang.first.namespace for gang in (*self._falling.values(), *self._fallen)]
        if len(namespaces) >= _MAX_GANGS or namespaces.count(pod.namespace) >= _MAX_IN_NAMESPACE:
            return
        pods = store.started_pods_by_label[group] if group else store.pods_by_controller[key]
        others = [other for other in pods if other.uid != pod.uid and other.started_at and other.live]
        if any(other.node != pod.node for other in others) and checks_for(pod, store):
            self._falling[key] = _Gang(pod, now, others)

    def newly_fallen(self, now: float) -> Iterator[tuple[Pod, bool]]:
        """Yield each pod of the gangs that have just fallen, and whether it has accused its node."""
        if now < self._looked_at + _LOOK_EVERY:
            return
        self._looked_at = now
        for key, gang in list(self._falling.items()):
            if now > gang.failed_at + _FALLS_WITHIN:
                del self._falling[key]
            elif not gang.fell_at and self._has_fallen(gang):
                gang.fell_at = now
                self._fallen.append(gang)
                yield gang.first, True
                for before in gang.others:
                    if (pod := self._store.pods.get(before.uid) or before).uid not in gang.succeeded:
                        yield pod, bool(pod.troubles and not pod.deleted_at)
            elif gang.fell_at and not any(self._store.pods.get(pod.uid) for pod in gang.others):
                del self._falling[key]  # Its next run may fail too.

    def _has_fallen(self, gang: _Gang) -> bool:
        for before in gang.others:
            pod = self._store.pods.get(before.uid)
            if before.uid in gang.succeeded or (pod and pod.phase == "Succeeded" and not pod.deleted_at):
                gang.succeeded.add(before.uid)
            elif (
                pod is None
                or not pod.live
                or any(t.exit_code and t not in before.troubles for t in pod.troubles)
            ):
                gang.down.add(before.uid)
        return 2 * len(gang.down) > len(gang.others)

    def verdicts(self, now: float) -> Iterator[GangVerdict]:
        """Yield the verdict of each gang whose nodes have all been decided, or whose time is up."""
        for gang in list(self._fallen):
            pods = {pod.node: pod for pod in (*gang.others, gang.first) if pod.uid not in gang.succeeded}
            causes = {node: why for node, pod in pods.items() if (why := self._fault_of(pod))}
            undecided = [
                pod
                for node, pod in pods.items()
                if node not in causes and not self._has_passed(pod, gang.failed_at)
            ]
            in_use = sum(map(self._has_no_free_gpu, undecided))
            wait = _SHORT_WAIT if causes or in_use == len(undecided) else _LONGEST_WAIT
            if undecided and now < gang.fell_at + wait:
                continue
            self._fallen.remove(gang)
            passed = len(pods) - len(causes) - len(undecided)
            message = _describe(gang.first, causes, passed, len(undecided), in_use)
            yield GangVerdict(gang.first, tuple(sorted(causes)), message)

    def _has_no_free_gpu(self, pod: Pod) -> bool:
        """Check whether pods that are not stopping hold all GPUs on this one's node, as after a restart."""
        node = self._store.nodes.named("", pod.node)
        return node is not None and any(
            node.allocatable.get(resource)
            and free_devices(node, resource, self._store, once_stopped=True) <= 0
            for probe in checks_for(pod, self._store)
            for resource in probe.scope.resources
        )

    def _fault_of(self, pod: Pod) -> str:
        case = self._cases.get(pod.node)
        proven = [f for f in case.faults.values() if f.basis is Basis.PROBE] if case else []
        faults = [fault for fault in proven if in_scope(pod, fault.scope, self._store)]
        return cause(quarantine_for(faults).reason) if faults else ""

    def _has_passed(self, pod: Pod, since: float) -> bool:
        """Check that each of the pod's check pods has run since, and found nothing against its node alone."""
        node, case = self._store.nodes.named("", pod.node), self._cases.get(pod.node)
        if node is None or (case and case.deciding):
            return False
        for probe in (probe for probe in checks_for(pod, self._store) if could_run(probe, node, self._store)):
            last = self._log.last(next(iter(probe.parts().values())), pod.node)
            if not (last and last.request.started_at >= since and last.result is Result.PASSED):
                return False
        return True


def _describe(first: Pod, causes: dict[str, str], passed: int, undecided: int, in_use: int) -> str:
    text = f"Pod {first.name} failed first, on {first.node}, and the others went down with it."
    if not (causes or undecided):
        return f"{text} All {passed} of its nodes passed their checks."
    if causes:
        culprits = (f"node {node} ({why})" for node, why in sorted(causes.items()))
        text += f" At fault: {some(culprits)}."
    rest = f", and {undecided} had no verdict" if undecided else ""
    rest += f" ({in_use} because all GPUs there were in use)" if in_use else ""
    return f"{text} {passed} of its {len(causes) + passed + undecided} nodes passed their checks{rest}."
