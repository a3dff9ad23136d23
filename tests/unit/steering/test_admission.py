"""Telling a refusal of our patch from other reasons for which a pod does not appear."""

import asyncio
import itertools
import json
import random
from types import SimpleNamespace

import pytest

from sidestep.kube import sources
from sidestep.kube.resources import EVENTS
from sidestep.model.base import names
from sidestep.model.base.record import Ref
from sidestep.model.base.times import format_time
from sidestep.model.pods.event import REFUSED_UNTIL, STEERING_REFUSED
from sidestep.model.pods.pod import Pod
from sidestep.model.pods.requests import parse_resources
from sidestep.model.store.store import Store
from sidestep.runtime.writer import event_body
from sidestep.steering.controller.admission import AdmissionMonitor
from sidestep.steering.core.admission import FIRST_STOP, LONGEST_STOP, next_refusal, refusal_in
from tests.support.clock import START, FakeClock

OUTAGE = "etcdserver: leader changed"
DENIAL = 'admission webhook "images.example.com" denied the request: the image is not signed'
NO_AFFINITY = "ValidatingAdmissionPolicy 'a' with binding 'a' denied request: no affinity"
QUOTA = 'pods "web-" is forbidden: exceeded quota: team'
LIMIT_RANGE = 'pods "web-" is forbidden: maximum cpu usage per Container is 50m, but limit is 1'
# The seconds before a controller's first retry, and between its later ones at most.
BACK_OFF = {"ReplicaSet": (0.005, 1000), "Job": (1, 60)}
API_VERSION = {"ReplicaSet": "apps/v1", "Job": "batch/v1"}


class Namespace:
    """Plays creators of pods against replicas of the monitor, in simulated time.

    `refuses` is the error that a patched pod gets. `fault` gives the error that every pod gets at a time.
    """

    def __init__(self, *, refuses="", fault=lambda at: "", replicas=1, events=True, seed=0):
        self.clock, self.rng, self.numbers = FakeClock(), random.Random(seed), itertools.count(1)
        self.refuses, self.fault, self.posts_events = refuses, fault, events
        self.errors, self.quotas, self.stops = {}, [], []
        self.stores = [Store() for _ in range(replicas)]
        self.restart()
        # Pods that our patch has cost, and those that were created with it and without.
        self.lost = self.steered = self.unsteered = 0
        self.last_created_at = 0.0
        # The seconds until a replica's watch shows a pod.
        self.lag = 0.02

    def restart(self):
        stores, self.stores = self.stores, [Store() for _ in self.stores]
        runtimes = [SimpleNamespace(clock=self.clock, store=s, client=self, writer=self) for s in self.stores]
        self.monitors = [AdmissionMonitor(runtime) for runtime in runtimes]
        for old, new in zip(stores, self.stores, strict=True):
            for pod in old.pods:
                new.pods.put(pod)
            for event in old.events:
                new.events.put(event)

    async def items(self, resource, _, *, fields):
        if resource != EVENTS:
            return self.quotas
        event = self.errors.get(fields.partition("=")[2].partition(",")[0])
        return [event] if event and self.posts_events else []

    async def create(self, _, body, **__):
        self.stops.append(body["message"])
        body["metadata"] |= {"uid": body["metadata"]["name"], "resourceVersion": next(self.numbers)}
        for store in self.stores:
            sources.EVENTS.put(store, json.loads(json.dumps(body)))
        return json.loads(json.dumps(body))

    async def create_pod(
        self, *, owner=None, name="", image="app", cpu="0", error="", reviews=1, plain=False
    ):
        """Tries once, and returns whether the pod was created. `error` is its own; a `plain` patch passes."""
        requests, images = parse_resources({"cpu": cpu}), "" if owner else image
        fields = {"namespace": "a", "controller": owner, "images": images, "requests": requests}
        prefix, monitor, patched = f"{owner.name if owner else image}-", self.rng.choice(self.monitors), False
        for _ in range(reviews):
            pod, meta = Pod(name=name, **fields), {"name": name, "generateName": prefix}
            patched = patched or (
                not monitor.refusal("a") and await monitor.may_patch(pod, meta, release_term=not plain)
            )
        await asyncio.sleep(0.01)
        error = self.fault(self.clock.elapsed) or error
        if not error and patched and self.refuses and not plain:
            error, self.lost = self.refuses, self.lost + (not owner)
        if error:
            event = {"metadata": {"resourceVersion": "1"}, "lastTimestamp": format_time(self.clock.now())}
            self.errors[owner and owner.uid] = {**event, "message": f"Error creating: {error}"}
            return False
        self.steered, self.unsteered = self.steered + patched, self.unsteered + (not patched)
        self.last_created_at, uid = self.clock.elapsed, str(next(self.numbers))
        exclusions = "{}" if plain else '{"release": "x"}'
        fields |= {
            "annotations": {names.EXCLUSIONS: exclusions} if patched else {},
            "created_at": self.clock.now(),
        }
        for store in self.stores:
            pod = Pod(name=name or prefix + uid, uid=uid, **fields)
            asyncio.get_running_loop().call_later(self.lag, store.pods.put, pod)
        return True

    async def bare(self, at, **pod):
        await asyncio.sleep(at)
        await self.create_pod(**pod)

    async def controller(self, at, kind, pods=1, *, tries=30, **pod):
        await asyncio.sleep(at)
        name, (delay, longest) = f"owner{next(self.numbers)}", BACK_OFF[kind]
        while pods and tries:
            if await self.create_pod(owner=Ref(API_VERSION[kind], kind, name, name), **pod):
                pods -= 1
            else:
                await asyncio.sleep(delay)
                delay, tries = min(2 * delay, longest), tries - 1

    async def then(self, at, action):
        await asyncio.sleep(at)
        action()

    def play(self, *creators):
        async def tick():
            while True:
                await asyncio.sleep(1)
                for monitor in self.monitors:
                    await monitor.store_refusals()

        async def run():
            ticks = asyncio.create_task(tick())
            await asyncio.gather(*creators)
            await asyncio.sleep(5)
            ticks.cancel()

        self.clock.run(run())
        return self


