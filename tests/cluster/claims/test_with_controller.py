"""Beside the whole of kube-controller-manager: what it leaves undone, and that the two never fight."""

import json

from tests.cluster.claims.churn import churn
from tests.support import build
from tests.support.dra import QUEUE, consumer, from_template, using
from tests.support.kube import consistently, eventually
from tests.support.world import metric

GATE = [{"name": "example.com/wait"}]


def test_a_dead_pods_reservation_behind_a_foreign_consumer_is_removed(dra, kube):
    dra.nodes(1, gpus=2)
    dra.policy()
    dra.template("gpu")
    dra.reserve("direct", consumer(dra.run("direct")), QUEUE)
    kube.create(build.pod("generated", **from_template("gpu")))
    pod = dra.running("generated")
    generated = pod["status"]["resourceClaimStatuses"][0]["resourceClaimName"]
    dra.reserve(generated, consumer(pod), QUEUE)
    dra.vanish("direct")
    dra.vanish("generated")
    foreign = [(name, "ForeignConsumer") for name in ("direct", generated)]

    dra.opt_in()
    observer = dra.operator("--mode=observe")
    messages = dra.reported(*foreign, ("direct", "StaleReservation"), (generated, "StaleReservation"))
    assert "Not repaired: --mode allows no changes" in messages["direct", "StaleReservation"]
    assert "queues.example.com/batch" in messages[foreign[0]]
    assert dra.holders("direct") == ["direct", "batch"] and dra.holders(generated) == ["generated", "batch"]
    report = kube.get("ResourceClaimReport", "claims")
    observer.process.terminate()
    observer.process.wait()

    operator = dra.operator()
    dra.reported(*foreign)
    assert dra.status("direct")["reservedFor"] == dra.status(generated)["reservedFor"] == [QUEUE]
    assert dra.allocated("direct") and dra.allocated(generated)
    assert metric(operator, "sidestep_claim_repairs_total") == 2
    # The new leader carried the report on, and did not drop it while its own clocks ran.
    assert kube.get("ResourceClaimReport", "claims")["metadata"]["uid"] == report["metadata"]["uid"]


def test_an_unreserved_claim_is_freed_from_a_bad_node_but_otherwise_only_with_release_idle(dra, kube):
    dra.nodes(3, gpus=2)
    dra.policy()
    for name, node in {"idle": "n0", "avoided": "n1", "orphan": "n2"}.items():
        dra.idle(name, on=node)
    kube.delete("Node", "n2")
    # The gate keeps the scheduler from deallocating for this pod, which steering has kept off n1.
    steered = {"sidestep.dev/exclusions": json.dumps({"required": ["n1"]})}
    kube.create(build.pod("waiter", steered, schedulingGates=GATE, **using("avoided")))

    dra.operator()
    messages = dra.reported(("idle", "Idle"), ("avoided", "PinnedToBadNode"), ("orphan", "PinnedToBadNode"))
    assert "n1, which pod/waiter avoids" in messages["avoided", "PinnedToBadNode"]
    assert "n2, which is gone" in messages["orphan", "PinnedToBadNode"]
    assert all(map(dra.allocated, ("idle", "avoided", "orphan")))

    dra.opt_in()
    dra.reported(("idle", "Idle"))
    assert list(filter(dra.allocated, ("idle", "avoided", "orphan"))) == ["idle"]

    kube.patch("SidestepPolicy", "default", {"spec": {"resourceClaims": {"releaseIdle": True}}})
    dra.reported()
    assert not dra.allocated("idle")
    # Such claims can be used again, and deleted.
    dra.run("again", "idle")
    kube.delete("ResourceClaim", "orphan")
    eventually(lambda: not kube.get("ResourceClaim", "orphan"))


