"""Which stuck pods of Jobs are ended by a deadline, and at which moment."""

import asyncio
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from sidestep.kube.client import ApiError
from sidestep.kube.webhooks import PROBE_ANSWER, RETRY_PROBE
from sidestep.model.crds.nodehealth import Fault
from sidestep.model.crds.retry_ledger import Retry, RetryLedger, ledger_name
from sidestep.steering.controller.actions import Actions
from sidestep.steering.controller.admission import AdmissionMonitor
from sidestep.steering.controller.deadlines import Deadlines
from sidestep.steering.controller.retry_ledgers import RetryLedgers
from sidestep.steering.core import deadlines
from tests.support.scene import Scene
from tests.unit.steering.test_free_retries import Ledgers

SANDBOX = "FailedCreatePodSandBox"
IGNORES = {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget"}]}


def fail_job(operator, code):
    return {"action": "FailJob", "onExitCodes": {"operator": operator, "values": [code]}}


def stuck(job=None, event=(SANDBOX,), pod=None, **policy):
    scene = Scene(job={"limit": 0, **(job or {})}, **policy)
    scene.stuck_pod = scene.pod("n0", job_tracked=True, **(pod or {}))
    if event:
        scene.event(scene.stuck_pod, *event)
    return scene


def move(scene, **fields):
    fields = {"retry_webhook": True, **fields}
    scene.step(120, **fields)
    (eviction,) = scene.step(2, **fields).evictions
    return eviction.block.reason if eviction.block else "deadline" if eviction.free else "eviction"


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "deadline"),
        ({"job": {"limit": 6}}, "deadline"),
        ({"event": ("FailedMount", "timed out waiting for the condition")}, "JobHasNoSpareRetry"),
        ({"event": ("FailedAttachVolume", "too many disks are attached")}, "deadline"),
        ({"job": {"rules": (fail_job("In", 42),)}}, "deadline"),
        ({"job": {"rules": ({**IGNORES, "action": "FailJob"},)}}, "deadline"),
        ({"job": {"rules": (IGNORES,)}}, "eviction"),
        ({"job": {"rules": (fail_job("NotIn", 42),)}}, "JobWouldFail"),
        ({"job": {"stopped": True}}, "JobStopped"),
        ({"job": {"managed_by": "example.com/other"}}, "JobHasNoSpareRetry"),
        ({"event": (SANDBOX, "rpc error: context deadline exceeded")}, "JobHasNoSpareRetry"),
        ({"event": (), "pod": {"kubelet_reported": False}}, "JobHasNoSpareRetry"),
        ({"pod": {"has_container": True}}, "JobHasNoSpareRetry"),
        ({"pod": {"tool_group": "nextflow/align"}}, "JobHasNoSpareRetry"),
        ({"freeRetries": 0}, "JobHasNoSpareRetry"),
        ({"freeRetries": 0, "job": {"limit": 6}}, "eviction"),
        ({"eviction": {"enabled": False}}, "EvictionDisabled"),
        ({"mode": "observe"}, "Observe"),
        ({"nodes": 1}, "WouldNotMove"),
    ],
)
def test_a_deadline_is_used_only_where_it_ends_in_a_free_retry(options, expected):
    assert move(stuck(**options)) == expected


@pytest.mark.parametrize(("limit", "expected"), [(6, "eviction"), (0, "deadline")])
def test_a_job_with_retries_to_spare_does_not_wait_for_ever_for_its_kubelet_to_report(limit, expected):
    scene = stuck({"limit": limit})
    scene.step(180, retry_webhook=True)
    assert move(scene) == expected


def test_it_takes_the_webhook_a_ready_node_and_a_place_in_the_ledger():
    assert move(stuck(), retry_webhook=False) == "JobHasNoSpareRetry"
    (scene := stuck()).node("n0", ready=False)
    assert move(scene) == "JobHasNoSpareRetry"
    for own, expected in ((False, "JobHasNoSpareRetry"), (True, "deadline")):
        scene = stuck(freeRetries=1)
        retries, job = (Retry(pod_uid=scene.stuck_pod.uid if own else "other"),), scene.owner.ref
        scene.store.retry_ledgers.put(
            RetryLedger(uid="l", namespace="ns", name=ledger_name(job), job=job, retries=retries)
        )
        assert move(scene) == expected


def test_a_pod_that_has_its_deadline_is_evicted_only_if_its_kubelet_cannot_end_it():
    for limit, expected in ((6, "eviction"), (0, "JobHasNoSpareRetry")):
        scene = stuck({"limit": limit})
        annotations = deadlines.patch(scene.stuck_pod, SANDBOX, scene.now)["metadata"]["annotations"]
        scene.store.pods.put(replace(scene.stuck_pod, annotations=annotations))
        assert scene.verdicts(retry_webhook=True) == []
        assert move(scene) == expected


