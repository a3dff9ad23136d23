"""When check pods run, and which of their results convict a node."""

import itertools
import random
import statistics

import pytest

from sidestep.model.base.quantity import ONE
from sidestep.model.base.selectors import Taint
from sidestep.model.crds.nodehealth import BUILT_IN, POD_NETWORK, Override, Reason, Result, Scope, State
from sidestep.model.pods.containers import Trouble
from sidestep.nodehealth.core.accusations import Accusation
from sidestep.nodehealth.core.check_pods import summary
from sidestep.nodehealth.core.probes import Outcome, Probe
from tests.support.fleet import CHECK_FAILS, FAILED, GPU, PASSED, START, ZONE, Fleet, Slow

NETWORK = ("peer", "service", "dns")
TIMES_OUT = {**CHECK_FAILS, "timedOut": True}
NO_IMAGE = Outcome(Result.INCONCLUSIVE, Reason.PROBE_INTERRUPTED, "its image cannot be pulled")
WANTS_GPU = {"requests": {GPU: ONE}}


def everywhere(fleet, *checks, **how):
    for node in fleet.store.nodes:
        fleet.fail_checks(node.name, *checks, **how)


def ever_quarantined(fleet):
    return sorted(record.name for record in fleet.store.node_health if record.status.incidents)


def stream(fleet, seconds, fails, nodes=None):
    """One pod a second ends on each node; `fails(node)` says how."""
    for _ in range(seconds):
        for node in nodes or [node.name for node in fleet.store.nodes]:
            pod = fleet.start(node)
            fleet.finish(pod, int(fails(node)))
            fleet.store.pods.remove(pod.uid)
        fleet.run(1)


@pytest.mark.parametrize(
    ("failing", "reason", "scope"),
    [
        (["dns"], "DNSFails", POD_NETWORK),
        (["service", "dns"], "ServicesUnreachable", POD_NETWORK),
        (NETWORK, "PodsUnreachable", POD_NETWORK),
        (["disk", "dns"], "DiskFails", Scope()),
        (["fork"], "ForkFails", Scope()),
        (["containers"], "ContainersFail", Scope()),
    ],
)
def test_one_crash_finds_the_lowest_broken_layer_and_its_repair_releases_the_node(failing, reason, scope):
    fleet = Fleet()
    fleet.fail_checks("n0", *failing)
    fleet.crash("n0")
    fleet.run(20)
    status = fleet.status("n0")
    assert (fleet.quarantined, status.reason, status.scope) == (["n0"], reason, scope)
    assert [(i.reason, i.pods_lost) for i in status.incidents] == [(reason, 1)]
    assert [record.name for record in fleet.store.node_health] == ["n0"]

    fleet.start("n0")
    fleet.restart()
    fleet.run(300)
    assert fleet.quarantined == ["n0"]  # Pods start there, and the imageless probe would pass.
    fleet.mend("n0")
    fleet.run(150)
    assert (fleet.quarantined, fleet.status("n0").reason) == ([], Reason.RELEASED)


def test_a_node_whose_lower_layer_is_mended_stays_out_for_the_higher_one():
    fleet = Fleet()
    fleet.fail_checks("n0", *NETWORK)
    fleet.crash("n0")
    fleet.run(20)
    fleet.mend("n0")
    fleet.fail_checks("n0", "dns")
    fleet.run(150)
    assert (fleet.status("n0").reason, len(fleet.status("n0").incidents)) == (Reason.DNS_FAILS, 1)


def test_doubt_holds_from_the_first_failed_check_until_the_verdict():
    fleet = Fleet()
    fleet.fail_checks("n0", "dns")
    fleet.crash("n0")
    fleet.step()
    fleet.step(2)
    status = fleet.status("n0")
    assert (status.state, status.doubt.scope) == (State.SUSPECT, POD_NETWORK)
    assert status.doubt.until <= fleet.now + 60
    fleet.mend("n0")
    fleet.run(20)
    assert (fleet.status("n0").state, fleet.status("n0").doubt) == (State.HEALTHY, None)


def test_pods_that_fail_before_and_after_the_conviction_are_lost_and_earlier_ones_are_not():
    fleet = Fleet()
    fleet.crash("n0")
    fleet.run(60)
    fleet.fail_checks("n0", "dns")
    stream(fleet, 30, lambda node: True, ["n0"])
    fleet.crash("n0", host_network=True)
    fleet.pod("n0", troubles=(Trouble("ErrImagePull"),))
    fleet.run(1)
    assert fleet.status("n0").incidents[0].pods_lost == 30


