import json
import os
import secrets
from pathlib import Path

import pytest

from scripts.release import package_chart
from tests.nodes.real_lab import start_real_lab
from tests.nodes.workloads import await_replicas, is_ready, only_on
from tests.support.kube import Kube, eventually
from tests.support.webhook import answered
from tests.support.world import HOME, WORKLOAD_KINDS, shows_failure


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="measure what each fault costs; see test_checks.py")


def pytest_collection_modifyitems(config, items):
    """Two files come last: one has an outage, which the leader remembers, and one ends with no replica."""
    last = {"test_checks.py": 1, "test_in_cluster.py": 2}
    items.sort(key=lambda item: last.get(item.path.name, 0))
    for item in items:
        # The first test's time includes the cluster's start.
        item.add_marker(pytest.mark.timeout(1800 if config.getoption("--long") else 900))


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    """Nodes n1 to n4, and the packaged chart installed with default values. No replica is on n3 or n4."""
    chart = package_chart(tmp_path_factory.mktemp("chart"))
    with start_real_lab([Path(os.environ["TEST_IMAGE"])]) as lab:
        kube = Kube(lab.kubeconfig)
        try:
            with only_on(kube, "n1", "n2"):
                lab.helm("install", "sidestep", chart, "-n", HOME, "--create-namespace")
                await_replicas(kube)
                eventually(lambda: [is_ready(p) for p in kube.pods(namespace="kube-system")] == [True, True])
            eventually(lambda: answered(kube))
        except AssertionError:
            print(*(event["message"] for event in kube.list("Event", "")), lab.container_logs("*"), sep="\n")
            raise
        yield lab


@pytest.fixture
def kube(cluster):
    """A client in a new namespace. Afterwards the nodes are mended, and the policy and records removed."""
    kube = Kube(cluster.kubeconfig, f"test-{secrets.token_hex(4)}")
    kube.create({"kind": "Namespace", "metadata": {"name": kube.namespace}})
    eventually(lambda: kube.get("ServiceAccount", "default"))
    yield kube
    print(*(json.dumps(record.get("status")) for record in kube.list("NodeHealth")), sep="\n")
    logs = cluster.container_logs(HOME, "sidestep-*")
    print(logs[-8000:])
    for node in cluster.nodes.values():
        node.mend()
    for kind in WORKLOAD_KINDS:
        kube.delete(kind)
    eventually(lambda: kube.delete("Pod") or not kube.list("Pod"), 120)
    for kind in ("SidestepPolicy", "Detour", "NodeHealth"):
        kube.delete(kind)
    assert not shows_failure(logs) and "is forbidden: User" not in logs
