"""The three paths, on the real scheduler and controllers."""

import pytest

from sidestep.model.base.names import RELEASE_LABEL_PREFIX
from tests.support import build
from tests.support.build import STEER
from tests.support.kube import consistently, eventually
from tests.support.steering import (
    GATE,
    LIKES_N0,
    avoided,
    blamed,
    reason,
    running,
    status,
    steered_off,
    terms_of,
    uids,
)
from tests.support.world import metric, with_fault


@pytest.mark.usefixtures("both_ways")
def test_thirty_replicas_get_past_a_rejecting_node(world, kube):
    world.nodes(10, n0="reject")
    world.operator()
    kube.create(build.deployment("web", 30, STEER, requests={"cpu": "2", "memory": "8Gi"}))
    pods = running(kube, "web", 30)
    assert 1 <= len(kube.pods("web", "Failed")) <= 10
    assert "n0" in map(steered_off, pods)
    eventually(lambda: blamed(world) == ["n0"])
    if world.node_health:  # A quarantine needs no Detour.
        return
    [detour] = kube.list("Detour")
    assert detour["metadata"]["name"].startswith("deployment-web-")
    assert detour["metadata"]["ownerReferences"][0]["uid"] == kube.get("Deployment", "web")["metadata"]["uid"]
    [event] = eventually(lambda: kube.events("NodeAvoided"))
    assert event["involvedObject"]["kind"] == "Deployment"
    assert "UnexpectedAdmissionError" in event["message"]


@pytest.mark.parametrize(
    ("make", "fault"),
    [(build.deployment, "no-ip"), (build.stateful_set, "attach"), (build.deployment, "provider")],
)
@pytest.mark.usefixtures("both_ways")
def test_stuck_pods_are_replaced_once_and_others_are_not_touched(world, kube, make, fault):
    world.nodes(3, n0=fault)
    kube.create(build.policy(stuckAfter="2s"))
    kube.create(make("bystander", 1, affinity=LIKES_N0))
    kube.create(make("web", 3, STEER, affinity=LIKES_N0))
    [before] = eventually(
        lambda: [p for p in kube.pods("bystander") if len(p["metadata"]["managedFields"]) > 1]
    )
    eventually(lambda: [pod["spec"].get("nodeName") for pod in kube.pods("web")] == ["n0"] * 3)
    operator = world.operator()  # Only now, so that no quarantine gets ahead of any of them.

    assert {steered_off(pod) for pod in running(kube, "web", 3)} == {"n0"}
    assert metric(operator, "sidestep_evictions_total") == 3
    if world.node_health and fault != "attach":
        eventually(lambda: blamed(world) == ["n0"])
    else:
        assert status(kube)["nodes"][0]["failures"] == 3
    assert kube.pods("bystander") == [before]
    later = kube.create(build.pod("later"))
    assert "affinity" not in later["spec"]
    assert "annotations" not in later["metadata"]


@pytest.mark.usefixtures("both_ways")
def test_a_stateful_set_that_deletes_its_failed_pods_at_once_is_learned_from(world, kube):
    world.nodes(3, n0="reject")
    world.operator()
    kube.create(build.stateful_set("db", 2, STEER, affinity=LIKES_N0))
    running(kube, "db", 2)
    eventually(lambda: blamed(world) == ["n0"])


@pytest.mark.usefixtures("both_ways")
def test_a_jobs_retry_and_a_cron_jobs_next_run_go_elsewhere(world, kube):
    world.nodes(3, n0="sysctl")
    world.operator()
    done = {"lab.sidestep.dev/exit-code": "0"}
    cron = kube.create(build.cron_job("nightly", STEER, affinity=LIKES_N0, pod_annotations=done))
    owner = {"apiVersion": "batch/v1", "kind": "CronJob", "name": "nightly", "uid": cron["metadata"]["uid"]}
    for name in ("first", "second"):
        # As `kubectl create job --from=cronjob/nightly` does.
        meta = {"name": name, "ownerReferences": [{**owner, "controller": True}]}
        kube.create({"kind": "Job", "metadata": meta, "spec": cron["spec"]["jobTemplate"]["spec"]})
        eventually(lambda name=name: kube.get("Job", name)["status"].get("succeeded"))
        assert kube.get("Job", name)["status"].get("failed", 0) == 0
        assert len(kube.pods("nightly", "Failed")) == 1
    assert [detour["spec"]["workload"] for detour in kube.list("Detour")] == [owner]


