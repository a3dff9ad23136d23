"""Under the default policy, no pod waits for Sidestep longer than the fault, and none is pushed out."""

import signal

import pytest

from sidestep.model.crds.nodehealth import Domain
from tests.support import build
from tests.support.build import STEER
from tests.support.health import PREFERS_N0, ZONE, becomes
from tests.support.kube import consistently, eventually
from tests.support.steering import avoided, running, steered_off, terms_of, uids
from tests.support.world import metric

REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
ONE_CPU = {"requests": {"cpu": "1"}}


def fill(kube, *nodes):
    """Leaves room for probes, but for no pod that requests a CPU."""
    for node in nodes:
        kube.create(build.pod(f"filler-{node}", requests={"cpu": "15500m"}, nodeName=node))
        running(kube, f"filler-{node}", 1)


def quarantine(kube, name, **spec):
    kube.create(
        {"kind": "NodeHealth", "metadata": {"name": name}, "spec": {"override": "Quarantine", **spec}}
    )
    becomes(kube, name, "Quarantined")


def release(kube, name):
    kube.patch("NodeHealth", name, {"spec": {"override": None}})


def unschedulable(kube, count):
    def found():
        pods = [p for p in kube.pods(phase="Pending") if p["status"].get("conditions")]
        pods = [p for p in pods if p["status"]["conditions"][0].get("reason") == "Unschedulable"]
        return len(pods) == count and pods

    return eventually(found)


def our_labels(kube, node):
    labels = kube.get("Node", node)["metadata"]["labels"]
    return {key: value for key, value in labels.items() if key.startswith("sidestep.dev/")}


def test_every_kind_of_pod_runs_once_the_only_node_with_room_is_released(world, kube):
    world.nodes(3, n0="no-ip")
    fill(kube, "n1", "n2")
    kube.annotate("Namespace", world.namespace, STEER)
    operator = world.operator()
    kube.create(build.pod("first", **ONE_CPU))
    becomes(kube, "n0", "Quarantined")
    kube.create(build.pod("bare", **ONE_CPU))
    kube.create(build.stateful_set("db", 1, **ONE_CPU))
    for name, spec in (
        ("zero", {"backoffLimit": 0}),
        ("one", {"backoffLimit": 1}),
        ("eight", {"parallelism": 8}),
    ):
        kube.create(build.job(name, job_spec=spec, **ONE_CPU))
    waiting = unschedulable(kube, 12)
    world.lab.mend_node("n0")

    eventually(lambda: uids(waiting) <= uids(kube.pods(phase="Running")), 120)
    assert [job["status"].get("failed", 0) for job in kube.list("Job")] == [0, 0, 0]
    assert not metric(operator, "sidestep_evictions_total")
    # One label has released them all, and it goes with the last of them.
    assert list(our_labels(kube, "n0").values()) == [world.namespace]
    for kind in ("Job", "StatefulSet"):
        kube.delete(kind)
    consistently(lambda: our_labels(kube, "n0"), 3)
    kube.delete("Pod", "bare", gracePeriodSeconds=0)
    eventually(lambda: not our_labels(kube, "n0"))


def test_a_zone_is_released_by_the_next_leader_and_a_second_quarantine_holds_again(world, kube):
    zone = Domain(ZONE, "a")
    for name, value in (("n0", "a"), ("n1", "a"), ("n2", "b")):
        world.lab.add_node(name, zone=value)
    fill(kube, "n2")
    leader, _ = world.replicas("--lease-duration=4s")
    quarantine(kube, zone.record_name, domain={"key": ZONE, "value": "a"})
    eventually(lambda: "affinity" in kube.create(build.pod("dry", STEER), dryRun="All")["spec"])
    kube.create(build.job("old", STEER, job_spec={"backoffLimit": 0}, **ONE_CPU))
    waiting = unschedulable(kube, 1)
    leader.process.send_signal(signal.SIGKILL)
    release(kube, zone.record_name)
    assert uids(running(kube, "old", 1)) == uids(waiting)

    kube.delete("NodeHealth", zone.record_name)
    quarantine(kube, zone.record_name, domain={"key": ZONE, "value": "a"})
    kube.create(build.job("new", STEER, job_spec={"backoffLimit": 0}, **ONE_CPU))
    waiting = unschedulable(kube, 1)
    consistently(lambda: uids(kube.pods("new", "Pending")) == uids(waiting), 2)


