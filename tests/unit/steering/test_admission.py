"""Telling a refusal of our patch from other reasons for which a pod does not appear."""

import random
from types import SimpleNamespace

import pytest

from sidestep.model import names
from sidestep.model.event import STEERING_REFUSED, PodEvent
from sidestep.model.pod import Pod
from sidestep.model.record import Ref
from sidestep.model.store import Store
from sidestep.model.times import format_time
from sidestep.steering.controller.admission import AdmissionMonitor
from sidestep.steering.core.admission import LONGEST_STOP, Missing, next_refusal, refusal_in
from tests.support.clock import START, FakeClock

UNKNOWN_ERROR = "etcdserver: leader changed"
DENIAL = 'admission webhook "images.example.com" denied the request: the image is not signed'
QUOTA = 'pods "web-" is forbidden: exceeded quota: team'


class Namespace:
    """Pods of the current `controller`. Without an `error` none is reported, as when events are throttled."""

    def __init__(self, error=""):
        self.clock, self.store, self.error = FakeClock(), Store(), error
        self.controller = "web"
        self.monitor = AdmissionMonitor(SimpleNamespace(clock=self.clock, store=self.store, client=self))

    async def items(self, *_, **__):
        event = {"metadata": {"resourceVersion": "1"}, "lastTimestamp": format_time(self.clock.now())}
        return [{**event, "message": f"Error creating: {self.error}"}] if self.error else []

    def pod(self, name, **fields):
        owner = Ref("apps/v1", "ReplicaSet", self.controller, self.controller) if self.controller else None
        return Pod(namespace="a", name=name, uid=name, controller=owner, created_at=START, **fields)

    def is_patched_at(self, seconds):
        self.clock.elapsed = seconds
        return self.clock.run(self.monitor.may_patch(self.pod(""), {"generateName": "web-"}))

    def are_patched(self, *tries):
        found = []
        for self.controller, seconds in tries:
            found.append(self.is_patched_at(seconds))
        return found

    def appears(self, name, *, steered):
        self.store.pods.put(self.pod(name, annotations={names.EXCLUSIONS: "{}"} if steered else {}))


def test_steering_stops_only_once_an_unchanged_pod_has_appeared():
    namespace = Namespace()
    assert [namespace.is_patched_at(at) for at in (0, 1, 3)] == [True, True, False]
    assert not namespace.monitor.refusal("a")
    namespace.appears("web-1", steered=False)
    assert namespace.monitor.refusal("a") and not namespace.monitor.refusal("b")


@pytest.mark.parametrize("order", [(True, False), (False, True)])
def test_a_steered_pod_that_was_only_slow_stops_nothing(order):
    namespace = Namespace()
    assert [namespace.is_patched_at(at) for at in (0, 3)] == [True, False]
    for steered in order:
        namespace.appears(f"web-{steered}", steered=steered)
    assert not namespace.monitor.refusal("a") and namespace.is_patched_at(9)


@pytest.mark.parametrize(
    "error",
    [
        'admission webhook "rules.example.com" denied the request: no affinity',
        "ValidatingAdmissionPolicy 'a' with binding 'a' denied request: no affinity",
        'admission webhook "a.example.com" denied the request: pods "web-" is forbidden: no affinity',
        'admission webhook "a.example.com" denied the request: usage per team policy allows no affinity',
        'admission webhook "a.example.com" denied the request: GPU usage per Pod allows no affinity',
        'Pod "web-1" is invalid: no affinity',
    ],
)
def test_a_denial_is_tried_out_at_the_first_retry(error):
    namespace = Namespace(error)
    assert [namespace.is_patched_at(at) for at in (0, 1)] == [True, False]
    namespace.appears("web-1", steered=False)
    assert namespace.monitor.refusal("a").message.endswith("no affinity")


@pytest.mark.parametrize("tries", [(0, 1, 3), (0, 8, 10)])
def test_another_error_must_outlast_the_first_retry(tries):
    namespace = Namespace(UNKNOWN_ERROR)
    assert [namespace.is_patched_at(at) for at in tries] == [True, True, False]
    namespace.appears("web-1", steered=False)
    assert namespace.monitor.refusal("a").message.endswith(UNKNOWN_ERROR)


