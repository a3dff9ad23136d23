"""The claim controller of kube-controller-manager is off here, so every repair is Sidestep's."""

import pytest

from tests.cluster.claims.churn import churn
from tests.support import build
from tests.support.dra import (
    ENFORCE,
    MODE,
    consumer,
    from_template,
    ghost,
    lab_without_claim_controller,
    using,
)
from tests.support.kube import eventually
from tests.support.world import metric


@pytest.fixture(scope="module")
def lab():
    with lab_without_claim_controller() as lab:
        yield lab


def test_stale_reservations_are_reported_in_observe_and_removed_in_enforce(dra, kube):
    dra.nodes(1, gpus=4)
    dra.policy()
    for name in ("gone", "finished", "reborn", "shared"):
        dra.run(name)
    dra.run("survivor", "shared")
    for name in ("gone", "reborn", "shared"):
        dra.vanish(name)
    kube.patch("Pod", "finished", {"status": {"phase": "Succeeded"}}, sub="status")
    kube.create(build.pod("reborn"))
    # A driver's report on the device, which is invalid without the allocation.
    device = dra.status("gone")["allocation"]["devices"]["results"][0]
    devices = [{key: device[key] for key in ("driver", "pool", "device")}]
    kube.patch("ResourceClaim", "gone", {"status": {"devices": devices}}, sub="status")
    dra.claim("next")
    kube.create(build.pod("next", **using("next")))
    before = kube.list("ResourceClaim")

    operator = dra.operator()
    stale = [(name, "StaleReservation") for name in ("gone", "finished", "reborn", "shared")]
    messages = dra.reported(*stale)
    for finding, fate in zip(stale, ("is gone", "has finished", "has been replaced"), strict=False):
        assert fate in messages[finding] and "Not repaired" in messages[finding]
    assert metric(operator, "sidestep_claim_findings", reason="StaleReservation") == 4
    eventually(lambda: len(dra.events("StaleReservation")) == 4)
    assert kube.list("ResourceClaim") == before
    assert not kube.get("Pod", "next")["spec"].get("nodeName")

    dra.opt_in()
    dra.running("next")
    dra.reported()
    assert [dra.status(name) for name in ("gone", "finished", "reborn")] == [{}, {}, {}]
    assert dra.holders("shared") == ["survivor"] and dra.allocated("shared")
    eventually(lambda: dra.events("Deallocated") == ["finished", "gone", "reborn"])
    # The allocation went with the last reservation: one write each, and three for the finalizers.
    assert metric(operator, "sidestep_writes_total", resource="resourceclaims") == 4 + 3
    assert "finalizers" not in kube.get("ResourceClaim", "gone")["metadata"]
    assert metric(operator, "sidestep_claim_repairs_total", reason="StaleReservation") == 4
    assert metric(operator, "sidestep_claim_findings") == 0


def test_a_bound_pod_gets_its_missing_reservation_unless_kubernetes_would_refuse_it(dra, kube):
    dra.nodes(2, gpus=4)
    dra.policy()
    for name in ("open", "deleted", "covered"):
        dra.run(name, on="n0")
    # These bypass the scheduler, which would have reserved for them.
    late = kube.create(build.pod("late", nodeName="n0", **using("open")))
    kube.create(build.pod("astray", nodeName="n1", **using("open")))
    kube.create(build.pod("too-late", nodeName="n0", **using("deleted")))
    kube.delete("ResourceClaim", "deleted")
    dra.reserve("covered", ghost("ghost"))

    dra.operator()
    lasting = [("open", "UnavailableOnNode"), ("deleted", "MissingReservation")]
    dra.reported(
        *lasting,
        ("open", "MissingReservation"),
        ("covered", "MissingReservation"),
        ("covered", "StaleReservation"),
    )
    assert dra.holders("open") == ["open"]
    allocation = dra.status("covered")["allocation"]

    dra.opt_in()
    assert "pod/astray is bound to n1" in dra.reported(*lasting)[lasting[0]]
    assert dra.status("open")["reservedFor"][1:] == [consumer(late)]
    assert dra.holders("deleted") == ["deleted"]
    # Its only reservation was stale, but a pod was running on the device.
    assert dra.holders("covered") == ["covered"] and dra.status("covered")["allocation"] == allocation
    eventually(lambda: dra.events("ReservationAdded") == ["covered", "open"])


def test_a_deleted_claim_whose_pod_has_vanished_finishes_deleting(dra, kube):
    dra.nodes(1, gpus=3)
    dra.policy()
    dra.claim("kept", finalizers=["example.com/audit"])
    dra.run("kept", "kept")
    dra.run("job")
    for name in ("job", "kept"):
        kube.delete("ResourceClaim", name)
        dra.vanish(name)
    dra.idle("unreserved")
    kube.delete("ResourceClaim", "unreserved")
    dra.claim("unallocated", finalizers=["resource.kubernetes.io/delete-protection"])
    kube.delete("ResourceClaim", "unallocated")

    dra.operator()
    stuck = [(name, "StuckDeleting") for name in ("unreserved", "unallocated")]
    dra.reported(("job", "StaleReservation"), ("kept", "StaleReservation"), *stuck)
    dra.opt_in()
    eventually(lambda: [claim["metadata"]["name"] for claim in kube.list("ResourceClaim")] == ["kept"])
    eventually(lambda: kube.get("ResourceClaim", "kept")["metadata"]["finalizers"] == ["example.com/audit"])
    dra.reported()


def test_a_templates_claim_that_another_owns_is_reported_and_not_reserved(dra, kube):
    dra.nodes(1)
    dra.policy()
    dra.opt_in()
    dra.run("theirs")
    kube.create(build.pod("intruder", nodeName="n0", **from_template("gpu")))
    made = [{"name": "gpu", "resourceClaimName": "theirs"}]
    dra.running("intruder")
    kube.patch("Pod", "intruder", {"status": {"resourceClaimStatuses": made}}, sub="status")
    dra.operator()
    assert "pod/intruder" in dra.reported(("theirs", "WrongOwner"))["theirs", "WrongOwner"]
    assert dra.holders("theirs") == ["theirs"]


def test_the_mode_comes_from_the_claim_or_from_a_workload_whose_pod_has_gone(dra, kube):
    dra.nodes(1, gpus=4)
    dra.policy()
    dra.operator()
    dra.claim("by-claim", ENFORCE)
    dra.run("by-claim", "by-claim", {MODE: "disabled"})
    dra.run("off", annotations={MODE: "disabled"})
    dra.run("typo", annotations={MODE: "enfroce"})
    dra.claim("by-owner")
    kube.create(build.deployment("web", 1, ENFORCE, **using("by-owner")))
    eventually(lambda: kube.pods("web", "Running"))

    for name in ("off", "by-claim", "typo"):
        dra.vanish(name)
    kube.patch("Deployment", "web", {"spec": {"replicas": 0}})
    eventually(lambda: not dra.allocated("by-claim") and not dra.allocated("by-owner"))
    dra.reported(("typo", "StaleReservation"))
    assert dra.holders("off") == ["off"] and dra.holders("typo") == ["typo"]
    assert "'enfroce'" in eventually(lambda: kube.events("InvalidAnnotation"))[0]["message"]


def test_churn_with_a_stale_store_when_only_sidestep_deallocates(dra):
    churn(dra)
    assert dra.events("Deallocated")
