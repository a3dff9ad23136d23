"""The ClusterCapacity object and the metrics, kept by a running operator."""

import itertools
import random
from datetime import datetime

from tests.cluster.capacity.scene import DRA, GPU, INSTANCE, avoid, claim_devices, offer_devices, report
from tests.support import build
from tests.support.kube import consistently, eventually
from tests.support.world import metric


def churn(world, rng, step):
    kube = world.kube
    pods = [pod["metadata"]["name"] for pod in kube.pods()]
    node = rng.choice(["n0", "n1", "n2", "n3"])
    action = rng.random()
    if action < 0.55 or not pods:
        requests = {"cpu": rng.choice(["0.1", "1", "99"]), "memory": rng.choice(["129e6", "1.5Gi"])}
        kube.create(build.pod(f"p{step}", requests=requests, nodeName=rng.choice(["", node])))
    elif action < 0.65:
        kube.delete("Pod", rng.choice(pods), gracePeriodSeconds=0)
    elif action < 0.75:
        ending = {"status": {"phase": rng.choice(["Succeeded", "Failed"])}}
        kube.patch("Pod", rng.choice(pods), ending, sub="status")
    elif not kube.get("Node", node):
        world.lab.add_node(node, labels={INSTANCE: rng.choice("ab")}, allocatable={GPU: "4"})
    elif action < 0.85:
        kube.delete("Node", node)
    else:
        kube.patch("Node", node, {"spec": {"unschedulable": rng.random() < 0.5}})


def test_after_churn_it_equals_a_fresh_report_and_is_written_sparingly(world, kube):
    world.lab.add_node("early", labels={INSTANCE: "retired"}, allocatable={"example.com/fpga": "1"})
    operator = world.operator(webhook=False)
    versions = {}

    def stored():
        if body := kube.get("ClusterCapacity", "cluster"):
            meta = body["metadata"]
            versions[meta["uid"], meta["generation"]] = meta["annotations"]["sidestep.dev/updated-at"]
            return body["status"]
        return None

    assert eventually(stored)["allocatable"]["example.com/fpga"] == "1"
    assert metric(operator, "sidestep_capacity_allocatable", resource="example.com/fpga") == 1

    kube.delete("Node", "early")
    for name in ("dra", "suspect"):
        world.lab.add_node(name)
    offer_devices(kube, "dra", 4)
    avoid(kube, "suspect", workloads=3)
    kube.create(build.deployment("server", 1, **claim_devices(kube, "gpus", 3)))
    rng = random.Random(6)
    for step in range(150):
        churn(world, rng, step)
        stored()
    # Pods on deleted nodes are collected a minute later, which would spoil the quiet below.
    for name in {"n0", "n1", "n2", "n3"} - {node["metadata"]["name"] for node in kube.list("Node")}:
        world.lab.add_node(name)
    eventually(lambda: kube.pods("server", "Running"))
    eventually(lambda: not any(pod["spec"].get("nodeName") for pod in kube.pods(phase="Pending")))
    eventually(lambda: "example.com/fpga" not in stored()["allocatable"])
    eventually(lambda: stored() == report(world), timeout=120)

    status = stored()
    assert (status["requested"][DRA], status["nodesByState"]["Suspect"]) == ("3", 1)
    assert int(status["requested"]["pods"]) > 10
    for name, labels, value in [
        ("requested", {"resource": "pods"}, status["requested"]["pods"]),
        ("free", {"state": "Usable", "resource": DRA}, 1),
        ("by_gpu_type", {"gpu_type": "H100", "figure": "requested", "resource": DRA}, 3),
        ("nodes", {"state": "Suspect"}, 1),
    ]:
        assert metric(operator, f"sidestep_capacity_{name}", **labels) == float(value)
    assert "retired" not in (page := operator.fetch("/metrics")[1]) and "fpga" not in page

    # A change that moves no figure causes no write, though the interval passes.
    def writes():
        return metric(operator, "sidestep_writes_total", resource="clustercapacities")

    before = writes()
    kube.annotate("Node", "dra", {"note": "heartbeat"})
    consistently(lambda: writes() == before, 12)
    kube.delete("ClusterCapacity", "cluster")
    assert eventually(stored) == status

    # Generations count the writes, those between two looks too.
    for ((uid, generation), at), ((next_uid, next_generation), next_at) in itertools.pairwise(
        versions.items()
    ):
        between = next_generation - generation if uid == next_uid else 1
        assert (datetime.fromisoformat(next_at) - datetime.fromisoformat(at)).total_seconds() > 9.9 * between
    assert len(versions) >= 3
