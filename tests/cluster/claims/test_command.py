"""`sidestep claims`, with no operator in the cluster."""

import json

from tests.support import build
from tests.support.dra import QUEUE, consumer, using
from tests.support.world import token_of


def test_claims_are_listed_with_devices_nodes_holders_and_findings(dra, world, kube):
    dra.nodes(2)
    dra.idle("leaked", on="n0")
    pod = dra.run("train", on="n1")
    dra.claim("wanted", labels={"team": "a"})
    kube.create(build.pod("waiter", **using("wanted")))

    def claims(*arguments):
        result = world.cli("claims", "-n", world.namespace, *arguments)
        assert result.returncode == 0, result.stderr
        return result.stdout

    assert [line.split() for line in claims().splitlines()[:4]] == [
        ["NAME", "STATE", "DEVICES", "NODE", "HOLDERS", "FINDINGS"],
        ["leaked", "allocated", "gpu-0", "n0", "<none>", "Idle"],
        ["train", "allocated,reserved", "gpu-0", "n1", "pod/train", "<none>"],
        ["wanted", "pending", "<none>", "<none>", "<none>", "<none>"],
    ]
    row = claims("-A", "-l", "team=a", "-o", "wide").splitlines()[1].split()
    assert (row[0], row[1], row[-1]) == (world.namespace, "wanted", "waiter")

    dra.reserve("train", consumer(pod), {**QUEUE, "name": "\x1b[2Jwiped"})
    text = claims("--findings")
    assert "train: ForeignConsumer: " in text and "wanted" not in text and "\x1b" not in text
    (item,) = json.loads(claims("train", "-o", "json"))["items"]
    assert item["devices"] == [{"driver": "gpu.example.com", "pool": "n1", "device": "gpu-0"}]
    assert item["nodes"] == ["n1"] and item["holders"][0] == consumer(pod)
    assert [finding["reason"] for finding in item["findings"]] == ["ForeignConsumer"]

    assert "'a(' is not a label selector" in world.cli("claims", "-l", "a(").stderr
    missing = world.cli("claims", "-n", world.namespace, "nope")
    assert missing.returncode == 1
    assert (
        missing.stderr == f"sidestep: there is no ResourceClaim 'nope' in the namespace {world.namespace}\n"
    )


def test_a_user_who_may_not_list_nodes_gets_no_false_findings(dra, world, kube):
    dra.nodes(1)
    dra.run("train")
    dra.grant({"name": "default"}, ["list"], "pods", "resourceclaims")
    kubeconfig = world.lab.plane.write_kubeconfig("claims-user", token_of(kube, "default"))

    result = world.cli("claims", "-n", world.namespace, "-o", "json", kubeconfig=kubeconfig)
    (item,) = json.loads(result.stdout)["items"]
    assert item["nodes"] == ["n0"] and item["findings"] == []
    assert "may not list nodes" in result.stderr