@pytest.mark.parametrize(
    "error",
    [
        'Operation cannot be fulfilled on resourcequotas "team": the object has been modified',
        'pods "web-" is forbidden: status unknown for quota: team, resources: cpu',
        'admission webhook "quota.example.com" denied the request: exceeded quota: team',
        "Internal error occurred: resource quota evaluation timed out",
        'pods "web-" is forbidden: maximum cpu usage per Container is 50m, but limit is 1',
        'pods "web-" is forbidden: cpu max limit to request ratio per Pod is 2, but provided ratio is 4',
    ],
)
def test_an_error_of_a_quota_or_limit_range_starts_no_trial(error):
    namespace = Namespace(error)
    assert all(namespace.is_patched_at(at) for at in (0, 1, 3, 7, 15))


@pytest.mark.parametrize("error", ["", UNKNOWN_ERROR])
def test_a_cause_that_refuses_unchanged_pods_too_stops_nothing_when_it_ends(error):
    namespace = Namespace(error)
    assert [namespace.is_patched_at(at) for at in (0, 1, 3, 7, 15)] == [True, True, False, True, False]
    namespace.appears("web-1", steered=False)
    assert not namespace.monitor.refusal("a") and namespace.is_patched_at(15.1)


def test_a_denial_stops_steering_though_an_earlier_trial_failed():
    namespace = Namespace(DENIAL)
    assert [namespace.is_patched_at(at) for at in (0, 1, 4, 6)] == [True, False, True, False]
    namespace.appears("web-1", steered=False)
    assert namespace.monitor.refusal("a")


def test_one_stall_that_fails_a_batch_starts_no_trial():
    namespace = Namespace(UNKNOWN_ERROR)
    assert all(namespace.is_patched_at(at) for at in (0, 0.1, 0.1, 8))


def test_tries_that_a_quota_refused_do_not_make_the_next_error_a_repeat():
    namespace = Namespace(QUOTA)
    assert all(namespace.is_patched_at(at) for at in (0, 1, 3, 7))
    namespace.error = UNKNOWN_ERROR
    assert namespace.is_patched_at(15)


@pytest.mark.parametrize("third", ["c", ""])
@pytest.mark.parametrize("error", [DENIAL, UNKNOWN_ERROR])
def test_errors_of_two_controllers_make_no_trial_of_a_third_creators_pod(error, third):
    assert all(Namespace(error).are_patched(("a", 0), ("b", 1), (third, 8)))


def test_controllers_that_report_a_denial_and_never_try_again_still_get_a_trial():
    namespace = Namespace(DENIAL)
    assert namespace.are_patched(("a", 0), ("b", 1), ("c", 2), ("d", 3)) == [True, True, True, False]
    namespace.appears("web-1", steered=False)
    assert namespace.monitor.refusal("a")


def test_controllers_whose_trials_have_failed_make_no_trial_of_a_thirds_pod():
    namespace = Namespace()
    both = [(name, at) for at in (0, 3, 7, 15, 31) for name in "ab"]
    assert namespace.are_patched(*both) == [True, True, False, False, True, True, False, False, True, True]
    assert namespace.are_patched(("c", 40)) == [True]


@pytest.mark.parametrize("creators", [("", "", ""), ("b", "c", "d")])
def test_creators_that_try_once_get_a_trial_beside_a_controller_that_keeps_failing(creators):
    namespace = Namespace()
    assert namespace.are_patched(("a", 0), ("a", 3), ("a", 7), ("a", 15)) == [True, False, True, False]
    first, second, third = creators
    tries = (first, 20), (second, 21), ("a", 22), (third, 23)
    assert namespace.are_patched(*tries) == [True, True, True, False]
    namespace.appears("web-1", steered=False)
    assert namespace.monitor.refusal("a")