def test_what_cannot_be_repaired_safely_is_only_reported(dra, kube):
    dra.nodes(2, gpus=2)
    dra.policy(release_idle=True)
    dra.opt_in()
    dra.run("terminating", on="n1", terminationGracePeriodSeconds=1)
    dra.world.lab.break_node("n1", "silent")
    crowd = [{**QUEUE, "name": f"q{number}", "uid": f"q{number}"} for number in range(255)]
    dra.reserve("full", consumer(dra.run("full", on="n0")), *crowd)
    rack = {"matchExpressions": [{"key": "rack", "operator": "In", "values": ["a"]}]}
    dra.gpus.add_pool("rack-a", 1, {"nodeSelector": {"nodeSelectorTerms": [rack]}})
    dra.world.lab.add_node("racked", labels={"rack": "a"})
    dra.run("moved", on="racked")
    operator = dra.operator()
    before = kube.list("ResourceClaim")

    kube.delete("Pod", "terminating")
    kube.patch("Node", "racked", {"metadata": {"labels": {"rack": "b"}}})
    messages = dra.reported(
        ("terminating", "HeldByTerminatingPod"),
        ("full", "FullyReserved"),
        ("full", "ForeignConsumer"),
        ("moved", "UnavailableOnNode"),
    )
    assert "--force" in messages["terminating", "HeldByTerminatingPod"]
    assert "and 252 more" in messages["full", "ForeignConsumer"]
    eventually(lambda: dra.events("UnavailableOnNode") == ["moved"])
    writes = metric(operator, "sidestep_writes_total", resource="resourceclaimreports")
    consistently(
        lambda: metric(operator, "sidestep_writes_total", resource="resourceclaimreports") == writes, 5
    )
    assert kube.list("ResourceClaim") == before


def test_kubernetes_gets_its_turn_first(dra, kube):
    dra.nodes(1, gpus=2)
    dra.policy(after="1h")
    dra.opt_in()
    operator = dra.operator()
    dra.reserve("blocked", consumer(dra.run("blocked")), QUEUE)
    dra.run("ordinary")
    dra.vanish("blocked")
    dra.vanish("ordinary")
    eventually(lambda: not dra.allocated("ordinary"))
    consistently(lambda: dra.holders("blocked") == ["blocked", "batch"] and not dra.messages(), 2)
    kube.patch("SidestepPolicy", "default", {"spec": {"resourceClaims": {"after": "1s"}}})
    dra.reported(("blocked", "ForeignConsumer"))
    assert metric(operator, "sidestep_writes_total", resource="resourceclaims") == 1


def test_a_reservation_that_the_controller_manager_puts_back_is_not_fought_over(dra, kube):
    dra.nodes(1)
    dra.policy(after="100ms")
    dra.opt_in()
    dra.reserve("job", consumer(dra.run("job")), QUEUE)
    kube.patch("Pod", "job", {"status": {"phase": "Succeeded"}}, sub="status")
    operator = dra.operator()

    eventually(lambda: "came back" in dra.messages().get(("job", "StaleReservation"), ""))
    version = kube.get("ResourceClaim", "job")["metadata"]["resourceVersion"]
    consistently(lambda: kube.get("ResourceClaim", "job")["metadata"]["resourceVersion"] == version, 2)
    assert metric(operator, "sidestep_writes_total", resource="resourceclaims", result="ok") == 1

    kube.delete("Pod", "job")
    dra.reported(("job", "ForeignConsumer"))
    assert dra.holders("job") == ["batch"]


def test_the_controller_managers_own_loop_over_a_finished_pod_is_reported(dra, kube):
    def version():
        return kube.get("ResourceClaim", "shared")["metadata"]["resourceVersion"]

    dra.nodes(1)
    dra.policy()
    dra.run("shared")
    dra.run("job", "shared")
    dra.operator()
    kube.patch("Pod", "job", {"status": {"phase": "Succeeded"}}, sub="status")

    assert "pod/job" in eventually(lambda: dra.messages().get(("shared", "NamedByFinishedPod")))
    before = version()
    eventually(lambda: version() != before)
    kube.delete("Pod", "job")
    dra.opt_in()  # On 1.32 the loop's last reservation may outlive the pod, and only we remove that.
    eventually(lambda: dra.holders("shared") == ["shared"] and not dra.messages())


def test_churn_with_a_stale_store_beside_the_controller_manager(dra):
    churn(dra)
    assert "a" in dra.events("ReservationRemoved")