def test_a_container_that_cannot_start_gets_the_imageless_probe_first_and_counts_as_lost():
    fleet = Fleet()
    fleet.fail_checks("n0", "containers")
    fleet.pod("n0", phase="Failed", troubles=(Trouble("StartError", "runc create failed", 128),))
    fleet.run(20)
    assert fleet.probes[0][2] <= fleet.check_pods[0][0].started_at
    assert (fleet.status("n0").reason, fleet.status("n0").incidents[0].pods_lost) == ("ContainersFail", 1)


def test_a_check_pod_that_gets_no_sandbox_leads_to_the_imageless_probe():
    fleet = Fleet()
    fleet.break_node("n0")
    fleet.crash("n0")
    fleet.run(60)
    assert [fault.name for fault in fleet.status("n0").faults] == [BUILT_IN]
    assert len(fleet.check_pods) == 1


def test_a_passing_check_writes_nothing_and_its_rest_doubles_to_half_an_hour():
    fleet = Fleet(nodeHealth={"sweepEvery": "0s"})
    for _ in range(220):
        fleet.crash("n0")
        fleet.finish(fleet.start("n0"))
        fleet.run(30)
    times = [at for _, _, at in fleet.check_pods]
    gaps = [round(later - earlier, -1) for earlier, later in itertools.pairwise(times)]
    assert gaps[-5:] == [320, 640, 1280, 1800, 1800]
    assert (len(fleet.store.node_health), fleet.probes) == (0, [])


def rested():
    fleet = Fleet(nodeHealth={"sweepEvery": "0s"})
    for _ in range(60):
        fleet.crash("n0")
        fleet.finish(fleet.start("n0"))
        fleet.run(30)
    fleet.fail_checks("n0", "dns")
    return fleet


def test_three_failures_in_a_row_end_a_rest():
    fleet = rested()
    for quarantined in ([], [], ["n0"]):
        fleet.crash("n0")
        fleet.run(20)
        assert fleet.quarantined == quarantined


@pytest.mark.parametrize(("started_before", "quarantined"), [(True, ["n0"]), (False, [])])
def test_only_the_success_of_a_pod_that_started_since_ends_such_a_run(started_before, quarantined):
    fleet = rested()
    older = [fleet.start("n0") for _ in range(3)]
    for pod in older:
        fleet.run(2)
        fleet.crash("n0")
        fleet.finish(pod if started_before else fleet.start("n0"))
    fleet.run(20)
    assert fleet.quarantined == quarantined


def test_a_failure_of_another_kind_ends_a_rest():
    fleet = rested()
    fleet.monitor.accuse(fleet.start("n0"), Accusation("NotReady", "", False, True), fleet.now)
    fleet.run(20)
    assert fleet.quarantined == ["n0"]


def test_the_most_suspicious_node_goes_first_and_check_pods_leave_room_for_probes():
    fleet = Fleet(40)
    for number in range(40):
        fleet.crash(f"n{number}")
    fleet.crash("n39")
    first = fleet.step().probes
    assert (len(first), first[0].node.name) == (10, "n39")


@pytest.mark.parametrize("policy", [{"checks": []}, {"mode": "Disabled"}])
def test_no_check_pod_runs_where_the_policy_has_none(policy):
    fleet = Fleet(nodeHealth=policy)
    fleet.crash("n0", **WANTS_GPU)
    fleet.run(10)
    assert fleet.check_pods == []


def test_no_check_pod_runs_on_a_trusted_cordoned_or_windows_node():
    fleet = Fleet()
    fleet.set_spec("n0", override=Override.TRUST)
    fleet.node("n1", cordoned=True)
    fleet.node("n2", labels={"kubernetes.io/os": "windows"})
    for name in ("n0", "n1", "n2", "n3"):
        fleet.crash(name)
    fleet.run(10)
    assert [request.node.name for request, _, _ in fleet.check_pods] == ["n3"]


def test_taking_a_check_out_of_the_policy_ends_its_quarantine():
    fleet = Fleet()
    fleet.fail_checks("n0", "dns")
    fleet.crash("n0")
    fleet.run(20)
    assert fleet.quarantined == ["n0"]
    fleet.policy(nodeHealth={"checks": ["disk"]})
    fleet.run(1)
    assert fleet.quarantined == []


