"""Pod events that bypass kopf, mixed with those that do not, through the real kopf on a fake server."""

import asyncio
import gc
import json
import random
from types import SimpleNamespace

import kopf
import pytest

from sidestep.app import handlers
from sidestep.kube import sources
from sidestep.kube.client import connect
from sidestep.model.pods.pod import parse_pod, without_field_managers
from sidestep.model.store.store import Store
from sidestep.runtime import feed
from sidestep.runtime.manager import Runtime
from sidestep.runtime.options import Options
from sidestep.runtime.watches import Watches
from tests.support.fake_api import fake_api, item, listing, stream

PODS = "/api/v1/pods"


def pod(name, version, phase="Running", uid=None):
    body = item(name, version)
    body["metadata"]["uid"] = uid or name
    return {**body, "spec": {"nodeName": "n0"}, "status": {"phase": phase}}


def memos():
    gc.collect()
    return sum(isinstance(thing, kopf.Memo) for thing in gc.get_objects())


@pytest.fixture
def follow(tmp_path, monkeypatch):
    """Plays the script until the pod `last` is stored, and returns what the Store and the handler saw."""
    seen = SimpleNamespace(stored=[], handled=[], turns=[])
    handler = handlers.on_pod_event

    async def recording(**arguments):
        before = len(seen.stored)
        await handler(**arguments)
        seen.handled.append(seen.stored[before:])

    monkeypatch.setattr(handlers, "on_pod_event", recording)

    async def run(api):
        async with connect(api.kubeconfig) as client:
            store = Store()
            store.pods.listen(lambda old, new: seen.stored.append(new or old.uid))
            runtime = Runtime(
                options=Options(),
                client=client,
                store=store,
                lease=SimpleNamespace(identity="test"),
                owners=None,
                writer=None,
                sources=[sources.PODS],
            )
            watches = Watches(runtime, subscribe=handlers.subscribe)
            task = asyncio.create_task(watches.run(started=lambda: None))
            try:
                async with asyncio.timeout(30):
                    while not runtime.synced.is_set():
                        await asyncio.sleep(0.01)
                    while not store.pods.named("ml", "last"):
                        assert not watches.failure.done(), watches.failure.result()
                        seen.turns.append(len(seen.stored))
                        await asyncio.sleep(0)
                await asyncio.sleep(0.2)  # kopf's idle workers still hold their last event.
                seen.memos = memos()
            finally:
                while task.cancel():
                    await asyncio.wait([task], timeout=2)

    def play(*script):
        with fake_api(tmp_path) as api:
            api.script[PODS] += script
            asyncio.run(run(api))
            seen.since = [query["resourceVersion"] for query in api.requests[PODS] if "watch" in query]
        return seen

    return play


def test_the_handler_is_called_only_for_a_read_that_may_need_a_decision(follow):
    reads = [("ADDED", pod("a", 2)), ("MODIFIED", pod("a", 3, "Failed")), ("ADDED", pod("last", 4))]
    seen = follow(listing(1), *(stream(event, then="end") for event in reads[:2]), stream(reads[2]))
    assert [[record.version for record in call] for call in seen.handled] == [[3]]
    assert [record.version for record in seen.stored] == [2, 3, 4]
    assert seen.since == ["1", "2", "3"]


def test_one_call_of_the_handler_stores_many_failures(follow):
    events = [("ADDED", pod(f"p{number}", number, "Failed")) for number in range(2, 1500)]
    seen = follow(listing(1), stream(*events, ("ADDED", pod("last", 1500, "Failed"))))
    assert [record for call in seen.handled for record in call] == seen.stored
    assert len(seen.handled) < len(seen.stored) / 2


def test_events_are_stored_in_order_even_if_kopf_never_calls_the_handler(follow, monkeypatch):
    async def never(**_):
        pass

    monkeypatch.setattr(handlers, "on_pod_event", never)
    monkeypatch.setattr(feed, "_HANDLED_WITHIN", 0.05)
    failure = stream(("ADDED", pod("a", 2, "Failed")), then="end")
    seen = follow(listing(1), failure, stream(("ADDED", pod("last", 3))))
    assert [record.version for record in seen.stored] == [2, 3]


def test_a_line_that_is_no_event_is_skipped(follow):
    seen = follow(listing(1), stream(("ADDED", {"metadata": None}), ("ADDED", 7), ("ADDED", pod("last", 3))))
    assert [record.name for record in seen.stored] == ["last"]


def test_every_state_of_one_name_is_stored_in_order_whichever_way_it_comes(follow):
    rng, events, lives = random.Random(1), [], dict.fromkeys("abc", 0)
    expected = {name: [] for name in lives}
    for version in range(2, 400):
        name, kind = rng.choice("abc"), rng.choice(["MODIFIED", "MODIFIED", "DELETED"])
        uid = f"{name}{lives[name]}"
        events.append((kind, pod(name, version, rng.choice(["Running", "Failed"]), uid)))
        expected[name] += [version, uid] if kind == "DELETED" else [version]
        lives[name] += kind == "DELETED"
    seen = follow(listing(1), stream(*events, ("ADDED", pod("last", 400))))
    found = {name: [] for name in (*lives, "last")}
    for change in seen.stored:
        removed = isinstance(change, str)
        found[change[0] if removed else change.name].append(change if removed else change.version)
    assert found == {**expected, "last": [400]}