class Crowded(Namespace):
    """Each controller has an error of its own, which it reports once it has tried."""

    def __init__(self):
        super().__init__()
        self.errors = {}

    async def items(self, *_, fields):
        self.error = self.errors.get(fields.partition("=")[2].partition(",")[0], "")
        return await super().items()

    def pods_lost(self, tries, *, patch_refused):
        """Plays (time, controller, its own error). Returns how many pods our patch cost before it stopped."""
        lost = 0
        for number, (at, self.controller, own_error) in enumerate(sorted(tries)):
            patched = self.is_patched_at(at)
            if error := own_error or (DENIAL if patched and patch_refused else ""):
                self.errors[self.controller] = error
                lost += not own_error
            else:
                self.appears(f"web-{number}", steered=patched)
            if self.monitor.refusal("a"):
                return lost
        return None


def beside_failing_jobs(seed):
    """Twelve creators that try once, among the retries of a CronJob's Jobs or of one long-lived Job."""
    rng = random.Random(seed)
    error = rng.choice([DENIAL, UNKNOWN_ERROR, QUOTA])
    period, every, bare = rng.choice([60, 300, 7200]), rng.choice([30, 90, 150, 300]), rng.random() < 0.5
    end, retries = 13 * every, [0, 1, 3, 7, 15, 31, *range(63, period, 60)]
    jobs = [(start + at, f"job-{start}", error) for start in range(0, end, period) for at in retries]
    first = rng.uniform(16, 29)
    once = [(first + number * every, "" if bare else f"once-{number}", "") for number in range(12)]
    return [*(job for job in jobs if job[0] < end), *once]


@pytest.mark.parametrize("seed", range(30))
def test_jobs_that_fail_for_their_own_reasons_neither_hide_a_refusal_nor_feign_one(seed):
    assert Crowded().pods_lost(beside_failing_jobs(seed), patch_refused=True) in (2, 3)
    assert Crowded().pods_lost(beside_failing_jobs(seed), patch_refused=False) is None


@pytest.mark.parametrize(
    "tries",
    [
        pytest.param(
            [(0.5, "", "clash"), (0.6, "", "clash"), *((at, "job", QUOTA) for at in range(0, 3000, 60))],
            id="two pods that went missing long ago",
        ),
        pytest.param(
            [*((at, "", "outage") for at in (2960, 2965, 2970, 2975))]
            + [(at, "job", QUOTA) for at in (2976, 2977, 2979)],
            id="an outage in which a trial failed",
        ),
        pytest.param(
            [(2990 + number / 10, f"once-{number}", UNKNOWN_ERROR) for number in range(3)]
            + [(at, "job", QUOTA) for at in (2993, 2994, 2996)],
            id="one stall",
        ),
    ],
)
def test_taking_a_failing_job_out_does_not_strengthen_the_other_evidence(tries):
    assert Crowded().pods_lost([*tries, (3000, "healthy", "")], patch_refused=False) is None


def test_three_creators_that_report_another_error_are_enough_for_a_trial():
    tries = ("a", 0), ("b", 0.5), ("c", 3), ("d", 6)
    assert Namespace(UNKNOWN_ERROR).are_patched(*tries) == [True, True, True, False]


def test_the_fields_of_missing_keep_their_order():
    assert Missing(0.0, 1.0, "web", 1, DENIAL, 2.0).error == DENIAL


def test_evictions_wait_for_the_first_steered_pod_and_then_no_more():
    namespace = Namespace()
    namespace.monitor.on_evicting(namespace.pod("old-1"))
    assert namespace.monitor.waited_for_replacement("a") == 0
    namespace.appears("web-1", steered=True)
    namespace.monitor.on_evicting(namespace.pod("old-2"))
    assert namespace.monitor.waited_for_replacement("a") is None


def test_repeats_last_longer_up_to_a_limit():
    last, spans = None, []
    for _ in range(4):
        last = next_refusal(last, "", last.until + 5 if last else START)
        spans.append(last.until - last.since)
    assert spans == [120, 480, 1800, 1800]


def test_a_forged_event_holds_only_in_its_own_namespace_and_not_for_long():
    store, message = Store(), next_refusal(None, "", 2 * START).message
    store.events.put(
        PodEvent(
            namespace="a", name="e", pod_uid="of-b", reason=STEERING_REFUSED, message=message, first_at=START
        )
    )
    assert refusal_in(store, "a", START) and not refusal_in(store, "b", START)
    assert not refusal_in(store, "a", START + LONGEST_STOP)
