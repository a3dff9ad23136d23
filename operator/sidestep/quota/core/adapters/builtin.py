"""Works out the pods and volume claims that Kubernetes' own workload kinds will create."""

from msgspec.structs import replace

from sidestep.model.owner import count_indexes
from sidestep.model.quantity import ONE
from sidestep.quota.core.charges import POD_OBJECTS, Part, volume_charge
from sidestep.quota.core.defaults import Defaults
from sidestep.quota.core.demand import Demand, Outlook, Ownership
from sidestep.quota.core.fields import Field
from sidestep.quota.core.template import template_parts

_REVISION = "deployment.kubernetes.io/revision"
_JOB_ENDINGS = ("Complete", "Failed", "SuccessCriteriaMet", "FailureTarget")


def _copies(spec: Field, count: int, defaults: Defaults, *, keeps_pods: bool) -> Demand:
    notes: list[str] = []
    parts = template_parts(spec["template"], count, defaults, notes)
    ownership = Ownership(labels=spec["selector"]["matchLabels"].texts(), keeps_pods=keeps_pods)
    return Demand(parts=parts, notes=notes, ownership=ownership)


def _rolled_out(body: Field) -> bool:
    """Return whether the controller has seen this generation, and every pod has its template."""
    status = body["status"]
    seen = 0 < body["metadata"]["generation"].count() <= status["observedGeneration"].count()
    return seen and status["updatedReplicas"].count() == status["replicas"].count()


def replica_set(body: Field, defaults: Defaults) -> Demand:
    started = bool(body["status"]["observedGeneration"])
    return _copies(body["spec"], body["spec"]["replicas"].count(1), defaults, keeps_pods=started)


def deployment(body: Field, defaults: Defaults) -> Demand:
    spec = body["spec"]
    # One that was created paused has no ReplicaSet, and makes no pods until it is resumed.
    # Any other has a revision, and is scaled while paused, from zero too.
    dormant = spec["paused"].flag() and not (
        body["metadata"]["annotations"][_REVISION] or body["status"]["replicas"].count()
    )
    replicas = 0 if dormant else spec["replicas"].count(1)
    pods = _copies(spec, replicas, defaults, keeps_pods=_rolled_out(body))
    return replace(pods, must_surge=_must_surge(spec["strategy"], replicas))


def _must_surge(strategy: Field, replicas: int) -> bool:
    """Return whether a rolling update has to add a pod before it may remove one."""

    def hundredths(name: str) -> int:
        field = strategy["rollingUpdate"][name]
        text = field.text() or "25%"
        return Field(text.removesuffix("%"), field.path).count() * (replicas if text.endswith("%") else 100)

    # maxUnavailable rounds down and maxSurge up. If both come to zero, one pod may be unavailable.
    return strategy["type"].text() != "Recreate" and hundredths("maxUnavailable") < 100 <= (
        hundredths("maxSurge") + 99
    )


def stateful_set(body: Field, defaults: Defaults) -> Demand:
    spec = body["spec"]
    replicas, first = spec["replicas"].count(1), spec["ordinals"]["start"].count()
    pods = _copies(spec, replicas, defaults, keeps_pods=_rolled_out(body))
    volumes = {
        template["metadata"]["name"].text(): volume_charge(template, defaults.storage_class)
        for template in spec["volumeClaimTemplates"].each()
    }
    if not volumes:
        return pods
    prefixes = tuple(f"{name}-{body['metadata']['name'].text()}" for name in volumes)
    claims = [Part(role=f"volume {name}", count=replicas, charge=charge) for name, charge in volumes.items()]
    return replace(
        pods,
        parts=[*pods.parts, *claims],
        ownership=replace(pods.ownership, volume_prefixes=prefixes, ordinals=(first, first + replicas)),
    )


def job(body: Field, defaults: Defaults) -> Demand:
    spec, status = body["spec"], body["status"]
    parallelism, succeeded = spec["parallelism"].count(1), status["succeeded"].count()
    # Without `completions` it is a work queue, which starts no more pods once one has succeeded.
    left = status["active"].count() if succeeded else parallelism
    if spec["completions"]:
        left = max(0, spec["completions"].count() - succeeded - count_indexes(status["failedIndexes"].text()))
    ended = any(
        c["type"].text() in _JOB_ENDINGS and c["status"].text() == "True" for c in status["conditions"].each()
    )
    count = 0 if ended or spec["suspend"].flag() else min(parallelism, left)
    demand = _copies(spec, count, defaults, keeps_pods=bool(status["startTime"]))
    if not 0 < count < left:
        return demand
    kept = Part(count=left, charge={POD_OBJECTS: ONE}, traits=demand.parts[0].traits)
    volumes = [part.times(left) for part in demand.parts if part.role.startswith("pod volume ")]
    return replace(demand, outlooks=[Outlook("to finish, since finished pods are kept", [kept, *volumes])])


def cron_job(body: Field, defaults: Defaults) -> Demand:
    run = job(body["spec"]["jobTemplate"], defaults)
    return Demand(scheduled=True) if body["spec"]["suspend"].flag() else replace(run, scheduled=True)
