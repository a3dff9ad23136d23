import itertools
import random

import pytest

from sidestep.model.base import names
from sidestep.model.base.quantity import ONE
from sidestep.model.base.selectors import Taint
from sidestep.model.crds.nodehealth import BUILT_IN, Domain, Override, Scope
from sidestep.model.store.outages import Outages
from sidestep.nodehealth.core.marks import wanted_marks
from sidestep.nodehealth.core.overview import KEEP_FOR, outdated, readiness
from sidestep.nodehealth.verdict.node_verdict import verdict_on
from tests.support.fleet import FAILED, GPU, GPU_PROBE, NO_ROOM, PASSED, REFUSED, START, ZONE, Fleet

WITH_GPU = {"requests": {GPU: ONE}}
SELF_TEST = {
    "name": "cuda",
    "resources": [GPU],
    "template": {"spec": {"containers": [{"name": "t", "image": "t"}]}},
}


def with_bad_node(nodes=6, probe=BUILT_IN, **options):
    fleet = Fleet(nodes, **options)
    fleet.break_node("n0", probe)
    fleet.reject("n0", **(WITH_GPU if probe == GPU_PROBE else {}))
    fleet.run(1.7)
    return fleet


def gaps(times):
    return [later - earlier for earlier, later in itertools.pairwise(times)]


def test_a_pass_is_kept_that_comes_just_as_the_suspicion_has_been_stored():
    fleet = Fleet()
    fleet.reject("n0")
    [request] = fleet.step().probes
    assert fleet.status("n0").state == "Suspect"
    fleet.monitor.probe_ended(request, PASSED, fleet.now)
    fleet.monitor.forget_if_idle("n0", fleet.now)
    [(case, _)] = fleet.monitor.step(fleet.now).changes
    assert (case.status.state, case.status.reason) == ("Healthy", "ProbePassed")
    fleet.monitor.forget_if_idle("n0", fleet.now)
    assert not fleet.monitor.cases


@pytest.mark.parametrize(
    ("results", "blamed"),
    [
        ("FFFFF", True),
        ("FP" * 40, True),
        ("FPFPF", False),
        ("PFFFFF", False),
        ("FFFF", False),
        ("FPPPPFF", False),
    ],
)
def test_five_failures_in_a_row_or_every_other_for_long_quarantine(results, blamed):
    fleet = Fleet()
    fleet.answers["n0", BUILT_IN] = [FAILED if result == "F" else PASSED for result in results]
    fleet.reject("n0")
    fleet.run(8)
    assert fleet.quarantined == ["n0"] * blamed


def test_a_fault_of_the_whole_cluster_that_ends_during_the_check_blames_nobody():
    fleet = Fleet(8)
    for number in range(8):
        fleet.break_node(f"n{number}")
    fleet.reject("n0")
    for _ in range(3):
        fleet.step()
    fleet.answers.clear()
    fleet.run(3)
    assert [result for r, result, _ in fleet.probes if r.node.name == "n0"][:3] == ["Failed"] * 3
    assert not fleet.status("n0").incidents


@pytest.mark.parametrize(
    ("nodes", "state", "controls"), [(1, "Suspect", None), (2, "Quarantined", 1), (9, "Quarantined", 2)]
)
def test_two_controls_are_needed_unless_there_is_only_one_other_node(nodes, state, controls):
    status = with_bad_node(nodes).status("n0")
    assert status.state == state
    assert [len(fault.controls) for fault in status.faults] == ([controls] if controls else [])


def test_a_control_has_the_same_operating_system():
    fleet = Fleet(4)
    fleet.node("n0", labels={"kubernetes.io/os": "windows"})
    fleet.break_node("n0")
    fleet.reject("n0")
    fleet.run(2)
    assert fleet.status("n0").reason == "NoControls"
    assert readiness(fleet.store, fleet.now).reason == "NoControls"


def test_no_more_than_six_controls_are_tried():
    fleet = Fleet(30)
    for number in range(30):
        fleet.break_node(f"n{number}")
    fleet.reject("n0")
    fleet.run(3)
    assert sum(request.control for request, _, _ in fleet.probes) == 6
    assert (fleet.status("n0").state, fleet.status("n0").reason) == ("Healthy", "ControlsFailed")


