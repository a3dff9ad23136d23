"""`explain` on Pending and missing pods, against the real scheduler, controllers and admission."""

import json
import re

from sidestep.model.base.names import QUARANTINE_TAINT
from tests.support import build
from tests.support.kube import eventually
from tests.support.world import token_of, with_fault

# How the scheduler words each cause.
WORDS = {
    "were unschedulable": ["Cordoned"],
    "untolerated taint": ["NotReady", "Taint"],
    "Pod's node affinity/selector": ["Selector", "Sidestep"],
    "Insufficient cpu": ["Size", "Room"],
    "(?:volume node affinity|PersistentVolume's node affinity)": ["Volume"],
}


def explained(world, target, **options):
    result = world.cli("explain", target, "-n", world.namespace, "-o", "json", **options)
    assert result.returncode == 0, result.stderr
    print(result.stdout)
    return json.loads(result.stdout)


def scheduler_says(kube, name):
    conditions = kube.get("Pod", name)["status"].get("conditions", ())
    return next((c["message"] for c in conditions if c.get("reason") == "Unschedulable"), "")


def test_the_counts_agree_with_the_scheduler_and_refusals_are_named(world, kube):
    def add(name, zone="a", pool="gpu", **options):
        world.lab.add_node(name, zone=zone, labels={"pool": pool}, **options)

    add("cordoned")
    kube.patch("Node", "cordoned", {"spec": {"unschedulable": True}})
    add("down", taints=[{"key": "node.kubernetes.io/not-ready", "effect": "NoSchedule"}])
    add("tainted", pool="cpu", taints=[{"key": "team", "value": "ml", "effect": "NoSchedule"}])
    add("cpu-1", pool="cpu")
    add("cpu-2", pool="cpu", allocatable={"cpu": "1"})
    add("small", allocatable={"cpu": "2"})
    add("far", zone="b")
    add("full")
    add("bad")
    neighbour = build.pod("neighbour", requests={"cpu": "14"}, nodeName="full")
    neighbour["metadata"]["namespace"] = world.add_namespace()
    kube.create(neighbour)
    size = {"accessModes": ["ReadWriteOnce"], "storageClassName": ""}
    zone = {"matchExpressions": [{"key": "topology.kubernetes.io/zone", "operator": "In", "values": ["a"]}]}
    volume = {**size, "capacity": {"storage": "1Gi"}, "hostPath": {"path": "/data"}}
    volume["nodeAffinity"] = {"required": {"nodeSelectorTerms": [zone]}}
    claim = {**size, "volumeName": world.namespace, "resources": {"requests": {"storage": "1Gi"}}}
    kube.create({"kind": "PersistentVolume", "metadata": {"name": world.namespace}, "spec": volume})
    kube.create({"kind": "PersistentVolumeClaim", "metadata": {"name": "data"}, "spec": claim})
    eventually(lambda: kube.get("PersistentVolumeClaim", "data")["status"]["phase"] == "Bound")
    ours = {"key": "kubernetes.io/hostname", "operator": "NotIn", "values": ["bad"]}
    required = {
        "requiredDuringSchedulingIgnoredDuringExecution": {
            "nodeSelectorTerms": [{"matchExpressions": [ours]}]
        }
    }
    asks = {
        "requests": {"cpu": "4"},
        "nodeSelector": {"pool": "gpu"},
        "volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}],
    }
    noted = {"sidestep.dev/exclusions": json.dumps({"required": ["bad"], "requiredBy": [ours]})}
    kube.create(build.pod("train", noted, affinity={"nodeAffinity": required}, **asks))
    message = eventually(
        lambda: "0/9" in (said := scheduler_says(kube, "train")) and "olume" in said and said
    )

    answer = explained(world, "pod/train")
    pending = answer["pods"][0]["pending"]
    assert pending["ruledOut"] == {
        "Cordoned": ["cordoned"],
        "NotReady": ["down"],
        "Taint": ["tainted"],
        "Selector": ["cpu-1", "cpu-2"],
        "Size": ["small"],
        "Volume": ["far"],
        "Claim": [],
        "Room": ["full"],
        "Sidestep": ["bad"],
        "Other": [],
    }
    for words, causes in WORDS.items():
        counted = re.findall(
            rf"(\d+) [^,]*?{words}", message.partition("available:")[2].partition("preemption")[0]
        )
        assert sum(map(int, counted)) == sum(pending["counts"][cause] for cause in causes), (words, message)
    assert (pending["sidestepIsReason"], pending["nearestMiss"]["node"]) == ("Yes", "bad")
    assert answer["Pod train"][0] == "Not bound to a node, so it can blame none."
    # The same pod without our term goes where `explain` said it would.
    kube.create(build.pod("twin", **asks))
    assert eventually(lambda: kube.get("Pod", "twin")["spec"].get("nodeName")) == "bad"

    rule = {"apiGroups": ["", "apps", "batch", "sidestep.dev"], "resources": ["*"], "verbs": ["get", "list"]}
    account = {"kind": "ServiceAccount", "name": "default", "namespace": world.namespace}
    kube.create({"kind": "Role", "metadata": {"name": "read"}, "rules": [rule]})
    role = {"kind": "Role", "name": "read"}
    kube.create({"kind": "RoleBinding", "metadata": {"name": "read"}, "roleRef": role, "subjects": [account]})
    tenant = world.lab.plane.write_kubeconfig("tenant", token_of(kube, "default"))
    answer = explained(world, "pod/train", kubeconfig=tenant)
    pending = answer["pods"][0]["pending"]
    assert (pending["sidestepIsReason"], pending["counts"]) == ("Unknown", None)
    assert "You may not list nodes" in answer["Why train is Pending"][0]

    kube.create({"kind": "ResourceQuota", "metadata": {"name": "team"}, "spec": {"hard": {"pods": "2"}}})
    eventually(lambda: kube.get("ResourceQuota", "team")["status"].get("used"))
    kube.create(build.deployment("web", 3))
    kube.create(build.job("load"))
    eventually(
        lambda: {e["involvedObject"]["kind"] for e in kube.events("FailedCreate")} == {"ReplicaSet", "Job"}
    )
    eventually(lambda: "ReplicaFailure" in str(kube.get("Deployment", "web")["status"]))
    for target, kind, missing in (("deploy/web", "ReplicaSet", 3), ("job/load", "Job", 1)):
        [refusal] = explained(world, target, kubeconfig=tenant)["refusals"]
        assert (refusal["controller"]["kind"], refusal["missing"]) == (kind, missing)
        assert (refusal["reason"], refusal["name"]) == ("ResourceQuota", "team")
    kube.delete("PersistentVolumeClaim", "data")
    kube.delete("PersistentVolume", world.namespace)


