from unittest import mock

from sidestep.model.containers import Trouble
from sidestep.steering.controller import workloads
from tests.support.scene import REJECTED
from tests.unit.steering.rig import Rig


def test_every_decision_about_stuck_pods_already_has_the_brake():
    rig = Rig()
    rig.running("n3")
    for node in ("n0", "n1", "n2"):
        rig.stuck(node)
    with mock.patch.object(workloads, "decide", wraps=workloads.decide) as decide:
        rig.run_for(130)
    assert [c.reason for c in rig.stored.conditions if c.type == "EvictionBlocked"] == ["NamespaceBrake"]
    assert {bool(snapshot.brake) for (snapshot, now), _ in decide.call_args_list if now >= rig.now - 10} == {
        True
    }


def test_the_brake_is_not_read_for_pods_that_would_not_be_evicted():
    rig = Rig()
    rig.pod("n0", troubles=(Trouble("ImagePullBackOff"),))
    with mock.patch.object(workloads, "brake_in") as brake_in:
        rig.run_for(130, (20, lambda: rig.stuck("n1")))
    assert rig.queued
    assert not brake_in.called


def test_a_crd_that_lacks_the_newest_fields_causes_no_endless_writes():
    rig = Rig()
    rig.api.unknown_fields = ("modeSource", "refusals")
    rig.running("n1")
    rig.run_for(60, (1, lambda: rig.pod("n0", **REJECTED)))
    assert rig.api.writes == [1]
