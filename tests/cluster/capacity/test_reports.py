"""`sidestep capacity` as a user runs it, with no operator in the cluster."""

import csv

import yaml

from tests.cluster.capacity.scene import DRA, GPU, INSTANCE, avoid, claim_devices, offer_devices, report
from tests.support import build
from tests.support.kube import eventually
from tests.support.world import token_of


def names(listing):
    return [item["name"] for item in listing["items"]]


def test_nodes_with_gpus_devices_and_troubles(world, kube):
    a100 = {INSTANCE: "p4d", "nvidia.com/gpu.product": "A100"}
    for name in ("gpu-1", "gpu-2"):
        world.lab.add_node(name, labels=a100, allocatable={GPU: "8"})
    world.lab.add_node("dra", labels={"beta.kubernetes.io/instance-type": "p5"})
    offer_devices(kube, "dra", 4)
    avoid(kube, "gpu-2", workloads=3)
    trainer = build.pod("trainer", nodeName="gpu-1")
    trainer["spec"]["containers"][0]["resources"] = {"limits": {GPU: 5, "cpu": 4}}
    kube.create(trainer)
    kube.create(build.pod("server", **claim_devices(kube, "gpus", 3)))
    eventually(lambda: len(kube.pods(phase="Running")) == 2)

    summary = report(world)
    assert summary["gpus"] == {"allocatable": 20, "requested": 8, "usable": 4}
    assert [summary["largestFree"][name] for name in (GPU, DRA)] == ["3", "1"]
    assert summary["unusable"]["Suspect"][GPU] == "8"
    assert summary["suspectNodes"] == [{"name": "gpu-2", "workloads": 3}]
    table = world.cli("capacity").stdout
    assert [GPU, "16", "5", "31%", "3", "3", "8"] in map(str.split, table.splitlines())
    assert max(map(len, table.splitlines())) <= 80

    assert [line.split() for line in world.cli("capacity", "nodes", "--sort", "gpu").stdout.splitlines()] == [
        ["NODE", "STATE", "CPU", "MEMORY", "GPU", "INSTANCE", "GPU-TYPE"],
        ["gpu-1", "Usable", "4/16", "0/64Gi", "5/8", "p4d", "A100"],
        ["dra", "Usable", "100m/16", "0/64Gi", "3/4", "p5", "H100"],
        ["gpu-2", "Suspect", "0/16", "0/64Gi", "0/8", "p4d", "A100"],
    ]
    assert names(report(world, "nodes", "-l", f"{INSTANCE} in (p4d)")) == ["gpu-1", "gpu-2"]
    rows = csv.DictReader(world.cli("capacity", "--node", "gpu-1", "-o", "csv").stdout.splitlines())
    assert {row["resource"]: row["usable"] for row in rows}["cpu"] == "12"
    (server,) = report(world, "pods", "-A", "--node", "dra")["items"]
    assert (server["name"], server["devices"]) == ("server", {DRA: "3"})


def test_pods_and_their_containers(world, kube):
    world.nodes(1)
    sidecar = {
        "name": "proxy",
        "image": "=1+1",
        "restartPolicy": "Always",
        "resources": {"limits": {"cpu": 1}},
    }
    kube.create(build.pod("web", initContainers=[sidecar]))
    kube.create(build.pod("huge", requests={"cpu": "100"}))
    eventually(lambda: kube.pods("web", "Running"))
    here = ("pods", "-n", world.namespace)

    listing = world.cli("capacity", *here, "--containers", "-l", "app=web", "-o", "yaml").stdout
    (web,) = yaml.safe_load(listing)["items"]
    assert (web["labels"], web["phase"], web["requested"]) == ({"app": "web"}, "Running", {"cpu": "1100m"})
    assert [(c["type"], c["image"], c["requested"]) for c in web["containers"]] == [
        ("sidecar", "=1+1", {"cpu": "1"}),
        ("app", "app:1", {"cpu": "100m"}),
    ]
    sheet = world.cli("capacity", *here, "--containers", "--phase", "running", "-o", "csv").stdout
    assert [row["image"] for row in csv.DictReader(sheet.splitlines())] == ["'=1+1", "app:1"]
    table = world.cli("capacity", *here, "--containers", "--sort", "cpu").stdout
    assert [line.split()[0] for line in table.splitlines()[1:]] == ["huge", "app", "web", "proxy", "app"]


def test_an_empty_cluster_a_bare_node_and_a_pod_on_a_deleted_node(world, kube):
    empty = world.cli("capacity")
    assert (empty.returncode, empty.stdout.splitlines()[0], empty.stderr) == (0, "No nodes.", "")
    assert report(world, "nodes") == {"items": []}

    kube.create({"kind": "Node", "metadata": {"name": "bare"}})
    kube.create({"kind": "Node", "metadata": {"name": "gone"}})
    # The finalizer keeps the pod, though the garbage collector may mark it failed after a minute.
    orphan = build.pod("orphan", requests={"cpu": "2"}, nodeName="gone")
    orphan["metadata"]["finalizers"] = ["example.com/keep"]
    kube.create(orphan)
    kube.delete("Node", "gone")
    summary = report(world)
    assert (summary["requested"]["cpu"], summary["onMissingNodes"]) == ("0", {"cpu": "2", "pods": "1"})
    assert world.cli("capacity", "nodes").stdout.splitlines()[1].split() == [
        "bare",
        "NotReady",
        "-",
        "-",
        "-",
    ]


def test_bad_input_gets_one_line(world):
    for arguments, cause in [
        (["--phase", "Done"], "'Done' is not one of Pending"),
        (["nodes", "--sort", "size"], "cannot sort by 'size'"),
        (["--node", "absent"], "no node named absent"),
        (["pods", "-l", "a in b"], "is not a label selector"),
    ]:
        result = world.cli("capacity", *arguments)
        assert result.returncode and not result.stdout
        assert cause in result.stderr and result.stderr.count("\n") == 1


def test_it_needs_only_to_list_and_names_the_rights_that_it_lacks(world, kube, request):
    world.nodes(1)
    name = world.namespace
    user = world.lab.plane.write_kubeconfig(f"{name}.kubeconfig", token_of(kube, "default"))

    def grant(kind, *resources):
        rules = [{"apiGroups": [""], "resources": resources, "verbs": ["list"]}]
        kube.create({"kind": kind, "metadata": {"name": name}, "rules": rules})
        subjects = [{"kind": "ServiceAccount", "name": "default", "namespace": name}]
        binding = {"roleRef": {"kind": kind, "name": name}, "subjects": subjects}
        kube.create({"kind": f"{kind}Binding", "metadata": {"name": name}, **binding})
        request.addfinalizer(lambda: [kube.delete(k, name) for k in (kind, f"{kind}Binding")])

    def allowed(*arguments):
        result = world.cli("capacity", *arguments, kubeconfig=user)
        return result if result.returncode == 0 else None

    grant("Role", "pods")
    eventually(lambda: allowed("pods", "-n", name))
    refusal = world.cli("capacity", kubeconfig=user)
    assert refusal.returncode == 1
    assert "needs the right to list nodes and pods across the cluster" in refusal.stderr

    grant("ClusterRole", "pods", "nodes")
    partial = eventually(allowed)
    assert partial.stdout.startswith("1 node: 1 Usable")
    assert "resourceclaims.resource.k8s.io and resourceslices.resource.k8s.io" in partial.stderr
    assert "detours.sidestep.dev and sidesteppolicies.sidestep.dev" in partial.stderr
