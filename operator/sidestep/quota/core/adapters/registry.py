"""The workload kinds that are checked against quota, and the rules for which workloads are exempt."""

from collections.abc import Callable
from functools import reduce
from typing import NamedTuple

from sidestep.model.record import Json
from sidestep.quota.core.adapters import builtin, spark
from sidestep.quota.core.defaults import Defaults
from sidestep.quota.core.demand import Demand
from sidestep.quota.core.fields import Field

SPARK = "SparkApplication"
_SPARK_API = ("sparkoperator.k8s.io", "v1beta2")
_KUEUE_LABEL = "kueue.x-k8s.io/queue-name"
_TEMPLATE = ("spec.template.metadata",)


class Kind(NamedTuple):
    group: str
    version: str
    demand: Callable[[Field, Defaults], Demand]
    # Where the labels and annotations of what it makes are, from the pod upwards.
    templates: tuple[str, ...]


KINDS = {
    "Deployment": Kind("apps", "v1", builtin.deployment, _TEMPLATE),
    "StatefulSet": Kind("apps", "v1", builtin.stateful_set, _TEMPLATE),
    "ReplicaSet": Kind("apps", "v1", builtin.replica_set, _TEMPLATE),
    "Job": Kind("batch", "v1", builtin.job, _TEMPLATE),
    "CronJob": Kind(
        "batch",
        "v1",
        builtin.cron_job,
        ("spec.jobTemplate.spec.template.metadata", "spec.jobTemplate.metadata"),
    ),
    SPARK: Kind(*_SPARK_API, spark.application, ("spec.driver",)),
    "ScheduledSparkApplication": Kind(*_SPARK_API, spark.scheduled_application, ("spec.template.driver",)),
}


def demand_of(body: Json, defaults: Defaults) -> Demand:
    """Return what a workload asks of quota. Raises FieldError for a size that cannot be read."""
    return KINDS[body["kind"]].demand(Field(body), defaults)


def metadata_of(body: Json) -> list[Field]:
    """Return the metadata of a workload's templates, the pods' first, and then its own."""
    paths = (*KINDS[body["kind"]].templates, "metadata")
    return [reduce(Field.__getitem__, path.split("."), Field(body)) for path in paths]


def controller_kind(body: Json) -> str:
    owners = Field(body)["metadata"]["ownerReferences"].each()
    return next((owner["kind"].text() for owner in owners if owner["controller"].flag()), "")


def exemption(body: Json) -> str:
    """Return why this workload is not checked against quota, or an empty string if it is."""
    root = Field(body)
    if root["metadata"]["deletionTimestamp"]:
        return "it is being deleted"
    if body["kind"] == "ReplicaSet" and controller_kind(body) == "Deployment":
        return "its Deployment is judged instead"
    if any(meta["labels"][_KUEUE_LABEL] for meta in metadata_of(body)):
        return "Kueue queues it"
    if body["kind"] == "Job" and root["spec"]["managedBy"].text() not in ("", "kubernetes.io/job-controller"):
        return "another controller runs it"
    return ""


def changed_fields(old: Json, new: Json) -> set[str]:
    """Return the names of the top-level fields of the spec that differ."""
    before, after = old.get("spec") or {}, new.get("spec") or {}
    return {name for name in before.keys() | after.keys() if before.get(name) != after.get(name)}


def cannot_grow(old: Json, new: Json) -> bool:
    """Return whether an update only lowers a count or edits metadata, so it needs no further check."""
    before, after = old.get("spec") or {}, new.get("spec") or {}
    return all(
        name in ("replicas", "parallelism") and after.get(name, 1) < before.get(name, 1)
        for name in changed_fields(old, new)
    )
