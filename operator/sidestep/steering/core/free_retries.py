"""Decides whether a Job is charged for a failed pod.

The Job controller counts only the pods that carry its finalizer. One that loses it in the very write that
makes it Failed is never counted, and is replaced at once. That could run a user's work twice, so wherever
there is a doubt, the Job is charged.
"""

import enum
from typing import NamedTuple

from sidestep.failures import classify, never_ran
from sidestep.model.base import names
from sidestep.model.base.modes import Mode
from sidestep.model.base.record import Json, controller_of
from sidestep.model.base.times import read_time
from sidestep.model.crds.detour import Detour, NodeRecord
from sidestep.model.crds.nodehealth import Basis
from sidestep.model.crds.policy import RuleVerdict
from sidestep.model.crds.retry_ledger import MAX_FREE_RETRIES, Retry, RetryLedger, RetryState, ledger_name
from sidestep.model.pods.job_failure import action_for
from sidestep.model.pods.owner import JobBudget
from sidestep.model.pods.pod import Pod
from sidestep.model.pods.tools import tool_that_follows_pods
from sidestep.model.store.store import Store
from sidestep.model.workloads.optin import first, sources_of
from sidestep.model.workloads.workload import PodWorkload
from sidestep.nodehealth.verdict.quarantine import quarantines_for

DEADLINE_EXCEEDED = "DeadlineExceeded"
# For this many seconds a free retry keeps the Job's pods off its node. A Detour or a quarantine takes over.
_AVOID_FOR = 60.0
# A pod prefers to avoid at most this many nodes for other Jobs' free retries, which bounds its patch.
_MAX_SHARED = 50


class Outcome(enum.Enum):
    FREE = enum.auto()
    # It would be free under Enforce.
    OBSERVED = enum.auto()
    CHARGED = enum.auto()
    # Charged, since free retries have not helped.
    EXHAUSTED = enum.auto()


class Verdict(NamedTuple):
    outcome: Outcome
    # If it is free or observed, the reason of the failure. Otherwise it completes "The Job is charged: ...".
    why: str
    # Counting the pod would fail the Job.
    saves: bool = False


class FinalWrite(NamedTuple):
    """The write by which a Job's pod turns Failed."""

    # The pod as it will be stored, with its status.
    pod: Pod
    status: Json
    # Why something in it may have run; "" if its kubelet has shown that nothing has.
    doubt: str


def final_write(request: Json, store: Store, now: float) -> FinalWrite | None:
    """Read a review. Return None unless a pod's own kubelet is failing it, and it would be counted.

    The webhook's matchConditions say the same, but an admin can change those.
    """
    body, old = request["object"], (request.get("oldObject") or {}).get("status") or {}
    if request.get("subResource") != "status" or old.get("phase") in (None, "Failed", "Succeeded"):
        return None
    pod = store.parse_pod(body)
    if (
        pod.phase != "Failed"
        or pod.deleted_at
        or not (pod.job_tracked and pod.controller and pod.controller.is_a("batch", "Job"))
        or request["userInfo"].get("username") != f"system:node:{pod.node}"
    ):
        return None
    # A rejection replaces the whole status, so only the old one says when the pod was bound.
    bound_for = now - store.parse_pod(request["oldObject"]).bound_at
    doubt = (
        never_ran.HAS_RUN if pod.started_at else never_ran.doubt(body["spec"], old, body["status"], bound_for)
    )
    return FinalWrite(pod, body["status"], doubt)


class Ending(NamedTuple):
    """When and why Sidestep set a pod's deadline."""

    at: float
    reason: str


def ending_of(pod: Pod) -> Ending | None:
    """Return what the pod's annotation says, or None if Sidestep has set it no deadline.

    The annotation begins with the pod's UID, so that a copy of it in a template means nothing.
    """
    words = pod.annotations.get(names.ENDING, "").split(" ", 2)
    return Ending(read_time(words[1]), words[2]) if len(words) == 3 and words[0] == pod.uid else None


def moved(write: FinalWrite) -> str:
    """Return the reason for which we ended the pod, if that is how it fails and nothing has run; else "".

    Its free retry was reserved beforehand. A deadline cannot be withdrawn, so no later mode or policy counts.
    """
    ending = ending_of(write.pod)
    return ending.reason if ending and write.pod.reason == DEADLINE_EXCEEDED and not write.doubt else ""