@pytest.mark.parametrize("replicas", [1, 2])
@pytest.mark.parametrize(
    "failing",
    [{"cpu": "2", "error": QUOTA}, {"name": "first", "error": "exists"}, {"name": "A_b", "error": "invalid"}],
)
def test_a_quota_or_a_name_that_fails_bare_pods_costs_no_other_pod_its_steering(failing, replicas):
    n = Namespace(replicas=replicas)
    n.quotas = [{"spec": {}, "status": {"hard": {"requests.cpu": "1"}, "used": {"requests.cpu": "0"}}}]
    fail = [n.bare(at, **failing) for at in (1, 2, 21, 22, 23, 24)]
    n.play(n.bare(0, name="first"), *fail, *(n.bare(at) for at in (10, 30, 31, 32, 33)))
    assert (n.stops, n.steered, n.unsteered) == ([], 6, 0)


def test_bare_pods_that_fail_for_an_unknown_reason_cost_one_pod_its_steering():
    n = Namespace()
    n.play(*(n.bare(at, error=DENIAL) for at in (0, 1)), *(n.bare(at) for at in range(10, 15)))
    assert (n.stops, n.steered, n.unsteered) == ([], 4, 1)


def test_a_bare_pod_that_keeps_failing_beside_others_stops_nothing():
    n = Namespace()
    broken = [n.bare(at, image="unsigned", error=DENIAL) for at in range(0, 600, 3)]
    n.play(*broken, *(n.bare(at) for at in range(5, 600, 20)))
    assert not n.stops and n.unsteered <= 1


@pytest.mark.parametrize("error", [OUTAGE, DENIAL])
@pytest.mark.parametrize("length", [2, 10, 60, 300])
def test_an_outage_that_fails_every_creation_and_ends_stops_nothing(length, error):
    for seed in range(25):
        rng = random.Random(seed)
        n = Namespace(
            fault=lambda at: error * (at < length), replicas=1 + seed % 2, events=seed % 3, seed=seed
        )
        creators = [
            *(n.controller(rng.uniform(0, length), "Job") for _ in range(rng.randint(0, 3))),
            *(n.controller(rng.uniform(0, length), "ReplicaSet", 3) for _ in range(rng.randint(1, 2))),
            *(n.bare(rng.uniform(0, length + 9), image=rng.choice("abc")) for _ in range(rng.randint(0, 12))),
            *([n.then(rng.uniform(0, length + 2), n.restart)] if seed % 5 == 0 else []),
        ]
        assert not n.play(*creators).stops, seed


@pytest.mark.parametrize("kind", BACK_OFF)
@pytest.mark.parametrize(("error", "length"), [(QUOTA, 200), (LIMIT_RANGE, 200), (OUTAGE, 20)])
def test_a_controller_that_reports_another_cause_is_steered_when_that_ends(kind, error, length):
    n = Namespace(fault=lambda at: error * (at < length))
    n.play(n.controller(0, kind, 3))
    assert (n.stops, n.steered, n.unsteered) == ([], 3, 0)


@pytest.mark.parametrize("kind", BACK_OFF)
@pytest.mark.parametrize("pods", [1, 10])
@pytest.mark.parametrize("reviews", [1, 2])
def test_a_denied_controller_gets_its_pods_within_seconds_and_steering_stops(kind, pods, reviews):
    n = Namespace(refuses=NO_AFFINITY)
    n.play(n.controller(0, kind, pods, reviews=reviews))
    (stop,) = n.stops
    assert stop.endswith("no affinity") and n.unsteered == pods and n.last_created_at < 8


@pytest.mark.parametrize(("error", "events"), [(NO_AFFINITY, False), ("request is too large", True)])
def test_a_refusal_that_is_unreported_or_unfamiliar_keeps_no_pod_from_being_created(error, events):
    n = Namespace(refuses=error, events=events)
    n.play(n.controller(0, "Job", 20))
    assert n.stops and n.unsteered == 20 and n.last_created_at < 200