def test_a_node_that_passed_rests_longer_each_time_whoever_accuses_it():
    fleet = Fleet()
    for second in range(500):
        fleet.reject("n0", namespace=f"tenant-{second}")
        fleet.run(1)
    assert gaps(fleet.probed("n0")) == pytest.approx([5, 10, 20, 40, 80, 120, 120], abs=1.5)
    assert verdict_on("n0", fleet.store, fleet.now).passed_at


def test_passing_as_a_control_or_as_a_neighbour_earns_no_rest():
    fleet = with_bad_node(20, zones=2, nodeHealth={"maxQuarantinedPercent": 100})
    fleet.run(0.5)
    passed = {request.node.name: request.control for request, result, _ in fleet.probes if result == "Passed"}
    assert set(passed.values()) == {True, False}
    for name in passed:
        fleet.break_node(name)
        fleet.reject(name)
    fleet.run(2.5)
    assert set(passed) <= set(fleet.quarantined)


def test_a_refused_probe_is_not_tried_again_for_each_accused_node():
    fleet = Fleet(100)
    fleet.answers = {(f"n{number}", BUILT_IN): REFUSED for number in range(100)}
    for number in range(100):
        fleet.reject(f"n{number}")
        fleet.step(0.05)
    assert len(fleet.probes) == 1
    assert fleet.status("n99").reason == readiness(fleet.store, fleet.now).reason == "ProbeRefused"
    fleet.run(900)
    assert readiness(fleet.store, fleet.now).status == "True"


@pytest.mark.parametrize(
    "fields",
    [
        {"ready": False},
        {"cordoned": True},
        {"deleting": True},
        {"taints": (Taint("node.cilium.io/agent-not-ready", "NoSchedule"),)},
        {"taints": (Taint("ToBeDeletedByClusterAutoscaler", "NoSchedule"),)},
        {"labels": {"type": "virtual-kubelet"}},
    ],
)
def test_nodes_that_are_not_probed(fields):
    fleet = Fleet()
    fleet.node("n0", **fields)
    fleet.reject("n0")
    fleet.run(5)
    assert not fleet.probes
    assert fleet.status("n0").reason == "NotProbed"
    assert not any(fleet.step(1).changes for _ in range(60))


def test_a_quarantine_has_no_expiry_and_its_probes_slow_down():
    fleet = with_bad_node()
    fleet.node("n0", cordoned=True)
    fleet.run(400)
    assert gaps(fleet.probed("n0"))[-6:] == pytest.approx([10, 20, 40, 80, 120, 120], abs=2)
    fleet.run(24 * 3600)
    assert fleet.quarantined == ["n0"]


@pytest.mark.parametrize("sign", ["reboot", "start", "leader"])
def test_a_sign_of_repair_is_probed_at_once_and_two_passes_ten_seconds_apart_release(sign):
    fleet = with_bad_node()
    fleet.run(160)
    fleet.mend("n0")
    {
        "reboot": lambda: fleet.node("n0", boot_id="new"),
        "start": lambda: fleet.start("n0"),
        "leader": fleet.restart,
    }[sign]()
    fleet.run(9)
    assert fleet.quarantined == ["n0"]
    fleet.run(4)
    assert fleet.status("n0").reason == "Released"


def test_an_empty_node_that_an_autoscaler_might_remove_is_probed_hourly():
    fleet = Fleet()
    fleet.node("n0", unneeded=True)
    fleet.break_node("n0")
    fleet.reject("n0")
    fleet.run(7300)
    assert gaps(fleet.probed("n0"))[-2:] == pytest.approx([3600, 3600], abs=20)
    assert fleet.quarantined == ["n0"]


def test_each_relapse_doubles_the_time_that_it_must_keep_passing():
    fleet, passing = Fleet(), []
    for _ in range(3):
        fleet.break_node("n0")
        fleet.reject("n0")
        fleet.run(80)
        fleet.mend("n0")
        fleet.restart()
        began = fleet.now
        while fleet.quarantined:
            fleet.step(0.5)
        passing.append(fleet.now - began)
    assert passing == pytest.approx([10, 20, 40], abs=3)