def could_be_free(write: FinalWrite, store: Store, now: float) -> bool:
    """Check cheaply whether the pod's owners are worth reading. Most pods fail by their own program."""
    return not write.pod.started_at or bool(ending_of(write.pod) or _quarantine_reason(write.pod, store, now))


def judge(
    write: FinalWrite, workload: PodWorkload, detour: Detour | None, store: Store, now: float
) -> Verdict:
    """Decide for a pod that is failing. A free retry holds only once the Job's ledger has a place for it."""
    pod, job = write.pod, workload.job
    if why := ineligible(pod, workload, store):
        return Verdict(Outcome.CHARGED, why)
    assert job
    action = action_for(job, write.status)
    if action == "Ignore":
        return Verdict(
            Outcome.CHARGED, "its podFailurePolicy ignores this failure, so it costs nothing anyway"
        )
    if action == "FailJob":
        return Verdict(Outcome.CHARGED, "a FailJob rule of its podFailurePolicy matches, counted or not")
    reason, why, certain = _cause(write, workload, store, now)
    if why:
        return Verdict(Outcome.CHARGED, why)
    trial = detour.trial(pod.revision) if detour else None
    if trial and trial.workload_at_fault and not _quarantine_reason(pod, store, now):
        return Verdict(Outcome.EXHAUSTED, "its pods fail alike on healthy nodes, so the fault is its own")
    if why := used_up(pod, workload, store):
        return Verdict(Outcome.EXHAUSTED, why)
    saves = action == "FailIndex" or would_fail(pod, job, store)
    if workload.mode is Mode.ENFORCE:
        return Verdict(Outcome.FREE, reason, saves)
    # No retry will show whether a mistyped command, say, was the cause.
    return Verdict(Outcome.OBSERVED, reason, saves and certain)


class _Cause(NamedTuple):
    reason: str = ""
    # Why the failure earns no free retry, if so.
    why_not: str = ""
    # The node is at fault, and not only possibly so.
    certain: bool = True


def _cause(write: FinalWrite, workload: PodWorkload, store: Store, now: float) -> _Cause:
    pod = write.pod
    ours = ending_of(pod)
    if pod.reason == DEADLINE_EXCEEDED and not ours:
        return _Cause(why_not="it had passed its own deadline")
    if may_rerun(pod, workload, store) and (
        reason := ours.reason if ours else _quarantine_reason(pod, store, now)
    ):
        return _Cause(reason)
    if write.doubt:
        return _Cause(why_not=write.doubt)
    evidence = classify(pod, (), workload.settings).evidence
    if not (evidence and evidence.blames):
        return _Cause(why_not="nothing about the failure points at its node")
    return _Cause(evidence.reason, certain=evidence.verdict == RuleVerdict.AVOID)


def _quarantine_reason(pod: Pod, store: Store, now: float) -> str:
    """Return the reason of a probe's quarantine of the pod's node that concerns the pod, or ""."""
    node = store.nodes.named("", pod.node)
    if node is None or store.defaults.node_health.mode is not Mode.ENFORCE:
        return ""
    by_probe = (q for q in quarantines_for(pod, store, now) if q.basis is Basis.PROBE and q.covers(node))
    return next((quarantine.reason or "Quarantined" for quarantine in by_probe), "")


def may_rerun(pod: Pod, workload: PodWorkload, store: Store) -> bool:
    """Check whether its owner has said that the work may run twice. The nearest annotation decides."""
    found = first(
        sources_of([("the pod", pod.annotations)], workload.chain, pod.namespace, store), names.RERUN
    )
    return found is not None and found[1] == "true"


def ineligible(pod: Pod, workload: PodWorkload, store: Store) -> str:
    """Return why the pod can have no free retry however it fails, or "" if it can. Observe is no obstacle."""
    job = workload.job
    if workload.mode is Mode.DISABLED:
        return "it has not opted in"
    if job is None or workload.chain[0].deleting:
        return "it is being deleted, or cannot be read"
    if not workload.settings.free_retries:
        return f"the policy {workload.opt_in.policy} sets freeRetries to 0"
    if RetryLedger in store.unserved:
        return "Sidestep cannot read RetryLedgers"
    if job.managed_by:
        return f"it is managed by {job.managed_by}"
    if pod.index_failures:
        return "the pod's index has failed before, and an uncounted pod would reset that count"
    tool = tool_that_follows_pods(
        pod.tool_group or workload.chain[0].tool_group, pod.labels, pod.restart_policy
    )
    if tool and not may_rerun(pod, workload, store):
        return f"{tool} may follow the pod and not the Job, and so run the work twice; see {names.RERUN}"
    return ""