@pytest.mark.parametrize("denied", [False, True], ids=["sound", "default deny"])
def test_where_a_fifth_of_all_pods_fail_check_pods_settle_under_one_in_twenty(denied):
    fleet, rng = Fleet(10), random.Random(1)
    if denied:
        everywhere(fleet, *NETWORK)
    stream(fleet, 600, lambda node: rng.random() < 0.2)
    before = len(fleet.check_pods)
    stream(fleet, 600, lambda node: rng.random() < 0.2)
    assert 0 < len(fleet.check_pods) - before < 0.05 * 6000
    assert ever_quarantined(fleet) == []


def test_a_tenant_that_crashes_pods_on_purpose_gets_few_checks_and_hides_no_fault():
    fleet = Fleet()
    stream(fleet, 1200, lambda node: True, ["n0"])
    assert len(fleet.check_pods) < 60 and ever_quarantined(fleet) == []
    fleet.fail_checks("n0", "dns")
    fleet.crash("n0", "other")
    fleet.crash("n0", "other")
    fleet.crash("n0", "other")
    fleet.run(20)
    assert fleet.quarantined == ["n0"]


@pytest.mark.parametrize("fail", [Fleet.crash, Fleet.reject])
def test_namespaces_that_fail_in_turn_cannot_keep_checks_running(fail):
    fleet = Fleet()
    for number in range(300):
        fail(fleet, "n0", namespace=f"ns{number % 10}")
        fleet.run(1)
    assert 0 < len(fleet.check_pods) < 30


def test_an_outage_everywhere_blames_nobody_and_a_real_fault_is_caught_after_it():
    fleet = Fleet()
    everywhere(fleet, "dns")
    stream(fleet, 300, lambda node: True)
    assert ever_quarantined(fleet) == []
    assert {(r.status.reason, r.status.doubt) for r in fleet.store.node_health} == {("ControlsFailed", None)}
    fleet.answers.clear()
    fleet.fail_checks("n0", "dns")
    stream(fleet, 150, lambda node: node == "n0")
    assert ever_quarantined(fleet) == ["n0"]


@pytest.mark.parametrize("ends_after", [1, 3, 5, 7, 9])
def test_an_outage_that_ends_during_the_checks_blames_nobody(ends_after):
    fleet = Fleet()
    everywhere(fleet, "dns")
    fleet.crash("n0")
    fleet.run(ends_after)
    fleet.answers.clear()
    fleet.run(60)
    assert ever_quarantined(fleet) == []


def test_under_a_default_deny_policy_the_other_checks_still_convict():
    fleet = Fleet()
    everywhere(fleet, *NETWORK)
    fleet.crash("n1")
    fleet.run(60)
    fleet.fail_checks("n0", "disk")
    fleet.crash("n0")
    fleet.run(30)
    assert (ever_quarantined(fleet), [f.name for f in fleet.status("n0").faults]) == (["n0"], ["check:disk"])


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_a_check_that_fails_now_and_then_on_every_node_blames_nobody(seed, rate):
    fleet, rng = Fleet(), random.Random(seed)
    everywhere(fleet, "dns", entry=lambda: CHECK_FAILS if rng.random() < rate else {"result": "Passed"})
    stream(fleet, 200, lambda node: rng.random() < rate)
    assert any(result is Result.FAILED for _, result, _ in fleet.check_pods)
    assert ever_quarantined(fleet) == []


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize(
    "mark", [{"labels": {"karpenter.sh/nodepool": "vault"}}, {"taints": (Taint("vault", "NoSchedule"),)}]
)
def test_a_pool_that_is_isolated_on_purpose_is_not_blamed_for_it(size, mark):
    fleet = Fleet(8)
    for number in range(size):
        labels = {"kubernetes.io/os": "linux", **mark.get("labels", {})}
        fleet.node(f"n{number}", **{**mark, "labels": labels})
        fleet.fail_checks(f"n{number}", *NETWORK)
    stream(fleet, 120, lambda node: True)
    assert (ever_quarantined(fleet), fleet.status("n0").reason) == ([], Reason.CONTROLS_FAILED)
    fleet.fail_checks("n0", "disk")
    stream(fleet, 150, lambda node: True, ["n0"])
    assert (ever_quarantined(fleet), fleet.status("n0").reason) == (["n0"], Reason.DISK_FAILS)


def test_a_zone_without_dns_is_quarantined_as_one():
    fleet = Fleet(18, 3)
    for number in range(0, 18, 3):
        fleet.fail_checks(f"n{number}", "dns")
    fleet.crash("n0")
    fleet.run(90)
    [zone] = [record for record in fleet.store.node_health if record.spec.domain]
    assert (str(zone.spec.domain), zone.status.reason) == (f"{ZONE}=z0", Reason.DNS_FAILS)
    assert len(fleet.quarantined) == 6
    fleet.answers.clear()
    fleet.run(200)
    assert fleet.quarantined == []


