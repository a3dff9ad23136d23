"""The demand of Kubernetes' own workload kinds."""

from msgspec.structs import replace

from sidestep.model.quantity import ONE
from sidestep.quota.charges import POD_OBJECTS, Part, volume_charge
from sidestep.quota.defaults import Defaults
from sidestep.quota.demand import Demand, Outlook, Ownership
from sidestep.quota.fields import Field
from sidestep.quota.template import template_parts

_REVISION = "deployment.kubernetes.io/revision"
_JOB_ENDINGS = ("Complete", "Failed", "SuccessCriteriaMet", "FailureTarget")


def _copies(spec: Field, count: int, defaults: Defaults) -> Demand:
    notes: list[str] = []
    parts = template_parts(spec["template"], count, defaults, notes)
    return Demand(
        parts=parts, notes=notes, ownership=Ownership(labels=spec["selector"]["matchLabels"].texts())
    )


def replica_set(body: Field, defaults: Defaults) -> Demand:
    return _copies(body["spec"], body["spec"]["replicas"].count(1), defaults)


def deployment(body: Field, defaults: Defaults) -> Demand:
    spec = body["spec"]
    # One that was created paused has no ReplicaSet, and makes no pods until it is resumed.
    # Any other has a revision, and is scaled while paused, from zero too.
    dormant = spec["paused"].flag() and not (
        body["metadata"]["annotations"][_REVISION] or body["status"]["replicas"].count()
    )
    replicas = 0 if dormant else spec["replicas"].count(1)
    return replace(_copies(spec, replicas, defaults), must_surge=_must_surge(spec["strategy"], replicas))


def _must_surge(strategy: Field, replicas: int) -> bool:
    def hundredths(name: str) -> int:
        field = strategy["rollingUpdate"][name]
        text = field.text() or "25%"
        return Field(text.removesuffix("%"), field.path).count() * (replicas if text.endswith("%") else 100)

    # maxUnavailable rounds down and maxSurge up. If both come to zero, one pod may be unavailable.
    return strategy["type"].text() != "Recreate" and hundredths("maxUnavailable") < 100 <= (
        hundredths("maxSurge") + 99
    )


def stateful_set(body: Field, defaults: Defaults) -> Demand:
    spec, pods = body["spec"], replica_set(body, defaults)
    replicas, first = spec["replicas"].count(1), spec["ordinals"]["start"].count()
    volumes = {
        template["metadata"]["name"].text(): volume_charge(template["spec"], defaults.storage_class)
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
        left = max(0, spec["completions"].count() - succeeded)
    ended = any(
        c["type"].text() in _JOB_ENDINGS and c["status"].text() == "True" for c in status["conditions"].each()
    )
    count = 0 if ended or spec["suspend"].flag() else min(parallelism, left)
    demand = _copies(spec, count, defaults)
    if not 0 < count < left:
        return demand
    kept = Part(count=left, charge={POD_OBJECTS: ONE}, traits=demand.parts[0].traits)
    return replace(demand, outlooks=[Outlook("to finish, since finished pods are kept", [kept])])


def cron_job(body: Field, defaults: Defaults) -> Demand:
    run = job(body["spec"]["jobTemplate"], defaults)
    return Demand(scheduled=True) if body["spec"]["suspend"].flag() else replace(run, scheduled=True)
