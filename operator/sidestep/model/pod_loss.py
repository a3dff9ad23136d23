"""What other projects' controllers do to a whole group of pods when one of them is lost, by kind."""

from collections.abc import Callable
from enum import StrEnum

import msgspec

from sidestep.model.record import Json, Labels, Ref


class Effect(StrEnum):
    """What follows when one pod is lost."""

    # It is replaced, and has no other pods to affect.
    NO_GROUP = "NoGroup"
    # It is replaced alone, unless it is the leader.
    REPLACES_POD = "ReplacesPod"
    RESTARTS_GROUP = "RestartsGroup"
    # Also where a restart would be the last that is allowed, and where the effect cannot be told.
    FAILS_GROUP = "FailsGroup"


class LossRule(msgspec.Struct, frozen=True, kw_only=True):
    """How one kind of owner treats the loss of a pod."""

    # Reads the effect from the owner's spec and status.
    effect: Callable[[Json, Json], Effect]
    # The label whose value the pods that restart together share.
    group_label: str = ""
    # The label and value of a pod that takes its group with it, whatever the spec says.
    leader: tuple[str, str] | None = None
    # The kind of the pod's own controller, if that is not the owner itself.
    through: tuple[str, str] | None = None
    # The label and value of the only pods that the rule is about.
    only: tuple[str, str] | None = None


def _restarts(allowed: int, used: int) -> Effect:
    """Sidestep leaves one restart spare, as it leaves a Job one retry."""
    return Effect.RESTARTS_GROUP if allowed - used >= 2 else Effect.FAILS_GROUP


def _job_set(spec: Json, status: Json) -> Effect:
    policy = spec.get("failurePolicy") or {}
    statuses = status.get("replicatedJobsStatus") or ()
    # The pods of a finished Job may be gone, yet a restart would run it again.
    has_run = any(jobs.get("succeeded") for jobs in statuses)
    if has_run or any(rule.get("action") == "FailJobSet" for rule in policy.get("rules") or ()):
        return Effect.FAILS_GROUP
    # Restarts of single Jobs, by a RestartJob rule, use up the same limit.
    single = sum(sum(jobs.get("jobRestartsCountTowardsMax") or ()) for jobs in statuses)
    return _restarts(policy.get("maxRestarts", 0), status.get("restarts", 0) + single)


def _leader_worker_set(spec: Json, status: Json) -> Effect:
    template = spec["leaderWorkerTemplate"]
    if template.get("size", 1) == 1:
        return Effect.NO_GROUP
    return (
        Effect.REPLACES_POD if template.get("restartPolicy") in ("None", "Default") else Effect.RESTARTS_GROUP
    )


def _training_job(roles: str, default_policy: str) -> Callable[[Json, Json], Effect]:
    def effect(spec: Json, status: Json) -> Effect:
        policies = {role.get("restartPolicy") or default_policy for role in spec[roles].values()}
        limited = "backoffLimit" in (spec.get("runPolicy") or {})
        return Effect.FAILS_GROUP if limited or "Never" in policies else Effect.REPLACES_POD

    return effect


def _ray_cluster(spec: Json, status: Json) -> Effect:
    multi_host = any(group.get("numOfHosts", 1) > 1 for group in spec.get("workerGroupSpecs") or ())
    return Effect.RESTARTS_GROUP if multi_host else Effect.REPLACES_POD


# The events that an eviction can raise. `Unknown` follows if the replacement finds no node while others run.
_VOLCANO_EVENTS = frozenset({"*", "PodEvicted", "PodFailed", "Unknown"})


def _volcano_job(spec: Json, status: Json) -> Effect:
    actions = {
        policy["action"]
        for part in (spec, *(spec.get("tasks") or ()))
        for policy in part.get("policies") or ()
        if "exitCode" in policy or _VOLCANO_EVENTS & {policy.get("event"), *(policy.get("events") or ())}
    } - {"SyncJob"}
    if not actions:
        return Effect.REPLACES_POD
    if actions <= {"RestartJob", "RestartTask", "RestartPod"}:
        return _restarts(spec.get("maxRetry") or 3, status.get("retryCount", 0))
    return Effect.FAILS_GROUP


JOB_SET = ("jobset.x-k8s.io", "JobSet")
RULES = {
    # A JobSet sees only its Jobs, so this effect follows only if the pod's Job fails.
    JOB_SET: LossRule(
        effect=_job_set, group_label="jobset.sigs.k8s.io/jobset-name", through=("batch", "Job")
    ),
    ("leaderworkerset.x-k8s.io", "LeaderWorkerSet"): LossRule(
        effect=_leader_worker_set,
        group_label="leaderworkerset.sigs.k8s.io/group-key",
        leader=("leaderworkerset.sigs.k8s.io/worker-index", "0"),
        through=("apps", "StatefulSet"),
    ),
    ("kubeflow.org", "PyTorchJob"): LossRule(effect=_training_job("pytorchReplicaSpecs", "OnFailure")),
    ("kubeflow.org", "TFJob"): LossRule(effect=_training_job("tfReplicaSpecs", "Never")),
    ("kubeflow.org", "MPIJob"): LossRule(effect=lambda spec, status: Effect.FAILS_GROUP),
    ("ray.io", "RayCluster"): LossRule(
        effect=_ray_cluster, group_label="ray.io/cluster", leader=("ray.io/node-type", "head")
    ),
    # In sidecar mode a RayJob never gets a new head.
    ("ray.io", "RayJob"): LossRule(
        effect=lambda spec, status: (
            Effect.FAILS_GROUP if spec.get("submissionMode") == "SidecarMode" else Effect.REPLACES_POD
        ),
        through=("ray.io", "RayCluster"),
        only=("ray.io/node-type", "head"),
    ),
    ("batch.volcano.sh", "Job"): LossRule(effect=_volcano_job, group_label="volcano.sh/job-name"),
}
_GROUP_LABELS = frozenset(rule.group_label for rule in RULES.values() if rule.group_label)


def rule_for(ref: Ref) -> LossRule | None:
    return RULES.get((ref.group, ref.kind))


def parse_effect(ref: Ref, body: Json) -> Effect | None:
    """Return what this owner does when it loses a pod, or None for a kind that has no rule."""
    if not (rule := rule_for(ref)):
        return None
    try:
        return rule.effect(body["spec"], body.get("status") or {})
    except (AttributeError, KeyError, TypeError):  # Another version of its CRD may have another layout.
        return Effect.FAILS_GROUP


def group_keys(namespace: str, labels: Labels) -> list[tuple[str, str, str]]:
    """Return the namespace, label and value of each group that a pod with these labels restarts with."""
    return [(namespace, label, labels[label]) for label in _GROUP_LABELS if label in labels]
