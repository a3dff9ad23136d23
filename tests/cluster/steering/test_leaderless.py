"""No gate is added that nobody would remove, and none stays."""

from tests.support import build
from tests.support.kube import eventually
from tests.support.steering import GATE, running, scale
from tests.support.world import HOME, metric

BACKOFF = [{"name": "sidestep.dev/backoff"}]


def gated(kube):
    return [pod for pod in kube.list("Pod") if pod["spec"].get("schedulingGates")]


def test_when_nobody_can_lead_no_gate_is_added_and_those_present_are_removed(world, kube):
    world.nodes(1, n0="reject")
    operator = world.operator("--lease-duration=4s")
    kube.create(build.deployment("web", 1, build.STEER))
    eventually(lambda: gated(kube))
    kube.patch("Lease", "sidestep", {"spec": {"holderIdentity": "gone", "leaseDurationSeconds": 9999}}, HOME)
    eventually(lambda: metric(operator, "sidestep_leader_seen") == 0)
    before = metric(operator, "sidestep_pods_backed_off_total")
    world.lab.mend_node("n0")
    scale(kube, "web", 10)
    kube.create(build.pod("own", schedulingGates=GATE))
    running(kube, "web", 10)
    running(kube, "own", 1)
    assert metric(operator, "sidestep_pods_backed_off_total") == before
    assert metric(operator, "sidestep_leader") == 0


def test_a_back_off_gate_is_removed_in_a_namespace_that_is_no_longer_watched(world, kube):
    world.nodes(1)
    kube.create(build.pod("theirs", schedulingGates=GATE))
    kube.create(build.pod("web", schedulingGates=BACKOFF))
    world.operator(f"--ignore-namespace={kube.namespace}", webhook=False)
    running(kube, "web", 1)
    assert [pod["metadata"]["name"] for pod in gated(kube)] == ["theirs"]
