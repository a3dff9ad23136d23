"""Real Airflow, KubeSpawner and Dagster, with three tries each, whose pods prefer a node that fails them.

Probes pass on that node, so no quarantine helps: only the tool's own failed try can.
"""

import json
import os
import subprocess

import pytest

from tests.peers.environments import HERE, python_of
from tests.support import build
from tests.support.steering import LIKES_N0

WORKLOADS = {
    "airflow": "airflow/sales/load",
    "dagster": "dagster/sales/load",
    "kubespawner": "jupyterhub/analyst",
}
# Seconds that a tool waits for its pod to start. Dagster looks only every 10 s.
TIMEOUTS = {"airflow": 20, "dagster": 30, "kubespawner": 12}


def run(tool, world, folder):
    """Returns the tool's own verdict, and the node of each try as the scheduler reported it."""
    kube, log = world.kube, folder / "log"
    case = {"namespace": world.namespace, "affinity": LIKES_N0, "timeout": TIMEOUTS[tool]}
    env = {
        "PATH": os.defpath,
        "HOME": str(folder),
        "KUBECONFIG": str(world.lab.kubeconfig),
        "CASE": json.dumps(case),
    }
    command = [python_of(tool), HERE / f"drivers/run_{tool}.py"]
    try:
        with log.open("w") as output:
            subprocess.run(
                command, env=env, cwd=folder, stdout=output, stderr=output, timeout=270, check=True
            )
    finally:
        print(log.read_text()[-6000:])
    events = sorted(kube.events("Scheduled"), key=lambda event: int(event["metadata"]["resourceVersion"]))
    verdict = log.read_text().rpartition("RESULT ")[2].split()[0]
    return verdict, [event["message"].split()[-1] for event in events]


@pytest.mark.parametrize("fault", ["sysctl"])
@pytest.mark.parametrize("tool", WORKLOADS)
def test_a_tool_loses_one_try(world, kube, tmp_path, tool, fault):
    """`sysctl` rejects the pod."""
    world.nodes(3, n0=fault)
    kube.annotate("Namespace", world.namespace, build.STEER)
    world.operator()
    verdict, nodes = run(tool, world, tmp_path)
    assert (verdict, [node == "n0" for node in nodes]) == ("succeeded", [True, False])
    assert not kube.events("NodeQuarantined", "")
    for command in (["status"], ["explain", WORKLOADS[tool]]):
        print(text := world.cli(*command, "-n", world.namespace).stdout)
        assert WORKLOADS[tool] in text


@pytest.mark.parametrize("tool", WORKLOADS)
def test_without_sidestep_it_loses_all_three(world, tmp_path, tool):
    world.nodes(3, n0="sysctl")
    assert run(tool, world, tmp_path) == ("failed", ["n0"] * 3)