def cap_of(workload: PodWorkload) -> int:
    return min(workload.settings.free_retries * (workload.job.width if workload.job else 1), MAX_FREE_RETRIES)


def ledger_of(pod: Pod, store: Store) -> RetryLedger | None:
    """Return the ledger of the pod's Job, if it has one."""
    if not (pod.controller and store.retry_ledgers.within(pod.namespace)):
        return None
    return store.retry_ledgers.named(pod.namespace, ledger_name(pod.controller))


def has_ledger(namespace: str, meta: Json, store: Store) -> bool:
    """Check whether a new pod with this metadata belongs to a Job that has a ledger."""
    job = controller_of(meta) if store.retry_ledgers.within(namespace) else None
    return job is not None and store.retry_ledgers.named(namespace, ledger_name(job)) is not None


def used_up(pod: Pod, workload: PodWorkload, store: Store) -> str:
    """Return a sentence if the Job's ledger has no place for this pod, or else ""."""
    ledger, cap = ledger_of(pod, store), cap_of(workload)
    if ledger is None or len(ledger.taken) < cap or ledger.holds(pod.uid, cap):
        return ""
    return "its one free retry is used up" if cap == 1 else f"its {cap} free retries are used up"


def would_fail(pod: Pod, job: JobBudget, store: Store) -> bool:
    """Check whether the Job would fail if this pod and its earlier free ones were counted."""
    ledger = ledger_of(pod, store)
    earlier = len(ledger.taken.keys() - {pod.uid}) if ledger else 0
    return job.limit_per_index == 0 or job.failed + job.uncounted + earlier >= job.limit


def entry_for(pod: Pod, verdict: Verdict, store: Store, now: float) -> Retry | None:
    """Return what the verdict adds to the Job's ledger, if anything."""
    ledger, reason = ledger_of(pod, store), verdict.why
    if verdict.outcome is Outcome.FREE:
        state, wanted = RetryState.RESERVED, not (ledger and pod.uid in ledger.taken)
    elif verdict.outcome is Outcome.OBSERVED:
        state, wanted = (
            RetryState.OBSERVED,
            verdict.saves and not (ledger and ledger.has(RetryState.OBSERVED)),
        )
    else:
        state, reason = RetryState.CHARGED, pod.reason
        saved = ledger and any(r.saves for r in ledger.taken.values()) and not ledger.has(state)
        wanted = verdict.outcome is Outcome.EXHAUSTED and bool(saved)
    if not wanted:
        return None
    return Retry(
        pod=pod.name, pod_uid=pod.uid, node=pod.node, reason=reason, at=now, state=state, saves=verdict.saves
    )


def recent_records(pod: Pod, store: Store, now: float) -> list[NodeRecord]:
    """Return a record for each node that has just cost the pod's Job a free retry, newest first.

    The ledger is written before the pod fails, so every replica has these before the next pod is created.
    """
    ledger = ledger_of(pod, store)
    records = {
        retry.node: NodeRecord(name=retry.node, revision=pod.revision)
        for retry in (_recent(ledger, now) if ledger else ())
        if store.nodes.named("", retry.node)
    }
    return list(reversed(records.values()))


def failed_other_jobs(pod: Pod, store: Store, now: float) -> list[str]:
    """Return the nodes that have just cost the namespace's Jobs a free retry, if this Job has had one too.

    Nodes on which pods fail are the emptiest, so the scheduler would lead each Job from one to the next until
    its free retries were used up. A probe's verdict may come too late for that, or find nothing.
    """
    own = ledger_of(pod, store)
    if pod.exempt or not (own and _recent(own, now)):
        return []
    retries = [
        retry for ledger in store.retry_ledgers.within(pod.namespace) for retry in _recent(ledger, now)
    ]
    retries.sort(key=lambda retry: -retry.at)
    return [*dict.fromkeys(retry.node for retry in retries)][:_MAX_SHARED]


def _recent(ledger: RetryLedger, now: float) -> list[Retry]:
    """Return the free retries that still steer pods, oldest first."""
    return [retry for retry in ledger.retries if retry.is_taken and now < retry.at + _AVOID_FOR]
