"""What steering tests look at again and again."""

from sidestep.model.pods.exclusions import REQUIRED
from tests.support.health import quarantined
from tests.support.kube import eventually

AVOIDED = "sidestep.dev/avoided-nodes"
GATE = [{"name": "sidestep.dev/steer"}]
# The scheduler sends every pod to n0 for as long as it may.
LIKES_N0 = {
    "nodeAffinity": {
        "preferredDuringSchedulingIgnoredDuringExecution": [
            {
                "weight": 100,
                "preference": {"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["n0"]}]},
            }
        ]
    }
}


def running(kube, app, count, namespace=None, timeout=60):
    eventually(lambda: len(kube.pods(app, "Running", namespace)) == count, timeout)
    return kube.pods(app, "Running", namespace)


def status(kube, namespace=None):
    """That of the namespace's only Detour."""
    detours = kube.list("Detour", namespace)
    assert len(detours) <= 1
    return detours[0]["status"] if detours else {}


def avoided(kube, namespace=None):
    return sorted(record["name"] for record in status(kube, namespace).get("nodes", []))


def blamed(world):
    """The nodes with a fault that probes meet too: quarantined, or without node health only avoided."""
    return quarantined(world.kube) if world.node_health else avoided(world.kube)


def stuck(kube, count):
    """Waits for pods that are out of IPs. An operator that starts later cannot have steered any of them."""
    eventually(lambda: len(kube.events("FailedCreatePodSandBox")) == count)


def reason(kube, condition, namespace=None):
    return next(
        (c["reason"] for c in status(kube, namespace).get("conditions", []) if c["type"] == condition), None
    )


def steered_off(pod):
    return pod["metadata"].get("annotations", {}).get(AVOIDED)


def terms_of(pod):
    return pod["spec"]["affinity"]["nodeAffinity"][REQUIRED]["nodeSelectorTerms"]


def uids(pods):
    return {pod["metadata"]["uid"] for pod in pods}


def scale(kube, name, replicas, kind="Deployment"):
    kube.patch(kind, name, {"spec": {"replicas": replicas}})
