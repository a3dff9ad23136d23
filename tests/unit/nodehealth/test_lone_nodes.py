"""A node that is alone in its pool, and fails a check that has never passed there."""

import pytest

from sidestep.model.crds.nodehealth import Override, Reason, State
from sidestep.model.pods.pod import Pod
from sidestep.nodehealth.core.overview import readiness
from sidestep.nodehealth.verdict.preferences import preferences_for
from sidestep.nodehealth.verdict.suspects import suspicions
from sidestep.nodehealth.verdict.wording import preferences
from tests.support.fleet import REFUSED, Fleet
from tests.unit.nodehealth.test_checks import NETWORK, ever_quarantined, everywhere, stream
from tests.unit.nodehealth.test_routine import UNPROVEN, taints_after

POOL = {"kubernetes.io/os": "linux", "karpenter.sh/nodepool": "new"}


def first_node(*failing, **fields):
    fleet = Fleet(3, nodeHealth={"sweepEvery": "0s"})
    fleet.fail_checks("first", *failing or ["dns"])
    fleet.node("first", labels=POOL, **fields)
    return fleet


def avoided(fleet, **pod):
    return preferences_for(Pod(namespace="ns", **pod), fleet.store, fleet.now)


def always_avoided(fleet, steps, seconds):
    return all(fleet.step(seconds) and avoided(fleet) == ["first"] for _ in range(steps))


def test_pods_prefer_other_nodes_for_as_long_as_it_fails_and_nothing_blames_it():
    fleet = first_node()
    fleet.run(5)
    assert always_avoided(fleet, 100, 0.5) and always_avoided(fleet, 2000, 10)
    assert avoided(fleet, host_network=True) == []
    assert (fleet.status("first").state, ever_quarantined(fleet)) == (State.HEALTHY, [])
    assert (suspicions(fleet.store, fleet.now), readiness(fleet.store, fleet.now).status) == ({}, "True")
    assert "check:dns fails there and passes in other pools" in fleet.status("first").message
    assert "sidestep trust first" in preferences(fleet.store, fleet.now)[0].text
    assert sum(at > fleet.now - 3 * 3600 for _, _, at in fleet.check_pods) == 3


def test_its_start_up_taint_goes_soon_but_only_once_it_is_avoided():
    fleet = first_node(taints=(UNPROVEN,))
    assert any(taints_after(fleet, "first", 1) for _ in range(20))
    assert (fleet.store.nodes.named("", "first").taints, avoided(fleet)) == ((), ["first"])


def test_a_new_leader_and_a_passing_probe_leave_it_avoided():
    fleet = first_node(*NETWORK)
    fleet.run(100)
    fleet.restart()
    assert always_avoided(fleet, 600, 1)
    fleet.reject("first")
    assert always_avoided(fleet, 60, 1)
    assert (fleet.status("first").state, fleet.status("first").reason) == ("Healthy", "ControlsFailed")


@pytest.mark.parametrize(
    "remedy",
    [
        lambda fleet: fleet.mend("first"),
        lambda fleet: fleet.set_spec("first", override=Override.TRUST),
        lambda fleet: fleet.policy(nodeHealth={"checks": ["disk"]}),
        lambda fleet: fleet.remove_node("first"),
    ],
    ids=["mended", "trusted", "policy", "deleted"],
)
def test_what_ends_that(remedy):
    fleet = first_node()
    fleet.run(20)
    assert avoided(fleet) == ["first"]
    remedy(fleet)
    fleet.run(20)
    status = fleet.status("first")
    assert (avoided(fleet), status.doubt, status.state) == ([], None, State.HEALTHY)


@pytest.mark.parametrize(("fails_too", "convicted"), [(False, ["first"]), (True, [])])
def test_a_second_node_of_the_pool_settles_it(fails_too, convicted):
    fleet = first_node()
    fleet.run(3000)
    if fails_too:
        fleet.fail_checks("second", "dns")
    fleet.node("second", labels=POOL)
    fleet.run(40)
    assert (ever_quarantined(fleet), avoided(fleet)) == (convicted, [])


def test_it_is_not_avoided_while_the_other_pools_fail_too():
    fleet = first_node()
    everywhere(fleet, "dns")
    fleet.run(40)
    assert (fleet.status("first").reason, avoided(fleet)) == (Reason.CONTROLS_FAILED, [])
    for name in ("n0", "n1", "n2"):
        fleet.mend(name)
    fleet.crash("first")
    fleet.run(40)
    assert (ever_quarantined(fleet), avoided(fleet)) == ([], ["first"])


def test_one_that_has_passed_is_convicted_after_an_outage_too():
    fleet = first_node()
    fleet.mend("first")
    fleet.run(10)
    everywhere(fleet, "dns")
    fleet.crash("first")
    fleet.run(60)
    for name in ("n0", "n1", "n2"):
        fleet.mend(name)
    fleet.crash("first")
    fleet.run(60)
    assert ever_quarantined(fleet) == ["first"]


def test_pods_that_keep_failing_there_get_few_check_pods():
    fleet = first_node(*NETWORK)
    stream(fleet, 1200, lambda node: True, ["first"])
    assert len(fleet.check_pods) < 50 and avoided(fleet) == ["first"]


def test_many_such_nodes_leave_room_for_the_doubt_before_a_verdict():
    fleet = Fleet(3)
    for number in range(60):
        fleet.fail_checks(f"p{number}", "dns")
        fleet.node(f"p{number}", labels={**POOL, "karpenter.sh/nodepool": str(number)})
        fleet.run(15)
    assert 20 < len(avoided(fleet)) <= 26


def test_its_record_stays_still_while_it_is_cordoned():
    fleet = first_node()
    fleet.run(20)
    fleet.node("first", cordoned=True)
    fleet.run(60)
    assert sum(len(fleet.step(1).changes) for _ in range(100)) <= 2
    fleet.node("first", cordoned=False)
    fleet.run(10)
    assert always_avoided(fleet, 100, 10)


def test_check_pods_that_prove_nothing_leave_it_avoided():
    fleet = first_node()
    fleet.run(700)
    fleet.answers["first", "checks"] = REFUSED
    assert always_avoided(fleet, 200, 10)
    del fleet.answers["first", "checks"]
    assert always_avoided(fleet, 1000, 10)