@pytest.mark.parametrize("ending", ["end", "cut"])
def test_a_watch_resumes_after_the_last_event_although_kopf_never_saw_it(follow, ending):
    events = [("ADDED", pod("a", 2, "Failed")), *(("MODIFIED", pod("b", n)) for n in range(3, 200))]
    seen = follow(listing(1), stream(*events, then=ending), stream(("ADDED", pod("last", 200))))
    # A cut discards whatever had not been read yet.
    newest = max((record.version for record in seen.stored if record.name != "last"), default=1)
    assert seen.since == ["1", str(newest)]
    assert ending == "cut" or newest == 199


def test_kopf_keeps_nothing_for_each_pod(follow):
    def script(count):
        names = [f"p{number}" for number in range(count)]
        failed = [("ADDED", pod(name, 10 + n, "Failed")) for n, name in enumerate(names)]
        deleted = [("DELETED", pod(name, 100 + n)) for n, name in enumerate(names[::2])]
        gap = stream(*failed, *deleted, ("ERROR", {"code": 410}))
        return listing(1), gap, listing(200), stream(then="end"), stream(("ADDED", pod("last", 201)))

    without = follow(*script(1)).memos
    seen = follow(*script(40))
    assert seen.memos == without
    assert seen.since == ["1", "200", "200"]


@pytest.mark.parametrize("phase", ["Running", "Failed"])
def test_a_flood_is_taken_a_few_events_at_a_time(follow, phase):
    events = [("ADDED", pod(f"p{number}", number, phase)) for number in range(2, 1500)]
    seen = follow(listing(1), stream(*events, ("ADDED", pod("last", 1500))))
    assert len(seen.stored) == 1499
    assert max(after - before for before, after in zip(seen.turns, seen.turns[1:], strict=False)) <= 100


def waiting(reason, key="containerStatuses"):
    return {key: [{"state": {"waiting": {"reason": reason}}}]}


@pytest.mark.parametrize(
    ("spec", "status", "routine"),
    [
        ({}, {"phase": "Pending"}, True),
        ({"schedulingGates": [{"name": "any"}]}, {}, False),
        ({"nodeName": "n0", "resourceClaims": [{"name": "gpu"}]}, {}, False),
        ({"nodeName": "n0"}, waiting("ContainerCreating"), True),
        ({"nodeName": "n0"}, waiting("ErrImagePull", "initContainerStatuses"), False),
        ({"nodeName": "n0"}, {"containerStatuses": [{"state": {"terminated": {"exitCode": 0}}}]}, True),
        ({"nodeName": "n0"}, {"containerStatuses": [{"state": {"terminated": {"exitCode": 1}}}]}, False),
    ],
)
def test_what_counts_as_routine(spec, status, routine):
    assert handlers.is_routine({"metadata": {}, "spec": spec, "status": status}) is routine


def test_a_pod_whose_containers_were_stopped_for_its_deletion_is_routine():
    stopped = pod("a", 1, "Failed")
    stopped["status"]["containerStatuses"] = [{"state": {"terminated": {"exitCode": 143}}}]
    assert not handlers.is_routine(stopped)
    stopped["metadata"]["deletionTimestamp"] = "2026-01-01T00:00:00Z"
    assert handlers.is_routine(stopped)


@pytest.mark.parametrize("field", ["f:containers", "f:nodeName"])
def test_cutting_the_field_managers_changes_neither_the_record_nor_any_other_field(field):
    body = pod("a", 1)
    body["metadata"]["annotations"] = {"managedFields": ',"managedFields":[{}]},"spec":{'}
    body["metadata"]["managedFields"] = [{"manager": "a", "fieldsV1": {"f:spec": {field: {}}}}]
    cut = json.loads(without_field_managers(json.dumps(body, separators=(",", ":")).encode()))
    assert parse_pod(cut) == parse_pod(body)
    if field != "f:nodeName":
        del body["metadata"]["managedFields"]
    assert cut == body


def test_parse_pod_reads_nothing_of_the_field_managers_but_who_set_the_node_name():
    """If this fails, `without_field_managers` has to keep what is now read too."""
    read = set()

    class Watched(dict):
        def get(self, key, default=None):
            return self[key]

        def __getitem__(self, key):
            read.add(key)
            return Watched(any=1)

        def __contains__(self, key):
            read.add(key)
            return False

    body = pod("a", 1)
    body["metadata"]["managedFields"] = [Watched(any=1)]
    parse_pod(body)
    assert read == {"fieldsV1", "f:spec", "f:nodeName"}


def test_an_unschedulable_pod_is_routine_unless_it_has_our_exclusions():
    waits = {
        "metadata": {},
        "spec": {},
        "status": {"conditions": [{"type": "PodScheduled", "status": "False"}]},
    }
    assert handlers.is_routine(waits)
    waits["metadata"]["annotations"] = {"sidestep.dev/exclusions": '{"required":["n0"]}'}
    assert not handlers.is_routine(waits)