def test_on_a_large_full_cluster_only_some_pods_are_read_and_the_answer_says_so(world, kube):
    world.nodes(5)
    elsewhere = world.add_namespace()
    for number in range(4):
        neighbour = build.pod(f"neighbour-{number}", requests={"cpu": "14"}, nodeName=f"n{number}")
        neighbour["metadata"]["namespace"] = elsewhere
        kube.create(neighbour)
    kube.patch("Node", "n4", {"spec": {"taints": [{"key": QUARANTINE_TAINT, "effect": "NoSchedule"}]}})
    kube.create(build.pod("train", requests={"cpu": "4"}))
    eventually(lambda: "0/5" in scheduler_says(kube, "train"))
    small_limits = (
        "from sidestep.kube import client, node_pods\n"
        "client.PAGE_SIZE, node_pods.MOST_PODS, node_pods._MAX_NODES = 1, 2, 2\n"
        "node_pods._SAMPLE_NODES, node_pods._FIRST_NODES = 1, 2"
    )

    def explain(*flags):
        arguments = ["explain", "pod/train", "-n", world.namespace, "-o", "json", *flags]
        answer = json.loads(world.cli(*arguments, entry=with_fault(small_limits)).stdout)
        pending = answer["pods"][0]["pending"]
        causes = {cause: nodes for cause, nodes in pending["ruledOut"].items() if nodes}
        noted = any("--all-pods" in note for note in answer.get("Note", ()))
        return causes, pending["unchecked"], pending["sidestepIsReason"], noted

    sampled = {"Room": ["n0"], "Sidestep": ["n4"], "Other": ["n1", "n2", "n3"]}
    assert explain() == (sampled, ["the room on 3 node(s)"], "Unknown", True)
    assert explain("--all-pods") == ({"Room": ["n0", "n1", "n2", "n3"], "Sidestep": ["n4"]}, [], "Yes", False)