@pytest.mark.parametrize("blocker", ["no room", "not ready", "pause"])
def test_after_half_an_hour_in_which_no_probe_could_run_it_is_only_suspect(blocker):
    fleet = with_bad_node()
    if blocker == "no room":
        fleet.answers["n0", BUILT_IN] = NO_ROOM
    elif blocker == "pause":
        fleet.store.paused_until = float("inf")
    else:
        fleet.node("n0", ready=False)
    fleet.run(1790)
    assert fleet.quarantined == ["n0"]
    fleet.run(40)
    assert fleet.status("n0").state == "Suspect"


def test_where_only_the_device_probe_fails_the_scope_is_that_device_until_all_fails():
    fleet = with_bad_node(probe=GPU_PROBE)
    assert fleet.status("n0").scope == Scope(resources=(GPU,))
    assert (fleet.status("n0").incidents[0].gpus, fleet.status("n0").incidents[0].pods_lost) == (4, 1)
    fleet.break_node("n0")
    fleet.reject("n0")
    fleet.run(8)
    assert fleet.status("n0").scope.every_pod
    assert [incident.pods_lost for incident in fleet.status("n0").incidents] == [2]


def test_a_device_probe_that_competes_with_users_pods_for_the_device_keeps_its_results():
    fleet = Fleet()
    fleet.answers["n0", GPU_PROBE] = [FAILED, NO_ROOM, NO_ROOM, FAILED, NO_ROOM, *[FAILED] * 3]
    fleet.reject("n0", **WITH_GPU)
    fleet.run(2)
    assert fleet.quarantined == ["n0"]


def test_where_no_control_has_a_free_device_a_users_pod_that_starts_with_one_will_do():
    fleet = Fleet()
    fleet.answers = {(f"n{number}", GPU_PROBE): NO_ROOM for number in range(6)}
    fleet.break_node("n0", GPU_PROBE)
    fleet.reject("n0", **WITH_GPU)
    fleet.run(60)
    fleet.start("n3")
    fleet.run(2)
    assert fleet.status("n0").reason == "NoControls"
    fleet.start("n3", **WITH_GPU)
    fleet.run(2)
    assert [fault.controls for fault in fleet.status("n0").faults] == [("n3",)]


def test_a_crash_runs_only_an_admins_probe_whose_failure_closes_its_resources():
    fleet = Fleet()
    fleet.break_node("n0", "probe:cuda")
    fleet.finish(fleet.start("n0", **WITH_GPU), 1)
    fleet.run(2)
    assert not fleet.probes
    fleet.policy(nodeHealth={"probes": [SELF_TEST]})
    fleet.finish(fleet.start("n0", **WITH_GPU), 1)
    fleet.run(2)
    assert [r.probe.name for r, _, _ in fleet.probes][:2] == [BUILT_IN, "probe:cuda"]
    assert (fleet.status("n0").scope.resources, fleet.status("n0").incidents[0].pods_lost) == ((GPU,), 1)
    fleet.policy()
    fleet.step()
    assert not fleet.quarantined


def test_a_pod_that_does_not_start_accuses_its_node_after_stuck_after():
    fleet = Fleet()
    fleet.break_node("n0")
    fleet.pod("n0")
    fleet.run(118)
    assert not fleet.probes
    fleet.run(5)
    assert fleet.quarantined == ["n0"]


def test_a_pod_that_got_stuck_while_node_health_was_disabled_accuses_once_it_is_enabled():
    fleet = Fleet(nodeHealth={"mode": "Disabled"})
    fleet.break_node("n0")
    fleet.pod("n0", reason="ProviderFailed")
    fleet.run(200)
    assert not fleet.probes
    fleet.policy()
    fleet.run(3)
    assert fleet.quarantined == ["n0"]


def dead_zone(nodes=36, zones=3, but=()):
    fleet = Fleet(nodes, zones)
    for node in fleet.store.nodes:
        if node.labels[ZONE] == "z0" and node.name not in but:
            fleet.break_node(node.name)
    fleet.reject("n0")
    fleet.run(3)
    return fleet