@pytest.mark.parametrize("command", ["pause", "uninstall"])
def test_a_pause_or_an_uninstall_leaves_no_pod_waiting(world, kube, command):
    world.nodes(2)
    fill(kube, "n1")
    operator = world.operator()
    quarantine(kube, "n0")
    kube.create(build.job("job", STEER, job_spec={"backoffLimit": 0}, **ONE_CPU))
    kube.create(build.deployment("web", 1, STEER, **ONE_CPU))
    waiting = unschedulable(kube, 2)
    if command == "uninstall":
        operator.process.send_signal(signal.SIGKILL)
    assert world.cli(command).returncode == 0
    eventually(lambda: uids(waiting) <= uids(kube.pods(phase="Running")))
    assert world.cli(command).returncode == 0
    assert our_labels(kube, "n0"), "a restarted kubelet would kill the pods"


def test_a_pod_is_released_when_its_namespace_is_no_longer_watched(world, kube):
    world.nodes(2)
    fill(kube, "n1")
    operator = world.operator()
    quarantine(kube, "n0")
    kube.create(build.pod("bare", STEER, **ONE_CPU))
    unschedulable(kube, 1)
    operator.process.terminate()
    world.operator(f"--ignore-namespace={kube.namespace}", webhook=False)
    running(kube, "bare", 1)


@pytest.mark.parametrize("priority", [0, 1000])
def test_a_passing_rejection_neither_strands_the_replacement_nor_preempts_a_job(world, kube, priority):
    world.nodes(2)
    other = {"nodeSelector": {"kubernetes.io/hostname": "n1"}, "requests": {"cpu": "15500m"}}
    kube.create(build.job("bystander", job_spec={"backoffLimit": 0}, **other))
    bystander = uids(running(kube, "bystander", 1))
    kube.create({"kind": "PriorityClass", "metadata": {"name": world.namespace}, "value": priority})
    world.operator()
    group = {**STEER, "sidestep.dev/group": "web"}
    kube.create(build.deployment("web", 0, group, priorityClassName=world.namespace, **ONE_CPU))
    kube.patch("Deployment", "web", {"spec": {"replicas": 1}})
    [pod] = running(kube, "web", 1)
    # The kubelet turns this one pod down, as it does when a pod that has ended still holds its CPU.
    status = {"phase": "Failed", "reason": "OutOfcpu", "message": "Pod was rejected: Node didn't have enough"}
    empty = {"conditions": None, "containerStatuses": None}
    kube.patch("Pod", pod["metadata"]["name"], {"status": status | empty}, sub="status")
    eventually(lambda: avoided(kube) == ["n0"])
    kube.patch("Deployment", "web", {"spec": {"replicas": 2}})

    assert {pod["spec"]["nodeName"] for pod in running(kube, "web", 2)} == {"n0"}
    assert uids(kube.pods("bystander", "Running")) == bystander


