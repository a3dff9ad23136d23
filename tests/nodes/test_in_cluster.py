"""The installed chart on real kubelets. The tests share one cluster, and the last one takes it apart."""

import json
import urllib.request
from pathlib import Path

from sidestep.model.base.names import QUARANTINE_TAINT
from tests.nodes.workloads import only_on, replicas, runs, set_policy
from tests.support import build
from tests.support.bundles import Bundle
from tests.support.health import becomes, marks, prefers, probe_pods, quarantined
from tests.support.kube import consistently, eventually
from tests.support.webhook import answered
from tests.support.world import HOME, ROOT, sidestep


def sleeper(name, annotations=None, **spec):
    return build.pod(name, annotations, **runs(), **spec)


def sleepers(name, count):
    return build.deployment(name, count, build.STEER, **runs())


def operator_processes():
    """The `status` of each. This PID namespace holds nothing but the lab."""
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        try:
            if b"/opt/sidestep/bin/sidestep" in (process / "cmdline").read_bytes():
                lines = (process / "status").read_text().splitlines()
                found.append(
                    {key: value.split() for key, _, value in (line.partition(":") for line in lines)}
                )
        except OSError:
            continue
    return found


def test_two_confined_replicas_run_with_in_cluster_credentials(cluster, kube, tmp_path):
    pods = replicas(kube)
    lease = eventually(lambda: kube.get("Lease", "sidestep", HOME))
    assert lease["spec"]["holderIdentity"].partition("_")[0] in {pod["metadata"]["name"] for pod in pods}
    confinement = [(p["Uid"][0], int(p["CapEff"][0], 16), p["Seccomp"][0]) for p in operator_processes()]
    assert confinement == [("65532", 0, "2")] * 2
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    for pod in pods:
        with direct.open(f"http://{pod['status']['podIP']}:8081/metrics", timeout=10) as response:
            assert b"sidestep_ready 1.0" in response.read()

    eventually(lambda: answered(kube))
    result = sidestep("doctor", "-o", "json", "--bundle", tmp_path / "b.tgz", kubeconfig=cluster.kubeconfig)
    assert [check for check in json.loads(result.stdout)["checks"] if check["status"] != "ok"] == []
    assert result.returncode == 0
    bundle = Bundle(tmp_path / "b.tgz")
    assert bundle.missing("notRead") == {}
    assert all("Ready, with" in bundle.texts[f"logs/{pod['metadata']['name']}.log"] for pod in pods)


def test_a_rolling_restart_leaves_no_request_unanswered(kube):
    old = {pod["metadata"]["uid"] for pod in replicas(kube)}
    eventually(lambda: answered(kube))
    restart = {"spec": {"template": {"metadata": {"annotations": {"restarted": "now"}}}}}

    def replaced():
        assert all(answered(kube) for _ in range(3))
        return not old & {pod["metadata"]["uid"] for pod in replicas(kube)}

    with only_on(kube, "n1", "n2"):
        kube.patch("Deployment", "sidestep", restart, HOME)
        eventually(replaced, 180)


def test_a_deployment_is_rescued_from_a_node_that_is_out_of_pod_ips(cluster, kube):
    """With no probes, the workload finds the node with its own pods."""
    set_policy(kube, nodeHealth={"mode": "Disabled"})
    cluster.nodes["n3"].break_("ips")
    kube.create(sleepers("web", 8))
    eventually(
        lambda: any(
            "no IP addresses available" in e["message"] for e in kube.events("FailedCreatePodSandBox")
        )
    )
    assert len(kube.pods("web", "Running")) < 8

    # With no probe to clear it, a sound node counts too if its kubelet is silent for this long.
    set_policy(kube, stuckAfter="30s")
    eventually(lambda: len(kube.pods("web", "Running")) == 8, 180)
    assert "n3" not in [pod["spec"]["nodeName"] for pod in kube.pods("web")]
    steered = [
        p for p in kube.pods("web") if "sidestep.dev/avoided-nodes" in p["metadata"].get("annotations", {})
    ]
    assert steered
    (detour,) = kube.list("Detour")
    assert [node["name"] for node in detour["status"]["nodes"]] == ["n3"]


