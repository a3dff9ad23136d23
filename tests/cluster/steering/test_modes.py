"""Modes, policies, and what an admin is told."""

import json
import signal

import pytest

from tests.support import build
from tests.support.build import STEER
from tests.support.kube import Refused, consistently, eventually
from tests.support.steering import LIKES_N0, avoided, reason, running, steered_off, terms_of, uids
from tests.support.world import metric, token_of


def conditions(kube, name="default"):
    return {c["type"]: c for c in kube.get("SidestepPolicy", name).get("status", {}).get("conditions", [])}


def test_observe_and_a_pause_change_nothing_and_say_what_enforce_would(world, kube):
    world.nodes(3, n0="attach")
    kube.create(build.policy(stuckAfter="1s"))
    world.operator()
    kube.create(build.deployment("web", 1, {"sidestep.dev/steering": "Observe"}, affinity=LIKES_N0))
    eventually(lambda: kube.events("WouldAvoidNode") and kube.events("WouldEvictPod"))
    kube.patch("Deployment", "web", {"spec": {"replicas": 2}})
    eventually(lambda: len(kube.events("FailedAttachVolume")) == 2)
    pods = kube.pods("web")
    assert not any(map(steered_off, pods))
    explained = world.cli("explain", "deploy", "web", "-n", world.namespace).stdout
    for expected in (
        "Set to Observe by Deployment/web",
        "Would be required to avoid n0",
        "Enforce would evict it",
    ):
        assert expected in explained

    assert world.cli("pause", "--for", "2h").returncode == 0
    assert "paused for another" in world.cli("status", "-A").stderr
    kube.annotate("Deployment", "web", STEER)
    eventually(lambda: "set by a pause" in json.dumps(kube.list("Detour")))
    consistently(lambda: uids(kube.pods("web")) == uids(pods), 2)
    assert world.cli("resume").stdout == "Resumed.\n"
    running(kube, "web", 2)


def test_explain_knows_the_mode_of_whichever_operator_leads_before_anything_fails(world, kube):
    def explained():
        return world.cli("explain", "deploy/web", "-n", world.namespace).stdout

    kube.create(build.deployment("web", 0, STEER))
    observer = world.operator("--mode=observe", webhook=False)
    assert "only Observe, because of --mode" in explained()
    observer.process.terminate()
    observer.process.wait()
    world.operator(webhook=False)
    assert "--mode" not in explained()


def test_a_namespace_opts_in_stuck_pods_that_were_already_there(world, kube):
    world.nodes(2, n0="no-ip")
    kube.create(build.policy("quick", stuckAfter="1s"))
    world.operator()
    kube.create(build.deployment("web", 1, affinity=LIKES_N0))
    kube.create(
        build.deployment("typo", 1, {"sidestep.dev/steering": "enforec", "sidestep.dev/policy": "nope"})
    )
    eventually(
        lambda: (
            kube.create(build.job("typo", {"sidestep.dev/steering": "yse"}), dryRun="All")
            and "'yse'" in kube.warnings
        )
    )
    assert "'enforec'" in eventually(lambda: kube.events("InvalidAnnotation"))[0]["message"]
    assert "'nope'" in eventually(lambda: kube.events("PolicyNotUsable"))[0]["message"]
    kube.create(build.cron_job("idle", pod_annotations=STEER))
    assert "Set to Enforce by the pod" in world.cli("explain", "cj/idle", "-n", world.namespace).stdout
    assert "Not opted in" in world.cli("explain", "deployment/web", "-n", world.namespace).stdout
    kube.annotate(
        "Namespace", world.namespace, {"sidestep.dev/steering": "true", "sidestep.dev/policy": "quick"}
    )
    running(kube, "web", 1)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"avoidFor": "3 minutes"}, "must be a duration such as 90s"),
        ({"avoidFor": "2h", "maxAvoidFor": "1h30m"}, "at most maxAvoidFor"),
        ({"mode": "On"}, '"Enforce", "Observe", "Disabled"'),
        ({"maxAvoidedPercent": 101}, "less than or equal to 100"),
        ({"rules": [{"name": "r", "match": {}, "verdict": "Avoid"}]}, "give at least one of"),
        ({"rules": [{"name": "r", "match": {"message": "x" * 257}, "verdict": "Avoid"}]}, "256"),
        (
            {
                "rules": [
                    {"name": f"r{n}", "match": {"exitCodes": [1]}, "verdict": "Avoid"} for n in range(33)
                ]
            },
            "at most 32",
        ),
        (
            {"namespaceSelector": {"matchExpressions": [{"key": "a", "operator": "In"}]}},
            "In and NotIn need values",
        ),
    ],
)
def test_the_api_server_refuses_an_invalid_policy(kube, spec, message):
    with pytest.raises(Refused) as refusal:
        kube.create(build.policy(**spec))
    assert message in refusal.value.message


def test_a_bad_pattern_is_a_condition_and_the_last_good_policy_outlives_a_restart(world, kube):
    world.nodes(2, n0="exit-42")
    rule = {"name": "gpu-fault", "match": {"exitCodes": [42]}, "verdict": "Avoid"}
    kube.create(build.policy(avoidFor="1h30m", stuckAfter="90s", rules=[rule]))
    operator = world.operator()
    eventually(lambda: conditions(kube))
    kube.patch("SidestepPolicy", "default", {"spec": {"rules": [{**rule, "match": {"message": "(?<=x"}}]}})
    eventually(lambda: conditions(kube)["Valid"]["status"] == "False")
    assert "rule gpu-fault: match.message" in conditions(kube)["Valid"]["message"]
    operator.process.terminate()
    operator.process.wait()

    world.operator()
    kube.create(build.job("train", STEER, affinity=LIKES_N0))
    assert "for 1h30m" in eventually(lambda: kube.events("NodeAvoided"))[0]["message"]
    eventually(lambda: reason(kube, "Steering") == "Required")  # It is stored once the probe has passed.