def test_a_rollback_returns_to_the_node_on_which_a_mistyped_image_failed(world, kube):
    world.nodes(3)
    world.operator()
    apart = {"labelSelector": {"matchLabels": {"app": "web"}}, "topologyKey": "kubernetes.io/hostname"}
    body = build.deployment("web", 3, STEER, affinity={"podAntiAffinity": {REQUIRED: [apart]}})
    body["spec"]["strategy"] = {"rollingUpdate": {"maxSurge": 0, "maxUnavailable": 1}}
    kube.create(body)
    running(kube, "web", 3)

    def roll_out(fault):
        annotations = {"lab.sidestep.dev/fault": fault}
        kube.patch("Deployment", "web", {"spec": {"template": {"metadata": {"annotations": annotations}}}})

    roll_out("image")
    [event] = eventually(lambda: kube.events("ErrImageNeverPull"))
    node = event["source"]["host"]
    becomes(kube, node, "Healthy")
    kube.delete("Pod", event["involvedObject"]["name"])
    eventually(lambda: avoided(kube) == [node])
    roll_out(None)
    running(kube, "web", 3)


def test_under_karpenter_a_pod_waits_under_a_term_that_a_new_node_meets(world, kube, karpenter):
    world.nodes(2)
    fill(kube, "n1")
    world.operator()
    quarantine(kube, "n0")
    kube.create(build.job("job", STEER, job_spec={"backoffLimit": 0}, requests={"cpu": "10"}))
    [pod] = unschedulable(kube, 1)
    first = our_labels(kube, "n0")["sidestep.dev/node"]
    # Karpenter ignores a pod with a hostname or matchFields in any term. It tries the terms in turn, and
    # provisions for NotIn on a label that it does not know.
    assert "hostname" not in str(pod["spec"]["affinity"]) and "matchFields" not in str(
        pod["spec"]["affinity"]
    )
    assert terms_of(pod)[-1] == {
        "matchExpressions": [{"key": "sidestep.dev/node", "operator": "NotIn", "values": [first]}]
    }
    world.lab.add_node("new")
    assert running(kube, "job", 1)[0]["spec"]["nodeName"] == "new"

    kube.create(build.pod("bare", STEER, requests={"cpu": "10"}))
    unschedulable(kube, 1)
    release(kube, "n0")
    assert running(kube, "bare", 1)[0]["spec"]["nodeName"] == "n0"
    eventually(lambda: "sidestep.dev/node" not in our_labels(kube, "n0"))
    kube.patch("NodeHealth", "n0", {"spec": {"override": "Quarantine"}})
    assert eventually(lambda: our_labels(kube, "n0").get("sidestep.dev/node")) != first


def test_where_a_policy_forbids_our_labels_a_bare_pod_only_prefers(world, kube):
    world.nodes(2)
    fill(kube, "n1")
    rule = {"apiGroups": [""], "apiVersions": ["v1"], "resources": ["nodes"], "operations": ["UPDATE"]}
    check = {"expression": '!request.userInfo.username.endsWith(":sidestep")'}
    objects = {
        "ValidatingAdmissionPolicy": {"matchConstraints": {"resourceRules": [rule]}, "validations": [check]},
        "ValidatingAdmissionPolicyBinding": {"policyName": "hands-off", "validationActions": ["Deny"]},
    }
    kube.create(build.policy())
    try:
        for kind, spec in objects.items():
            kube.create({"kind": kind, "metadata": {"name": "hands-off"}, "spec": spec})
        world.operator()
        eventually(lambda: "Forbidden" in str(kube.get("SidestepPolicy", "default").get("status")))
        quarantine(kube, "n0")
        pod = kube.create(build.pod("bare", STEER, **ONE_CPU))
        assert steered_off(pod) == "n0" and REQUIRED not in pod["spec"]["affinity"]["nodeAffinity"]
        running(kube, "bare", 1)
    finally:
        for kind in objects:
            kube.delete(kind, "hands-off")


def test_the_last_replica_lifts_our_gates_as_it_stops(world, kube):
    world.nodes(1, n0="reject")
    operator = world.operator("--lease-duration=4s")
    kube.create(build.deployment("web", 1, STEER, affinity=PREFERS_N0))
    eventually(lambda: [pod for pod in kube.pods("web") if pod["spec"].get("schedulingGates")])
    world.lab.mend_node("n0")
    operator.process.terminate()
    assert operator.process.wait(30) == 0
    running(kube, "web", 1)
