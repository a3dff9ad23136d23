"""The adapter for Argo's Rollout."""

from sidestep.quota.core.adapters.adapter import Adapter, by_replica_set, missing
from sidestep.quota.core.adapters.builtin import must_surge
from sidestep.quota.core.defaults import Defaults, Reference
from sidestep.quota.core.demand import Demand, Outlook, Ownership
from sidestep.quota.core.fields import Field
from sidestep.quota.core.template import template_parts

# The kinds that a `workloadRef` may name, with their API groups.
_REFERABLE = {"Deployment": "apps", "ReplicaSet": "apps", "PodTemplate": ""}


def _workload_ref(body: Field) -> Reference | None:
    ref = body["spec"]["workloadRef"]
    if not ref.mapping():
        return None
    kind = ref["kind"].text()
    if kind not in _REFERABLE:
        raise ref["kind"].wrong(" or ".join(_REFERABLE))
    if not ref["name"]:
        raise ref["name"].wrong("a name")
    return Reference(_REFERABLE[kind], "v1", kind, ref["name"].text())


def _taken_over(body: Field, source: Field, replicas: int) -> int:
    """Return how many pods get their room from the Deployment that the Rollout scales down as they start.

    The first pod needs room of its own. Argo does this only during the Rollout's first revision.
    """
    ref = body["spec"]["workloadRef"]
    if ref["kind"].text() != "Deployment" or ref["scaleDown"].text() != "progressively":
        return 0
    if body["metadata"]["annotations"]["rollout.argoproj.io/revision"].text() not in ("", "1"):
        return 0
    return max(0, min(replicas, source["replicas"].count(1)) - 1)


def _demand(body: Field, defaults: Defaults) -> Demand:
    spec = source = body["spec"]
    if reference := _workload_ref(body):
        if not (found := defaults.referenced.get(reference)):
            return Demand(notes=[missing(reference, defaults)])
        source = Field(found, (str(reference),))
        source = source if reference.kind == "PodTemplate" else source["spec"]
    replicas, canary, notes = spec["replicas"].count(1), spec["strategy"]["canary"], list[str]()
    parts = template_parts(
        source["template"], replicas - _taken_over(body, source, replicas), defaults, notes
    )
    # These strategies keep the old version at full size until the new one has all its pods.
    doubles = spec["strategy"]["blueGreen"] or (
        canary["trafficRouting"] and not canary["dynamicStableScale"].flag()
    )
    both = Outlook("during an update, which runs both versions in full", [*parts, *parts])
    return Demand(
        parts=parts,
        notes=notes,
        ownership=Ownership(labels=(spec["selector"] or source["selector"])["matchLabels"].texts()),
        outlooks=[both] if doubles else [],
        must_surge=not doubles and must_surge(canary, replicas),
    )


ROLLOUT = Adapter(
    group="argoproj.io",
    version="v1alpha1",
    kind="Rollout",
    plural="rollouts",
    demand=_demand,
    templates=("spec.template.metadata",),
    scalable=True,
    children=("ReplicaSet",),
    workload_of=by_replica_set("rollouts-pod-template-hash"),
    reference=_workload_ref,
)