def test_a_deleted_policy_that_is_still_in_force_does_not_hold_up_anothers_status(world, kube):
    operator = world.operator()
    operator.process.send_signal(signal.SIGSTOP)
    try:
        kube.create({"kind": "SidestepPolicy", "metadata": {"name": "gone"}, "spec": {}})
        kube.delete("SidestepPolicy", "gone")
        kube.create({"kind": "SidestepPolicy", "metadata": {"name": "kept"}, "spec": {}})
    finally:
        operator.process.send_signal(signal.SIGCONT)
    eventually(lambda: conditions(kube, "kept"))
    eventually(lambda: metric(operator, "sidestep_store_objects", resource="sidesteppolicies") == 2)


@pytest.mark.usefixtures("no_node_health")
def test_without_node_health_a_node_that_several_workloads_avoid_is_only_reported(world, kube):
    world.nodes(3, n0="reject")
    operator = world.operator()
    for name in "abc":
        kube.create(build.deployment(name, 1, STEER, affinity=LIKES_N0))
    eventually(lambda: metric(operator, "sidestep_nodes_suspect") == 1)
    eventually(lambda: kube.events("NodeSuspect", "default"))
    assert "Suspect: 3 workloads" in world.cli("explain", "no/n0").stdout
    shown = world.cli("status", "-n", world.namespace)
    assert shown.stdout.splitlines()[0].split()[:3] == ["WORKLOAD", "MODE", "NODE"]
    assert shown.stdout.count("UnexpectedAdmissionError") == 3
    assert "n0 is suspect" in shown.stderr
    [pod] = running(kube, "a", 1)
    assert (
        "required to avoid n0"
        in world.cli("explain", f"po/{pod['metadata']['name']}", "-n", world.namespace).stdout
    )
    assert not steered_off(kube.create(build.pod("newcomer", {**STEER, "sidestep.dev/group": "new"})))
    assert kube.get("Node", "n0")["spec"] == {}


def test_label_mode_steers_by_our_label_and_cleans_it_up(world, kube):
    world.nodes(2, n0="attach")
    kube.create(build.policy(stuckAfter="1s", nodeMatch="Label"))
    world.operator()
    kube.create(build.deployment("web", 1, STEER, affinity=LIKES_N0))
    [pod] = running(kube, "web", 1)
    value = kube.get("Node", "n0")["metadata"]["labels"]["sidestep.dev/node"]
    assert terms_of(pod) == [
        {"matchExpressions": [{"key": "sidestep.dev/node", "operator": "NotIn", "values": [value]}]}
    ]
    kube.delete("Detour")
    eventually(lambda: "sidestep.dev/node" not in kube.get("Node", "n0")["metadata"]["labels"])


def test_label_mode_without_its_role_says_so_and_steers_by_hostname(world, kube):
    world.withdraw_right("nodes", name="sidestep-node-label")
    world.nodes(2, n0="attach")
    kube.create(build.policy(stuckAfter="1s", nodeMatch="Label"))
    world.operator()
    kube.create(build.deployment("web", 1, STEER, affinity=LIKES_N0))
    assert "kubernetes.io/hostname" in json.dumps(running(kube, "web", 1)[0]["spec"]["affinity"])
    assert conditions(kube)["NodeMatchReady"]["reason"] == "Forbidden"
    assert avoided(kube) == ["n0"]

    # Now that this is known, not even the first pods after a failure wait for a label.
    group = {**STEER, "sidestep.dev/group": "ci"}
    kube.create(build.pod("first", {**group, "lab.sidestep.dev/fault": "reject"}))
    steered = eventually(lambda: kube.create(build.pod("next", group), dryRun="All")["spec"].get("affinity"))
    assert "kubernetes.io/hostname" in json.dumps(steered)


def test_a_tenant_is_not_told_that_a_policy_it_cannot_read_is_missing(world, kube):
    account = {"kind": "ServiceAccount", "name": "default", "namespace": world.namespace}
    role = {"kind": "ClusterRole", "name": "view"}
    kube.create({"kind": "RoleBinding", "metadata": {"name": "view"}, "roleRef": role, "subjects": [account]})
    kube.create(build.policy("quick"))
    kube.create(build.deployment("web", 0, {**STEER, "sidestep.dev/policy": "quick"}))
    tenant = world.lab.plane.write_kubeconfig("tenant", token_of(kube, "default"))
    arguments = ("explain", "deploy/web", "-n", world.namespace)
    explained = eventually(lambda: world.cli(*arguments, kubeconfig=tenant).stdout)
    assert "under the policy quick." in explained and "does not exist" not in explained
    assert "You may not list sidesteppolicies" in explained


def test_karpenter_with_a_stored_hostname_setting_gets_a_warning(world, kube, karpenter):
    kube.create(build.policy(nodeMatch="Hostname"))
    world.operator()
    eventually(lambda: conditions(kube).get("NodeMatchReady", {}).get("reason") == "KarpenterNeedsLabel")
    eventually(lambda: kube.events("NodeMatchNotReady", "default"))
