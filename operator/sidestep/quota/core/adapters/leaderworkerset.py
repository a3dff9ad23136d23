"""The adapter for LeaderWorkerSet, each of whose replicas is a leader pod and its workers.

The extra groups that `maxSurge` allows in a rollout are not warned of.
"""

from sidestep.quota.core.adapters.adapter import Adapter, PodSet, by_label, pod_set_parts
from sidestep.quota.core.defaults import Defaults
from sidestep.quota.core.demand import Demand, Ownership
from sidestep.quota.core.fields import Field

_NAME_LABEL = "leaderworkerset.sigs.k8s.io/name"


def _demand(body: Field, defaults: Defaults) -> Demand:
    replicas, group = body["spec"]["replicas"].count(1), body["spec"]["leaderWorkerTemplate"]
    pod_sets = (
        PodSet("leader", group["leaderTemplate"] or group["workerTemplate"], replicas),
        PodSet("worker", group["workerTemplate"], replicas * max(0, group["size"].count(1) - 1)),
    )
    notes = (
        ["has volumeClaimTemplates, which were not counted"] if group["volumeClaimTemplates"].each() else []
    )
    ownership = Ownership(labels={_NAME_LABEL: body["metadata"]["name"].text()})
    return Demand(parts=pod_set_parts(pod_sets, defaults, notes), notes=notes, ownership=ownership)


LEADER_WORKER_SET = Adapter(
    group="leaderworkerset.x-k8s.io",
    version="v1",
    kind="LeaderWorkerSet",
    plural="leaderworkersets",
    demand=_demand,
    templates=(
        "spec.leaderWorkerTemplate.leaderTemplate.metadata",
        "spec.leaderWorkerTemplate.workerTemplate.metadata",
    ),
    scalable=True,
    # One StatefulSet runs the leaders. Each leader pod owns another, which runs its workers.
    children=("StatefulSet",),
    child_label=_NAME_LABEL,
    workload_of=by_label(_NAME_LABEL),
)