@pytest.mark.parametrize("every", [2, 20, 24 * 3600])
@pytest.mark.parametrize(("images", "lost"), [("a", 3), ("abcdef", 4)])
def test_a_real_refusal_costs_few_bare_pods(every, images, lost):
    n = Namespace(refuses=NO_AFFINITY)

    async def create():
        for image in itertools.islice(itertools.cycle(images), lost + 2):
            n.clock.elapsed += every
            await n.bare(0, image=image)
            await asyncio.sleep(0.1)

    assert n.play(create()).stops and n.lost == lost


@pytest.mark.parametrize("seed", range(10))
def test_two_replicas_and_a_restart_still_find_a_real_refusal(seed):
    n = Namespace(refuses=NO_AFFINITY, replicas=2, seed=seed)
    n.play(*(n.bare(at) for at in range(0, 100, 5)), n.then(7, n.restart))
    assert len(n.stops) == 1 and n.lost <= 8


def test_a_rule_that_outlasts_a_stop_costs_one_more_pod_and_one_that_has_gone_none():
    n = Namespace(refuses=NO_AFFINITY)
    n.play(*(n.bare(at) for at in range(0, 900, 10)), n.then(300, lambda: setattr(n, "refuses", "")))
    assert (len(n.stops), n.lost) == (2, 4) and n.steered > 20


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize("refuses", ["", NO_AFFINITY])
def test_jobs_that_fail_for_their_own_reasons_neither_hide_a_refusal_nor_feign_one(seed, refuses):
    rng, n = random.Random(seed), Namespace(refuses=refuses)
    error, period, every = rng.choice([DENIAL, OUTAGE, QUOTA]), rng.choice([60, 300]), rng.choice([30, 90])
    jobs = [n.controller(at, "Job", error=error, tries=10) for at in range(0, 6 * every, period)]
    first = rng.uniform(0, 29)
    n.play(*jobs, *(n.bare(first + number * every) for number in range(6)))
    assert bool(n.stops) == bool(refuses) and n.lost <= 4


def test_a_storm_of_jobs_is_steered_though_the_watch_lags():
    n = Namespace()
    n.lag = 3
    n.play(*(n.controller(number / 20, "Job") for number in range(100)))
    assert (n.stops, n.steered, n.unsteered) == ([], 100, 0)


def test_a_steered_pod_that_was_only_slow_takes_a_verdict_back():
    n = Namespace(refuses=NO_AFFINITY)
    slow = Pod(namespace="a", name="slow", uid="slow", annotations={names.EXCLUSIONS: '{"release": "x"}'})

    def appear():
        assert n.monitors[0].refusal("a")
        n.stores[0].pods.put(slow)

    n.play(*(n.bare(at) for at in (0, 1, 3, 5, 6)), n.then(7, appear))
    assert not n.stops and not n.monitors[0].refusal("a")


def test_evictions_wait_for_the_first_steered_pod_and_then_no_more():
    n = Namespace()
    (monitor,), stuck = n.monitors, Pod(namespace="a", name="stuck", uid="stuck")
    monitor.on_evicting(stuck)
    assert monitor.waited_for_replacement("a") == 0
    n.play(n.bare(0))
    monitor.on_evicting(stuck)
    assert monitor.waited_for_replacement("a") is None


def test_repeats_last_longer_up_to_a_limit():
    last, spans = None, []
    for _ in range(4):
        last = next_refusal(last, "", last.until + 5 if last else START)
        spans.append(last.until - last.since)
    assert spans == [120, 480, 1800, 1800]


@pytest.mark.parametrize(
    ("until", "lasts"),
    [
        (format_time(START + 480), 480),
        (format_time(2 * START), LONGEST_STOP),
        ("soon", FIRST_STOP),
        (None, FIRST_STOP),
    ],
)
def test_an_event_holds_as_its_annotation_says_but_only_in_its_own_namespace_and_not_for_long(until, lasts):
    store, pod = Store(), Ref("v1", "Pod", "p", "of-b")
    body = event_body(
        pod, "a", STEERING_REFUSED, next_refusal(None, "", 2 * START).message, START, warning=True
    )
    body["metadata"] |= {"uid": "e", "annotations": until and {REFUSED_UNTIL: until}}
    sources.EVENTS.put(store, body)
    assert refusal_in(store, "a", START + lasts - 1) and not refusal_in(store, "b", START)
    assert not refusal_in(store, "a", START + lasts)


def test_every_replica_learns_how_long_a_repeated_stop_lasts():
    n = Namespace(replicas=2)

    async def refuse_twice():
        for _ in range(2):
            await asyncio.sleep(FIRST_STOP + 5)
            n.monitors[0].on_refused(Pod(namespace="a", name="p", uid="p"), NO_AFFINITY)
            await n.monitors[0].store_refusals()

    n.clock.run(refuse_twice())
    refusal = n.monitors[1].refusal("a")
    assert refusal.until - refusal.since == 4 * FIRST_STOP


def test_a_rule_that_refuses_only_release_terms_is_found_beside_pods_that_pass():
    space = Namespace(refuses=NO_AFFINITY)
    passing = (space.bare(1 + 2 * number, image="web", plain=True) for number in range(20))
    space.play(*passing, *(space.bare(2 * number) for number in range(20)))
    assert len(space.stops) == 1 and space.lost <= 4