def test_a_group_of_bare_pods_shares_one_memory_and_gated_pods_are_patched_in_place(world, kube):
    world.nodes(3, n0="sysctl")
    world.operator()
    group = {**STEER, "sidestep.dev/group": "CI runs/\x1b[31m"}
    waiting = kube.create(
        build.pod("waiting", group, affinity=LIKES_N0, schedulingGates=[{"name": "example.com/hold"}])
    )
    kube.create(build.pod("first", group, affinity=LIKES_N0))
    eventually(lambda: avoided(kube) == ["n0"])
    assert steered_off(kube.create(build.pod("second", group, affinity=LIKES_N0))) == "n0"
    assert not steered_off(kube.create(build.pod("pinned", group, nodeName="n1")))

    eventually(lambda: steered_off(kube.get("Pod", "waiting")) == "n0")
    patched = kube.patch(
        "Pod",
        "waiting",
        [
            {"op": "test", "path": "/spec/schedulingGates/0/name", "value": "example.com/hold"},
            {"op": "remove", "path": "/spec/schedulingGates"},
        ],
    )
    assert uids(running(kube, "waiting", 1)) == uids([waiting]) == uids([patched])
    shown = world.cli("status", "-A", "-o", "wide").stdout
    assert "Group/CI runs/\\x1b[31m" in shown


@pytest.mark.usefixtures("both_ways")
def test_the_gate_opts_in_and_steers_without_a_webhook(world, kube):
    world.nodes(3, n0="no-ip")
    kube.create(build.policy(stuckAfter="1s"))
    world.operator(webhook=False)
    kube.create(build.deployment("web", 2, affinity=LIKES_N0, schedulingGates=GATE))
    assert {steered_off(pod) for pod in running(kube, "web", 2)} == {"n0"}

    other = world.add_namespace({"sidestep.dev/steering": "enforce"})
    kube.namespace = other
    kube.create(build.deployment("ungated", 1, affinity=LIKES_N0))
    eventually(lambda: reason(kube, "EvictionBlocked") == "NoSteeringPath")


def test_our_gates_are_removed_in_every_mode_and_namespace(world, kube):
    world.nodes(1)
    gates = [*GATE, {"name": "sidestep.dev/backoff"}]
    kube.create(build.pod("early", schedulingGates=gates))
    world.operator("--mode=disabled")
    system = build.pod("system", schedulingGates=gates)
    system["metadata"]["namespace"] = "kube-system"
    kube.create(system)
    try:
        running(kube, "early", 1)
        running(kube, "system", 1, "kube-system")
    finally:
        kube.delete("Pod", "system", "kube-system", gracePeriodSeconds=0)


def test_hostname_labels_that_differ_are_missing_or_are_shared(world, kube):
    hostnames = {"differs": "other-name", "missing": None, "shared": "twin", "good": "twin"}
    for name, hostname in hostnames.items():
        world.lab.add_node(name, labels={"kubernetes.io/hostname": hostname})
        if name != "good":
            world.lab.break_node(name, "sysctl")
    world.operator()
    kube.create(build.deployment("web", 12, STEER))
    running(kube, "web", 12)
    eventually(lambda: avoided(kube) == ["differs", "missing", "shared"])
    eventually(lambda: reason(kube, "Steering") == "Required")

    before = uids(kube.pods("web"))
    kube.patch("Deployment", "web", {"spec": {"replicas": 13}})
    [pod] = [pod for pod in running(kube, "web", 13) if not uids([pod]) & before]
    # It also has a release term if a sibling was ever unschedulable.
    assert [term for term in terms_of(pod) if RELEASE_LABEL_PREFIX not in str(term)] == [
        {
            "matchExpressions": [
                {"key": "kubernetes.io/hostname", "operator": "NotIn", "values": ["other-name"]}
            ],
            "matchFields": [
                {"key": "metadata.name", "operator": "NotIn", "values": [name]}
                for name in ("missing", "shared")
            ],
        }
    ]


@pytest.mark.usefixtures("both_ways")
def test_pods_whose_node_was_not_the_schedulers_choice_are_no_evidence(world, kube):
    world.nodes(2, n0="no-ip")
    kube.create(build.policy(stuckAfter="1s"))
    operator = world.operator()
    kube.create(build.deployment("pinned", 1, STEER, nodeName="n0"))
    daemons = build.deployment("agent", 1, STEER, kind="DaemonSet")
    del daemons["spec"]["replicas"]
    kube.create(daemons)
    kube.create(
        build.deployment(
            "queued",
            1,
            STEER,
            affinity=LIKES_N0,
            pod_annotations={"kueue.x-k8s.io/podset-required-topology": "rack"},
        )
    )
    try:
        eventually(lambda: len(kube.events("FailedCreatePodSandBox")) == 3)
        consistently(lambda: not kube.list("Detour") and not metric(operator, "sidestep_evictions_total"), 4)
    finally:
        kube.delete("DaemonSet")


BROKEN_WEBHOOK = """
import sidestep.steering.controller.webhook as webhook
webhook.creation_patch = lambda *arguments: 1 / 0
"""


def test_an_exception_in_the_webhook_admits_the_pod_unchanged(world, kube):
    world.expects_errors = True
    world.nodes(2, n0="sysctl")
    operator = world.operator(entry=with_fault(BROKEN_WEBHOOK))
    group = {**STEER, "sidestep.dev/group": "ci"}
    kube.create(build.pod("first", group, affinity=LIKES_N0))
    eventually(lambda: avoided(kube))
    pod = kube.create(build.pod("second", group))
    assert "affinity" not in pod["spec"]
    assert pod["metadata"]["annotations"] == group
    assert metric(operator, "sidestep_webhook_failures_total") == 1