def test_a_node_that_is_out_of_pod_ips_is_quarantined_and_released(cluster, kube):
    cluster.kubectl("apply", "-f", ROOT / "manifests/components/node-marks/resources.yaml")
    cluster.nodes["n3"].break_("ips")
    likes_bad = prefers("kubernetes.io/hostname", "n3")

    def runs_on(name):
        return eventually(lambda: kube.pods(name, "Running"))[0]["spec"]["nodeName"]

    kube.create(sleeper("accuser", affinity=likes_bad))
    status = becomes(kube, "n3", "Quarantined", "FailedCreatePodSandBox", 60)
    assert "no IP addresses available" in status["message"]
    assert [len(fault["controls"]) for fault in status["faults"]] == [2]
    assert quarantined(kube) == ["n3"]
    kube.create(sleeper("steered", build.STEER, affinity=likes_bad))
    assert runs_on("steered") != "n3"
    set_policy(kube, nodeHealth={"taint": True, "nodeCondition": True, "repairAfter": "1s"})
    eventually(lambda: marks(kube, "n3") == {QUARANTINE_TAINT, "CannotStartPods"})

    cluster.nodes["n3"].mend()
    becomes(kube, "n3", "Healthy", "Released", 180)
    eventually(lambda: not probe_pods(kube) and not marks(kube, "n3"))
    kube.create(sleeper("after", build.STEER, affinity=likes_bad))
    assert runs_on("after") == "n3"


def test_a_released_pod_outlives_a_second_quarantine_and_a_restart_of_its_kubelet(cluster, kube):
    """A kubelet that restarts kills the pods whose required affinity no longer matches its node."""
    set_policy(kube, nodeMatch="Label")
    kube.patch("Node", "n4", {"metadata": {"labels": {"pool": "two"}}})
    kube.patch("Node", "n2", {"metadata": {"labels": {"pool": "two"}}})
    ports = runs(ports=[{"containerPort": 9, "hostPort": 9}])
    kube.create({**(body := sleeper("in-the-way", nodeName="n2")), "spec": body["spec"] | ports})
    eventually(lambda: kube.pods("in-the-way", "Running"))

    def label():
        return kube.get("Node", "n4")["metadata"]["labels"].get("sidestep.dev/node")

    def override(value):
        kube.patch("NodeHealth", "n4", {"spec": {"override": value}})
        eventually(lambda: bool(label()) == bool(value))

    if not kube.get("NodeHealth", "n4"):
        kube.create({"kind": "NodeHealth", "metadata": {"name": "n4"}, "spec": {}})
    override("Quarantine")
    body = sleeper("waits", build.STEER, nodeSelector={"pool": "two"})
    # Either replica may answer, so both must have seen the label.
    eventually(lambda: all(label() in str(kube.create(body, dryRun="All")) for _ in range(8)))
    kube.create({**body, "spec": body["spec"] | ports})
    eventually(lambda: "Unschedulable" in str(kube.get("Pod", "waits")["status"]))
    override(None)
    eventually(lambda: kube.pods("waits", "Running"))
    override("Quarantine")

    # This one shows that the kubelet has restarted, and that it does check its running pods again.
    kube.patch("Node", "n4", {"metadata": {"labels": {"was": "here"}}})
    kube.create(sleeper("witness", nodeSelector={"was": "here"}))
    eventually(lambda: kube.pods("witness", "Running"))
    kube.patch("Node", "n4", {"metadata": {"labels": {"was": None}}})
    cluster.nodes["n4"].restart_kubelet()
    eventually(lambda: kube.get("Pod", "witness")["status"].get("reason") == "NodeAffinity")
    consistently(lambda: kube.pods("waits", "Running"), 2)


def test_pods_start_with_every_replica_down(kube):
    kube.patch("Deployment", "sidestep", {"spec": {"replicas": 0}}, HOME)
    eventually(lambda: not replicas(kube))
    assert kube.get("Lease", "sidestep", HOME)["spec"]["holderIdentity"] == ""
    kube.create(sleepers("alone", 2))
    eventually(lambda: len(kube.pods("alone", "Running")) == 2)
