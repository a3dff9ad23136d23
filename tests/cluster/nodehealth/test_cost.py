"""What a bad node costs, with one-pod Jobs that have no retry, and no free one where pods are counted."""

import signal
import time

import pytest

from sidestep.model.crds.nodehealth import Domain
from sidestep.model.pods.pod import parse_pod
from tests.support import build
from tests.support.health import (
    GPU,
    ZONE,
    Jobs,
    becomes,
    health,
    one_pod_job,
    prefers,
    probe_pods,
    quarantined,
)
from tests.support.kube import eventually
from tests.support.steering import steered_off
from tests.support.world import metric


def lost(pods):
    return [pod for pod in pods if pod["status"]["phase"] != "Succeeded"]


def incident(kube, name="n0"):
    return health(kube, name)["incidents"][0]


@pytest.mark.parametrize("fault", ["reject", "no-ip"])
def test_a_bad_node_costs_a_few_pods_once_and_is_used_again_after_its_repair(world, kube, fault):
    world.nodes(6, n0=fault)
    world.set_policy(freeRetries=0)
    leader, follower = world.replicas("--lease-duration=4s")
    with Jobs(world) as jobs:
        becomes(kube, "n0", "Quarantined")
        jobs.more(4)
        cost = len(jobs.on("n0"))
        leader.process.send_signal(signal.SIGKILL)
        eventually(lambda: metric(follower, "sidestep_leader"))
        jobs.more(2)
    # With no replica at all the webhook fails open, so the Jobs wait for the restart.
    follower.process.terminate()
    follower.process.wait()
    world.operator()
    with jobs:
        jobs.more(4)
    print(f"{fault} cost {cost} pods")
    assert len(jobs.on("n0")) == cost <= 4
    eventually(lambda: len(jobs.pods()) == jobs.created)
    steered = sum(steered_off(pod) == "n0" for pod in jobs.pods())
    eventually(lambda: (incident(kube)["podsLost"], incident(kube)["podsSteered"]) == (cost, steered))
    assert len(health(kube, "n0")["incidents"]) == 1

    world.lab.mend_node("n0")
    becomes(kube, "n0", "Healthy", "Released")
    with jobs:
        eventually(lambda: len(jobs.on("n0")) > cost)
    eventually(lambda: len(lost(jobs.pods())) <= cost and not probe_pods(kube))
    assert len(kube.events("NodeReleased", "default")) >= 1


def many_quarantines(world, kube):
    """Starts an operator with so many that a pause in the steered pods is 3 s. Returns it and the nodes."""
    bad = [f"n{number}" for number in range(1, 16)]
    world.nodes(len(bad) + 1)
    for name in bad:
        kube.create({"kind": "NodeHealth", "metadata": {"name": name}, "spec": {"override": "Quarantine"}})
    operator = world.operator()
    eventually(lambda: set(quarantined(kube)) == set(bad))
    return operator, bad


def test_a_leader_that_is_stopped_stores_its_counts_of_steered_pods_first(world, kube):
    operator, bad = many_quarantines(world, kube)
    for number in range(3):
        kube.create(build.pod(f"p{number}", build.STEER))
    eventually(lambda: metric(operator, "sidestep_quarantine_pods_steered_total") == 3)
    operator.process.terminate()
    assert operator.process.wait(30) == 0
    assert [incident(kube, name).get("podsSteered") for name in bad] == [3] * len(bad)


def test_a_run_of_steered_pods_costs_each_quarantine_one_write(world, kube):
    _, bad = many_quarantines(world, kube)

    def writes():
        return [record["metadata"]["generation"] for record in kube.list("NodeHealth")]

    before, pods, until = writes(), 0, time.monotonic() + 8
    while time.monotonic() < until:
        kube.create(build.pod(f"p{pods}", build.STEER))
        pods += 1
        time.sleep(0.2)
    eventually(lambda: all(incident(kube, name).get("podsSteered") == pods for name in bad))
    assert writes() == [generation + 1 for generation in before]


def test_under_observe_no_pod_is_steered_and_the_incident_counts_what_enforcing_would_have_saved(world, kube):
    world.nodes(4, n0="reject")
    kube.create(build.policy(nodeHealth={"mode": "Observe"}, freeRetries=0))
    world.operator()
    with Jobs(world) as jobs:
        becomes(kube, "n0", "Quarantined")
        jobs.more(6)
    eventually(lambda: incident(kube)["podsLost"] == len(jobs.on("n0")) == jobs.created)
    found = incident(kube)
    later = [pod for pod in jobs.pods() if pod["metadata"]["creationTimestamp"][:19] > found["since"][:19]]
    assert (found["mode"], found["podsSteered"], found["podsLostAfter"]) == ("Observe", 0, len(later))
    assert later


def test_a_node_that_rejects_only_gpu_pods_gets_the_others_and_a_gpu_job_waits_for_room(world, kube):
    for number in range(4):
        world.lab.add_node(f"n{number}", gpus=1, fault="gpu" if number == 0 else "none")
    world.operator()
    with Jobs(world, gpus=1) as jobs:
        assert becomes(kube, "n0", "Quarantined")["scope"] == {"resources": [GPU]}
        jobs.more(4)
    assert len(jobs.on("n0")) <= 4
    namespace = world.add_namespace(build.STEER)

    def run(**job):
        name = kube.create(one_pod_job(namespace, **job))["metadata"]["name"]
        return lambda: next(iter(kube.pods(name, namespace=namespace)), {"spec": {}, "status": {}})

    plain = run()
    assert eventually(lambda: plain()["spec"].get("nodeName")) == "n0"
    holders = [run(gpus=1, runs=True) for _ in range(3)]
    eventually(lambda: all(holder()["status"].get("phase") == "Running" for holder in holders))
    waiting = run(gpus=1)
    eventually(
        lambda: any(c.get("reason") == "Unschedulable" for c in waiting()["status"].get("conditions", []))
    )
    freed = holders[0]()
    kube.delete("Job", freed["metadata"]["labels"]["app"], namespace)
    eventually(lambda: waiting()["status"]["phase"] == "Succeeded")
    assert waiting()["spec"]["nodeName"] == freed["spec"]["nodeName"]


def test_a_dead_zone_costs_a_few_pods_and_a_node_that_joins_it_none(world, kube):
    for number in range(36):
        world.lab.add_node(f"n{number}", zone=f"z{number % 3}")
    world.lab.break_zone("z0", "no-ip")
    world.operator()
    dead = [f"n{number}" for number in range(0, 36, 3)]
    with Jobs(world, affinity=prefers(ZONE, "z0")) as jobs:
        becomes(kube, Domain(ZONE, "z0").record_name, "Quarantined")
        jobs.more(3)
        cost = len(jobs.on(*dead))
        world.lab.add_node("late", zone="z0")
        jobs.more(8)
    print(f"the zone cost {cost} pods")
    assert len(jobs.on(*dead, "late")) == cost < 20
    assert set(quarantined(kube)) <= {*dead, "late", Domain(ZONE, "z0").record_name}
    records = lambda: [i for record in kube.list("NodeHealth") for i in record["status"]["incidents"]]  # noqa: E731
    # A pod that only preferred other nodes, during the doubt before a verdict, is in no incident.
    steered = sum(bool(parse_pod(pod).exclusions.targets) for pod in jobs.pods())
    eventually(lambda: sum(i["podsLost"] for i in records()) == cost)
    eventually(lambda: sum(i["distinctPodsSteered"] for i in records()) >= steered)