class Api(Ledgers):
    def __init__(self):
        super().__init__()
        self.answer, self.deadlines = PROBE_ANSWER, []

    async def request(self, method, path, body, *, params, headers):
        assert params == {"dryRun": "All"}
        if isinstance(self.answer, ApiError):
            raise self.answer
        return {"metadata": {"annotations": {RETRY_PROBE: self.answer}}}

    async def evict(self, pod, *, by_patch):
        assert self.body, "the free retry must be reserved first"
        self.deadlines.append(by_patch["spec"])
        return True


def acting(**options):
    """Returns a scene whose stuck pod is due, its API, and a function that tries to end the pod."""
    scene, api, synced = stuck(**options), Api(), asyncio.Event()
    synced.set()
    clock = SimpleNamespace(now=lambda: scene.now, monotonic=lambda: scene.now)
    runtime = SimpleNamespace(clock=clock, store=scene.store, client=api, writer=api, synced=synced)
    actions = Actions(
        runtime, admission=AdmissionMonitor(runtime), deadlines=Deadlines(runtime, RetryLedgers(runtime))
    )
    scene.step(120)
    scene.step(2)

    def act(seconds=0):
        (eviction,) = scene.step(seconds, retry_webhook=True, refused=actions.refused).evictions
        return eviction.obstacle.reason if eviction.obstacle else asyncio.run(actions.evict(eviction))

    return scene, api, act


def test_the_deadline_is_set_only_just_after_the_failure_is_reported_again():
    scene, api, act = acting()
    assert act() is False
    scene.event(scene.stuck_pod, "DNSConfigForming")
    assert act() is False
    scene.event(scene.stuck_pod, SANDBOX)
    assert act(5) is False and not api.body
    scene.event(scene.stuck_pod, SANDBOX)
    assert act(1) is True and api.deadlines == [{"activeDeadlineSeconds": 1}]


def test_a_report_from_just_before_the_pod_was_due_is_not_enough():
    scene, _, act = acting(stuckAfter="123s")
    scene.event(scene.stuck_pod, SANDBOX)
    scene.step(1)
    assert act(2) is False


def test_or_just_after_a_probe_has_failed_there():
    scene, _, act = acting()
    scene.probe("n0", passed=False)
    assert act(5) is False
    scene.probe("n0", passed=False)
    assert act(1) is True


def test_a_probe_is_not_enough_while_the_kubelet_still_reports_when_its_attempts_end():
    scene, _, act = acting()
    scene.event(scene.stuck_pod, SANDBOX)
    for seconds, expected in ((12, False), (12, True)):
        scene.step(seconds)
        scene.probe("n0", passed=False)
        assert act() is expected


def test_nor_on_a_node_where_it_fails_only_now_and_then():
    scene, _, act = acting()
    scene.probe("n0", passed=False)
    health = scene.store.node_health.named("", "n0")
    status = replace(health.status, faults=(Fault(intermittent=True),))
    scene.store.node_health.put(replace(health, status=status))
    assert act() is False


def fails(volume, error="no"):
    return "FailedMount", f'MountVolume.SetUp failed for volume "{volume}" : {error}'


@pytest.mark.parametrize(
    ("events", "expected"),
    [
        ([(fails("a"), 7)], False),
        ([(fails("a"), 8)], True),
        ([(fails("a", f"request {number}"), 1) for number in range(8)], True),
        ([(fails("a"), 5), (fails("b"), 5)], False),
        ([(("FailedAttachVolume", 'AttachVolume.Attach failed for volume "a" : full'), 8)], False),
        ([(("FailedMount", "Unable to attach or mount volumes: failed to process volumes=[a]"), 1)], True),
    ],
)
def test_a_volume_must_have_failed_so_often_that_its_next_try_is_two_minutes_off(events, expected):
    scene, _, act = acting(event=fails("a"))
    [first] = scene.store.events
    for number, ((reason, message), count) in enumerate(events):
        fields = {"reason": reason, "message": message, "count": count, "at": scene.now}
        scene.store.events.put(replace(first, uid=f"e{number}", name=f"e{number}", **fields))
    scene.probe("n0", passed=False)
    assert act(1) is expected


@pytest.mark.parametrize("answer", ["asked", ApiError(403, "exceeded quota: terminating")])
def test_if_the_dry_run_fails_the_rules_for_an_eviction_apply(answer):
    scene, api, act = acting()
    api.answer = answer
    scene.event(scene.stuck_pod, SANDBOX)
    assert (act(), act(), api.body, api.deadlines) == (False, "JobHasNoSpareRetry", None, [])
