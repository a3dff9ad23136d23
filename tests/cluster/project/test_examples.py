import subprocess

import pytest

from tests.support import build
from tests.support.kube import eventually
from tests.support.spark import spark_crds
from tests.support.steering import LIKES_N0, running
from tests.support.world import ROOT


@pytest.fixture
def spark(kube):
    with spark_crds(kube):
        yield


def apply(world, *arguments):
    lab = world.lab
    command = [
        lab.plane.binaries / "kubectl",
        f"--kubeconfig={lab.kubeconfig}",
        f"--cache-dir={lab.processes.folder}",
    ]
    result = subprocess.run(
        [*command, "apply", "--validate=strict", *arguments], capture_output=True, text=True
    )
    assert (result.returncode, result.stderr) == (0, "")


def test_every_example_applies(world, kube, spark):
    world.nodes(2)
    world.operator()
    examples = sorted((ROOT / "examples").glob("*.yaml"))
    assert len(examples) >= 7
    for example in examples:
        apply(world, "-n", world.namespace, "-f", example)
        if "SidestepPolicy" in example.read_text():
            eventually(lambda: all("status" in policy for policy in kube.list("SidestepPolicy")))
    assert {policy["status"]["conditions"][0]["status"] for policy in kube.list("SidestepPolicy")} == {"True"}
    running(kube, "web", 3)
    running(kube, "gated", 3)


def test_a_stuck_spark_executor_is_evicted_under_its_applications_annotation(world, kube, spark):
    world.nodes(2, n0="attach")
    kube.create(build.policy(stuckAfter="1s"))
    world.operator()
    apply(world, "-n", world.namespace, "-f", ROOT / "examples/spark.yaml")

    def child_of(parent, name, **spec):
        body = build.pod(name, **spec)
        owner = {key: parent[key] for key in ("apiVersion", "kind")} | {
            k: parent["metadata"][k] for k in ("name", "uid")
        }
        body["metadata"]["ownerReferences"] = [{**owner, "controller": True}]
        body["metadata"]["labels"]["spark-role"] = name
        return kube.create(body)

    driver = child_of(
        kube.get("SparkApplication", "pi"), "driver", nodeSelector={"kubernetes.io/hostname": "n1"}
    )
    child_of(driver, "executor", affinity=LIKES_N0)
    eventually(lambda: not kube.get("Pod", "executor"))
    child_of(driver, "executor", affinity=LIKES_N0)
    running(kube, "executor", 1)
    assert [detour["spec"]["workload"]["kind"] for detour in kube.list("Detour")] == ["SparkApplication"]


def test_the_lab_pages_job_meets_the_broken_node_and_is_saved(world, kube):
    for number in range(3):
        world.lab.add_node(f"node-{number}")
    # A routine check could find the fault before the Job does.
    world.set_policy(nodeHealth={"sweepEvery": "0s", "probeNewNodes": False})
    world.operator()
    world.lab.break_node("node-0", "reject")
    apply(world, "-n", world.namespace, "-f", ROOT / "examples/lab-job.yaml")
    eventually(lambda: kube.list("Pod", fieldSelector="status.phase=Running"))
    (lost,) = kube.list("Pod", fieldSelector="status.phase=Failed")
    assert (
        lost["spec"]["nodeName"] == "node-0" and "sidestep.dev/free-retry" in lost["metadata"]["annotations"]
    )