@pytest.mark.parametrize(
    ("running", "crashes", "convicted"),
    [(3, "a", False), (0, "a", True), (3, "aaaa", False), (3, "aab", True)],
)
def test_a_time_out_of_the_disk_convicts_only_a_node_that_is_idle_or_fails_two_namespaces(
    running, crashes, convicted
):
    fleet = Fleet()
    fleet.fail_checks("n0", "disk", entry=TIMES_OUT)
    for _ in range(running):
        fleet.start("n0")
    for namespace in crashes:
        fleet.crash("n0", namespace)
    fleet.run(20)
    assert fleet.check_pods and (fleet.quarantined == ["n0"]) == convicted


def test_an_image_that_cannot_be_pulled_is_tried_ever_less_often_and_hides_no_fault():
    fleet = Fleet()
    fleet.answers["n0", "checks"] = NO_IMAGE
    fleet.crash("n0")
    fleet.run(240)
    status = fleet.status("n0")
    assert (status.state, status.probes[0].message) == (State.HEALTHY, NO_IMAGE.message)
    assert len(fleet.check_pods) <= 9
    fleet.mend("n0")
    fleet.fail_checks("n0", "dns")
    fleet.run(300)
    assert fleet.quarantined == ["n0"]


def test_a_bad_gpu_closes_the_node_only_to_its_users_and_all_free_ones_are_checked():
    fleet = Fleet()
    fleet.fail_checks("n0", "gpu")
    fleet.start("n0", runtime_class="nvidia", **WANTS_GPU)
    fleet.crash("n0", runtime_class="nvidia", **WANTS_GPU)
    fleet.crash("n0")
    fleet.run(25)
    status = fleet.status("n0")
    assert (status.reason, status.scope) == (Reason.GPU_FAILS, Scope(resources=(GPU,)))
    assert status.incidents[0].pods_lost == 1
    asked = {
        (r.control, r.probe.devices, r.probe.runtime_class)
        for r, _, _ in fleet.check_pods
        if r.probe.check == "gpu"
    }
    assert asked == {(False, 3, "nvidia"), (True, 1, "nvidia")}


def test_a_tenants_runtime_class_under_which_the_check_fails_blames_no_node():
    class Picky(Fleet):
        def answer(self, request):
            if request.probe.runtime_class == "odd":
                return summary({"containers": Outcome(Result.FAILED, Reason.CONTAINERS_FAIL)})
            return super().answer(request)

    fleet = Picky()
    for name in ("n1", "n2", "n3", "n4", "n5"):
        fleet.start(name, runtime_class="nvidia", **WANTS_GPU)
    fleet.crash("n0", runtime_class="odd", **WANTS_GPU)
    fleet.run(90)
    assert any(result is Result.FAILED for _, result, _ in fleet.check_pods)
    assert ever_quarantined(fleet) == []


def test_a_node_is_not_released_while_a_pod_holds_a_gpu_that_may_be_the_bad_one():
    fleet = Fleet()
    fleet.fail_checks("n0", "gpu")
    fleet.crash("n0", **WANTS_GPU)
    fleet.run(20)
    holder = fleet.start("n0", **WANTS_GPU)
    fleet.mend("n0")
    fleet.restart()
    fleet.run(300)
    assert fleet.quarantined == ["n0"]
    fleet.finish(holder)
    fleet.run(150)
    assert fleet.quarantined == []


def test_gpus_are_compared_only_with_the_same_model():
    fleet = Fleet()
    for name in ("n0", "n1"):
        fleet.node(name, labels={"kubernetes.io/os": "linux", "nvidia.com/gpu.product": "old"})
        fleet.fail_checks(name, "gpu")
    fleet.crash("n0", **WANTS_GPU)
    fleet.run(60)
    assert (ever_quarantined(fleet), fleet.status("n0").reason) == ([], Reason.CONTROLS_FAILED)


def test_a_gpu_check_waits_for_a_free_gpu():
    fleet = Fleet(nodeHealth={"checks": ["gpu"]})
    holder = fleet.start("n0", requests={GPU: 4 * ONE})
    fleet.crash("n0", **WANTS_GPU)
    fleet.run(10)
    assert fleet.check_pods == []
    fleet.finish(holder)
    fleet.run(10)
    assert len(fleet.check_pods) == 1