def test_one_pod_finds_a_dead_zone_which_covers_new_nodes_and_is_released_by_itself():
    fleet = dead_zone()
    fleet.node("late", zone="z0")
    assert len(fleet.quarantined) == 13
    fleet.restart()
    fleet.break_node("late")
    fleet.run(300)
    assert fleet.status(Domain(ZONE, "z0").record_name).state == "Quarantined"
    fleet.answers.clear()
    fleet.run(140)
    assert not fleet.quarantined


@pytest.mark.parametrize("every", [1, 2, 4])
def test_a_dead_zone_on_which_pods_keep_failing_is_found_within_twelve_rounds_of_probes(every):
    fleet, dead = Fleet(36, 3), [f"n{number}" for number in range(0, 36, 3)]
    for name in dead:
        fleet.break_node(name)
    for step in range(13):
        if step % every == 0:
            fleet.reject(dead[step // every % 12])
        fleet.step()
    assert fleet.status(Domain(ZONE, "z0").record_name).state == "Quarantined"


def test_a_node_quarantined_within_a_quarantined_zone_is_not_counted_out_twice():
    fleet = dead_zone()
    fleet.set_spec(
        next(name for name in fleet.quarantined if not fleet.status(name)), override=Override.QUARANTINE
    )
    fleet.step()
    incidents = [incident for record in fleet.store.node_health for incident in record.status.incidents]
    assert (sum(i.nodes for i in incidents), sum(i.gpus for i in incidents)) == (12, 48)


def test_a_zone_in_which_a_sampled_node_passes_is_not_quarantined():
    fleet = dead_zone(18, but=("n9",))
    for name in ("n3", "n6"):
        fleet.reject(name)
    fleet.run(300)
    assert fleet.status(Domain(ZONE, "z0").record_name) is None
    assert len(fleet.quarantined) == 3


def test_a_zone_of_more_than_half_of_the_nodes_is_not_quarantined():
    fleet = Fleet(9, 2)
    for name in ("n0", "n2", "n4", "n6", "n8"):
        fleet.break_node(name)
        fleet.reject(name)
    fleet.run(30)
    assert len(fleet.quarantined) == 1


def test_a_zone_whose_healthy_nodes_have_no_free_gpu_is_not_quarantined():
    fleet = Fleet(36, 3)
    for number in range(0, 36, 3):
        fleet.answers[f"n{number}", GPU_PROBE] = FAILED if number < 12 else NO_ROOM
    for name in ("n0", "n3", "n6"):
        fleet.reject(name, **WITH_GPU)
    fleet.run(300)
    assert {"n0", "n3", "n6"} <= set(fleet.quarantined) <= {"n0", "n3", "n6", "n9"}


@pytest.mark.parametrize("outage_at", range(12))
def test_an_outage_as_long_as_one_probe_never_makes_a_zone_of_three_bad_nodes(outage_at):
    fleet = Fleet(36, 3)
    for name in ("n0", "n3", "n6"):
        fleet.break_node(name)
        fleet.reject(name)
    real = dict(fleet.answers)
    for step in range(40):
        fleet.answers = {(f"n{n}", BUILT_IN): FAILED for n in range(36)} if step == outage_at else real
        fleet.step()
    assert set(fleet.quarantined) <= {"n0", "n3", "n6"}


def test_a_zone_that_has_grown_past_half_is_lifted_and_then_released_with_few_probes():
    fleet = dead_zone(12)
    fleet.policy(nodeHealth={"probeNewNodes": False})
    for number in range(8):
        fleet.break_node(f"new{number}")
        fleet.node(f"new{number}", zone="z0")
    for name in ("n0", "n3", "n6", "n9"):
        fleet.remove_node(name)
        fleet.node(name, zone="z0")
    fleet.run(60)
    record = Domain(ZONE, "z0").record_name
    assert fleet.status(record).reason == "CapReached"
    fleet.answers.clear()
    fleet.run(140)
    assert fleet.status(record).reason == "Released"
    assert len(fleet.probes) < 100


@pytest.mark.parametrize("rate", [0.5, 0.8, 0.9])
def test_a_fault_that_every_node_has_now_and_then_is_not_pinned_on_some(rate):
    fleet, rng = Fleet(50), random.Random(1)
    fleet.answer = lambda request: FAILED if rng.random() < rate else PASSED
    for _ in range(300):
        fleet.reject(f"n{rng.randrange(50)}")
        fleet.run(1)
    assert not any(record.status.incidents for record in fleet.store.node_health)


@pytest.mark.parametrize("first", [0, 40])
def test_a_rack_of_bad_nodes_takes_few_more_probes_than_the_five_that_convict_each(first):
    fleet, rack = Fleet(100), [f"n{number}" for number in range(first, first + 20)]
    for name in rack:
        fleet.break_node(name)
    for number, name in enumerate(rack):
        fleet.reject(name)
        if number % 4 == 0:
            fleet.step()
    fleet.run(3)
    assert fleet.quarantined == sorted(rack)
    assert len(fleet.probes) <= 130


def control_passes(fleet, bad):
    """Breaks a node, and returns how often each of its two controls has passed by its conviction."""
    fleet.break_node(bad)
    fleet.reject(bad)
    fleet.probes.clear()
    fleet.run(4)
    assert bad in fleet.quarantined
    return sum(request.control for request, _, _ in fleet.probes) / 2


@pytest.mark.parametrize(
    ("failures", "ago", "passes"), [(0, 5, 3), (1, 5, 6), (2, 5, 9), (5, 5, 12), (5, 1900, 3)]
)
def test_controls_must_pass_more_often_for_each_recent_failure_on_a_sound_node(failures, ago, passes):
    fleet = Fleet(8)
    for name in [f"n{number + 1}" for number in range(failures)]:
        fleet.answers[name, BUILT_IN] = [FAILED]
        fleet.reject(name)
        fleet.run(3)
    fleet.run(ago)
    assert control_passes(fleet, "n0") == passes


def test_a_tenant_that_fails_pods_everywhere_only_doubles_the_passes():
    fleet = Fleet(8)
    for number in range(40):
        fleet.reject(f"n{1 + number % 7}")
    fleet.run(3)
    assert control_passes(fleet, "n0") == 6


@pytest.mark.parametrize("mended", [False, True])
def test_the_failures_of_one_bad_node_do_not_delay_the_conviction_of_the_next(mended):
    fleet = with_bad_node(10)
    if mended:
        fleet.mend("n0")
    fleet.run(60)
    assert (fleet.quarantined, control_passes(fleet, "n1")) == ([] if mended else ["n0"], 3)


@pytest.mark.parametrize(
    ("then", "marked"), [("stays broken", True), ("spreads", False), ("is repaired", False)]
)
def test_a_condition_needs_a_new_failure_beside_passing_controls(then, marked):
    fleet = Fleet(nodeHealth={"nodeCondition": True})
    fleet.node("n0", unneeded=True)
    fleet.break_node("n0")
    fleet.reject("n0")
    fleet.run(5)
    if then == "is repaired":
        fleet.mend("n0")
    for number in range(6) if then == "spreads" else ():
        fleet.break_node(f"n{number}")
    seen = []
    for _ in range(700):
        fleet.run(1)
        seen.append(any(marks.conditions for marks in wanted_marks(fleet.store, fleet.now).values()))
    assert (any(seen[:550]), any(seen)) == (False, marked)


def test_rechecks_leave_half_of_the_probes_for_newly_accused_nodes():
    fleet = Fleet(200, nodeHealth={"domainLabels": []})
    for number in range(30):
        fleet.break_node(f"n{number}")
        fleet.reject(f"n{number}")
        fleet.run(2)
    fleet.restart()
    fleet.reject("n199")
    nodes = [request.node.name for request in fleet.step().probes]
    assert len(nodes) == 11 and "n199" in nodes


def test_made_up_devices_are_not_probed_and_crowd_out_no_real_one():
    fleet = Fleet()
    fleet.break_node("n0", GPU_PROBE)
    for number in range(20):
        fleet.reject("n0", requests={f"made.up/{number}": ONE})
    fleet.reject("n0", **WITH_GPU)
    fleet.run(3)
    assert {request.probe.name for request, _, _ in fleet.probes} == {BUILT_IN, GPU_PROBE}
    assert fleet.quarantined == ["n0"]


def test_silent_pods_are_not_counted_again_by_a_new_leader():
    fleet = Fleet(stuckAfter="10s")
    fleet.break_node("n0")
    for _ in range(6):
        fleet.pod("n0")
        fleet.run(20)
    fleet.restart()
    fleet.run(20)
    assert fleet.status("n0").incidents[0].pods_lost == 6


def test_an_outage_of_a_large_cluster_costs_a_bounded_number_of_writes():
    fleet = Fleet(1000)
    for number in range(1000):
        fleet.break_node(f"n{number}")
        fleet.reject(f"n{number}")
    fleet.run(3)
    assert len(fleet.store.node_health) == 300
    assert sum(len(fleet.step(0.5).changes) for _ in range(60)) < 600


@pytest.mark.parametrize(("away", "result"), [(0, "Failed"), (20, "Inconclusive")])
def test_a_time_out_does_not_count_while_kubelets_return_from_an_outage(away, result):
    fleet = Fleet()
    outages = fleet.store.outages = Outages(lambda: fleet.now)
    outages.on_contact(START - 100, START - away, trusted_until=START)
    outages.on_contact(START, START, trusted_until=START + 100)
    fleet.answers["n0", BUILT_IN] = FAILED._replace(reason="ProbeTimedOut")
    fleet.reject("n0")
    fleet.step()
    fleet.step(60)
    assert [run.result for run in fleet.status("n0").probes] == [result]


def test_overrides_and_clearing():
    fleet = with_bad_node()
    fleet.set_spec("n0", override=Override.TRUST, until=fleet.now + 60)
    fleet.set_spec("n1", override=Override.QUARANTINE, until=fleet.now + 60, note="new DIMM")
    assert fleet.quarantined == ["n1"]
    fleet.reject("n0")
    fleet.run(30)
    assert fleet.quarantined == ["n1"]
    assert (fleet.status("n1").basis, fleet.status("n1").message) == (
        "Admin",
        "An admin has quarantined it: new DIMM",
    )
    fleet.run(40)
    fleet.reject("n0")
    fleet.run(2)
    assert fleet.quarantined == ["n0"]
    fleet.set_spec("n0", cleared_at=fleet.now + 0.0004567)
    assert not fleet.quarantined
    fleet.run(2)
    assert (fleet.status("n0").reason, len(fleet.status("n0").incidents)) == ("Cleared", 2)
    fleet.restart()
    fleet.reject("n0")
    fleet.run(2)
    assert fleet.quarantined == ["n0"]


def test_a_record_outlives_its_node_and_a_recreated_node_starts_healthy():
    fleet = with_bad_node()
    fleet.set_spec("n0", override=Override.QUARANTINE)
    fleet.remove_node("n0")
    fleet.run(1)
    assert fleet.status("n0").reason == "NodeGone"
    fleet.node("n0")
    assert not fleet.quarantined
    fleet.run(1)
    assert not fleet.quarantined
    assert [incident.pods_lost for incident in fleet.status("n0").incidents] == [1]


def test_records_are_kept_an_hour_without_incidents_and_thirty_days_without_their_node():
    fleet = with_bad_node()
    fleet.reject("n5")
    fleet.remove_node("n0")
    fleet.run(2)

    def gone_after(seconds):
        return sorted(record.name for record in outdated(fleet.store, (), START + seconds))

    assert [gone_after(3000), gone_after(4000), gone_after(KEEP_FOR + 60)] == [[], ["n5"], ["n0", "n5"]]


def test_each_pod_is_counted_once_across_a_change_of_leader():
    fleet = with_bad_node(10)
    fleet.break_node("n1")
    fleet.reject("n1")
    fleet.run(2)
    steered = {"annotations": {names.EXCLUSIONS: '{"required":["n0","n1"]}'}}
    for _ in range(12):
        fleet.start("n5", **steered)
        fleet.reject("n0")
        fleet.run(1)
    fleet.start("n5", **steered)  # The old leader sees these two, but dies before it has stored them.
    fleet.reject("n0")
    for _ in range(2):
        fleet.restart()
        fleet.run(1)
    first, second = fleet.status("n0").incidents[0], fleet.status("n1").incidents[0]
    assert (first.pods_lost, first.pods_lost_after, first.pods_steered, first.distinct_pods_steered) == (
        14,
        13,
        13,
        13,
    )
    assert (second.pods_lost, second.pods_steered, second.distinct_pods_steered) == (1, 13, 0)
