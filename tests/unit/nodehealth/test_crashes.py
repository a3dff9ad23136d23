import random

import pytest

from benchmarks.blame import simulate
from sidestep.model.base.modes import Mode
from sidestep.model.base.record import Ref
from sidestep.model.pods.event import PodEvent
from sidestep.model.pods.pod import Pod
from sidestep.nodehealth.core.crashes import CrashScores
from sidestep.nodehealth.verdict.quarantine import quarantines_for
from tests.support.fleet import Fleet


def work(fleet, rounds, *, namespaces=4, code=1, reason="Error", seconds=1):
    """In each round, a pod of each namespace fails on n0, and others succeed elsewhere."""
    for _ in range(rounds):
        for namespace in (f"ns{number}" for number in range(namespaces)):
            fleet.finish(fleet.start("n0", namespace, program="app"), code, reason)
            for node in ("n1", "n2", "n3"):
                fleet.finish(fleet.start(node, namespace, program="app"))
        fleet.run(seconds)


def avoided_by(fleet, namespace, crashes=Mode.ENFORCE):
    pod = Pod(namespace=namespace, program="app")
    return [quarantine.name for quarantine in quarantines_for(pod, fleet.store, fleet.now, crashes=crashes)]


def test_a_node_on_which_programs_crash_is_quarantined_for_one_then_four_then_twelve_hours():
    fleet, hours = Fleet(crashes="Enforce"), []
    for _ in range(4):
        work(fleet, 3)
        status = fleet.status("n0")
        assert (status.state, status.basis) == ("Quarantined", "Pods")
        assert status.incidents[0].pods_lost >= 8
        hours.append(round((status.faults[0].expires_at - status.faults[0].since) / 3600))
        fleet.run(hours[-1] * 3600 - 60)
        assert fleet.quarantined == ["n0"]
        fleet.run(120)
        assert not fleet.quarantined
    assert hours == [1, 4, 12, 12]


def test_by_default_the_same_evidence_is_only_reported():
    fleet = Fleet()
    work(fleet, 3)
    assert (fleet.status("n0").state, fleet.status("n0").reason) == ("Suspect", "PodsCrash")
    assert not fleet.quarantined


def test_one_namespace_can_only_make_its_own_program_avoid_a_node():
    fleet = Fleet(crashes="Enforce")
    work(fleet, 8, namespaces=1, seconds=20)
    assert not fleet.quarantined
    assert [avoided_by(fleet, "ns0"), avoided_by(fleet, "ns1"), avoided_by(fleet, "ns0", Mode.OBSERVE)] == [
        ["n0"],
        [],
        [],
    ]
    fleet.run(3600)
    assert not avoided_by(fleet, "ns0")


@pytest.mark.parametrize(("was_ready", "blamed"), [(False, ["n0"]), (True, [])])
def test_pods_that_never_turn_ready_count_after_hung_after(was_ready, blamed):
    fleet = Fleet(crashes="Enforce", stuckAfter="5s", hungAfter="20s")
    for _ in range(10):
        for namespace in ("a", "b", "c", "d"):
            fleet.start("n0", namespace, ready_since=0, was_ready=was_ready)
            fleet.start("n1", namespace)
        fleet.run(10)
    assert fleet.quarantined == blamed


def test_oom_kills_do_not_count():
    fleet = Fleet(crashes="Enforce")
    work(fleet, 10, code=137, reason="OOMKilled", seconds=20)
    assert fleet.status("n0") is None


def test_programs_that_fail_everywhere_blame_no_node():
    fleet = Fleet(crashes="Enforce")
    for _ in range(10):
        for namespace in ("a", "b", "c", "d"):
            for node in ("n0", "n1", "n2"):
                fleet.finish(fleet.start(node, namespace), 1)
            fleet.finish(fleet.start("n3", namespace))
        fleet.run(20)
    assert not len(fleet.store.node_health)


@pytest.mark.parametrize("delay", [0, 2])
def test_a_gang_that_falls_because_of_one_node_blames_that_node_at_most(delay):
    fleet, rng = Fleet(12, crashes="Enforce"), random.Random(0)
    for run in range(40):
        namespace, job = f"ns{run % 4}", Ref("batch/v1", "Job", "gang", f"gang-{run}")
        pods = [fleet.start(f"n{number}", namespace, controller=job) for number in range(8)]
        fleet.run(5)
        if delay:
            fleet.finish(pods.pop(0), 1)
            fleet.run(delay)
        for pod in sorted(pods, key=lambda pod: (pod.node != "n1", rng.random())):
            fleet.finish(pod, 1)
        fleet.run(10)
        for node in ("n8", "n9", "n10", "n11") * 3:
            fleet.finish(fleet.start(node, namespace))
    assert [record.name for record in fleet.store.node_health] == (["n0"] if delay else [])


def stuck_on_volume(fleet, namespace):
    pod = fleet.pod("n0", namespace, inline_csi_drivers=("disk.example.com",))
    times = {"first_at": fleet.now, "at": fleet.now}
    fleet.store.events.put(
        PodEvent(
            uid=fleet.uid(), name=pod.uid, namespace=namespace, pod_uid=pod.uid, reason="FailedMount", **times
        )
    )
    fleet.pods.pod_has_event(pod, fleet.now)


@pytest.mark.parametrize(
    ("namespaces", "works_on", "blamed"),
    [("ab", "n1", True), ("aa", "n1", False), ("ab", "n0", False), ("ab", None, False)],
)
def test_a_csi_driver_that_fails_for_two_namespaces_and_works_elsewhere(namespaces, works_on, blamed):
    fleet = Fleet(crashes="Enforce")
    for namespace in namespaces:
        stuck_on_volume(fleet, namespace)
    fleet.run(125)
    if works_on:
        fleet.start(works_on, inline_csi_drivers=("disk.example.com",))
    fleet.run(300)
    assert fleet.quarantined == ["n0"] * blamed
    assert fleet.status("n0").scope.csi_drivers == ("disk.example.com",) * blamed


def test_a_short_simulation_blames_no_healthy_node():
    tally = simulate(30_000, breaks_for=600)
    assert not tally.blamed
    assert tally.lost["rejects all"][0] <= 4
    assert 1 <= tally.lost["has no DNS"][0] <= 8
    assert 1 <= tally.lost["crashes all"][0] <= 30


def test_a_node_takes_no_memory_six_hours_after_its_last_failure():
    scores = CrashScores()
    for hour, node in [(0, "gone"), (0, "n0"), (5, "n0"), (7, "n1")]:
        scores.failed(Pod(node=node, program=f"app-{hour}"), hour * 3600, hour * 3600, has_siblings=False)
    assert {node: len(entries) for node, entries in scores._nodes.items()} == {"n0": 2, "n1": 1}