def test_a_silent_kubelet_is_doubted_at_once_though_pods_started_there_lately():
    fleet = Fleet()
    fleet.start("n0")
    fleet.answers["n0", BUILT_IN] = Outcome(
        Result.FAILED, Reason.PROBE_TIMED_OUT, "not taken up", silent=True
    )
    fleet.monitor.accuse(fleet.pod("n0"), Accusation(Reason.KUBELET_SILENT, ""), fleet.now)
    fleet.step()
    assert fleet.status("n0").doubt
    fleet.step(20)
    status = fleet.status("n0")
    assert (status.state, status.reason, bool(status.doubt)) == (State.SUSPECT, "KubeletSilent", True)
    fleet.mend("n0")
    fleet.run(10)
    assert (fleet.status("n0").state, fleet.status("n0").doubt) == (State.HEALTHY, None)


@pytest.mark.parametrize(("reason", "probes"), [("UnexpectedAdmissionError", 13), ("SysctlForbidden", 2)])
def test_a_probe_is_repeated_only_for_failures_that_it_could_share(reason, probes):
    fleet = Fleet()
    fleet.start("n0")
    for _ in range(2):
        fleet.pod("n0", phase="Failed", reason=reason, message="Pod was rejected: no")
        fleet.run(20)
    assert len(fleet.probes) == probes


class Flaky(Fleet):
    """The nodes in `rates` reject that share of all pods, probes too."""

    def __init__(self, seed, rates):
        super().__init__()
        self.rng, self.rates = random.Random(seed), rates

    def rejects(self, node):
        return self.rng.random() < self.rates.get(node, 0)

    def answer(self, request):
        if self.rejects(request.node.name):
            return FAILED
        return super().answer(request) if request.probe.runs else PASSED

    def send(self, pods, node_of):
        """Two pods a second go to their node, unless it is doubted or quarantined. Returns the lost ones."""
        lost = 0
        for number in range(pods):
            node = node_of(number)
            if node not in self.quarantined and not (self.status(node) and self.status(node).doubt):
                lost += (rejected := self.rejects(node))
                self.reject(node) if rejected else self.start(node)
            for _ in range(3):
                self.step(0.5 / 3)
        return lost


def test_a_node_that_rejects_three_pods_in_ten_costs_at_most_ten_of_a_hundred():
    lost = [Flaky(seed, {"n0": 0.3}).send(100, lambda number: "n0") for seed in range(100)]
    assert min(lost) > 0 and max(lost) <= 10, lost


def test_a_node_that_rejects_three_pods_in_ten_is_convicted_within_ten_seconds_as_a_rule():
    fleets = [Flaky(seed, {"n0": 0.3}) for seed in range(20)]
    for fleet in fleets:
        fleet.send(60, lambda number: "n0")
    assert statistics.median(fleet.status("n0").incidents[-1].since for fleet in fleets) < START + 10


@pytest.mark.parametrize(("rate", "seeds"), [(0.1, range(30, 40)), (0.3, range(40)), (0.5, range(20, 30))])
def test_where_every_node_rejects_pods_at_random_none_is_blamed(rate, seeds):
    for seed in seeds:
        fleet = Flaky(seed, {f"n{number}": rate for number in range(6)})
        assert fleet.send(60, lambda number: f"n{number % 6}")
        assert ever_quarantined(fleet) == [], seed


@pytest.mark.parametrize("rate", [0.1, 0.3])
def test_nor_is_one_blamed_as_that_goes_on(rate):
    fleet = Flaky(1, {f"n{number}": rate for number in range(6)})
    assert fleet.send(1200, lambda number: f"n{number % 6}")
    assert ever_quarantined(fleet) == []


@pytest.mark.parametrize(("failed_controls", "failures"), [(0, 3), (3, 11)])
def test_a_node_that_is_slow_to_fail_must_fail_more_often_where_sound_nodes_have_failed(
    failed_controls, failures
):
    fleet = Fleet(6)
    for number in range(failed_controls):
        node = fleet.store.nodes.named("", f"n{number + 1}")
        fleet.monitor._log.recent.add(Probe(), node, fleet.now, failed=True, control=True)
    fleet.answers["n0", BUILT_IN] = Slow(10_000)
    fleet.reject("n0")
    while not fleet.quarantined and fleet.now < START + 1800:
        fleet.step(1)
    assert (fleet.quarantined, len(fleet.probed("n0"))) == (["n0"], failures)
