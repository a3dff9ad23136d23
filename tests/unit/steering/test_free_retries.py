"""The webhook on pods/status, given the writes of real kubelets and of those that only look like them."""

import asyncio
import copy
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from sidestep.kube.client import ApiError
from sidestep.model.base import names
from sidestep.model.base.record import Ref
from sidestep.model.base.times import format_time
from sidestep.model.crds.detour import Trial
from sidestep.model.crds.nodehealth import Basis, NodeHealth, Scope, State, Status
from sidestep.model.crds.retry_ledger import Retry, RetryLedger, RetryState
from sidestep.model.pods.owner import parse_owner
from sidestep.steering.controller.retry_ledgers import RetryLedgers
from sidestep.steering.controller.retry_webhook import RetryWebhook
from sidestep.steering.core.cache import DetourCache
from tests.support.scene import Scene

WAITING = {"waiting": {"reason": "ContainerCreating"}}
LOST = {"terminated": {"exitCode": 137, "reason": "ContainerStatusUnknown", "startedAt": None}}
EXITED = {"terminated": {"exitCode": 1, "reason": "Error", "startedAt": "2027-01-15T08:00:00Z"}}
NOT_STARTED = {"terminated": {"exitCode": 128, "reason": "StartError", "message": "runc create failed"}}
TIMED_OUT = {"terminated": {**NOT_STARTED["terminated"], "message": "context deadline exceeded"}}
ID = {"containerID": "containerd://1"}
RERUN = {names.RERUN: "true"}


def container(state, name="app", **more):
    return {"name": name, "state": state, "restartCount": 0, "lastState": {}, **more}


def status(phase, *containers, **more):
    return {
        "phase": phase,
        "startTime": "2027-01-15T08:00:00Z",
        "containerStatuses": list(containers),
        **more,
    }


NEW = {"phase": "Pending"}
STUCK = status("Pending", container(WAITING))
REJECTED = status("Failed", reason="OutOfcpu", message="Pod was rejected: Node didn't have enough resource")
EXPIRED = status("Failed", container(LOST), reason="DeadlineExceeded")
PRESSURE = {"reason": "Evicted", "message": "The node was low on resource: memory."}
CRASHED = status("Failed", container(EXITED, **ID))


class Ledgers:
    """Stores RetryLedgers as the API server does, for all replicas."""

    def __init__(self):
        self.body, self.errors = None, []

    async def create(self, resource, body, **_):
        await asyncio.sleep(0)
        if self.errors or self.body:
            raise self.errors.pop(0) if self.errors else ApiError(409, "exists")
        self.body = copy.deepcopy(body)
        return self._stored()

    async def patch(self, resource, namespace, name, patch, **_):
        await asyncio.sleep(0)
        if self.errors:
            raise self.errors.pop(0)
        self.body["status"]["retries"] += [operation["value"] for operation in patch]
        return self._stored()

    def _stored(self):
        self.body["metadata"] |= {
            "uid": "ledger",
            "resourceVersion": str(len(self.body["status"]["retries"])),
        }
        return copy.deepcopy(self.body)


class Replica(Scene):
    def __init__(self, api=None, *, spec=None, annotations=None, labels=None, mode="enforce", **policy):
        super().__init__(job={}, **policy)
        meta = {"annotations": {names.STEERING: mode, **(annotations or {})}, "labels": labels}
        self.owner = parse_owner(
            self.owner.ref, {"metadata": meta, "spec": {"backoffLimit": 0, **(spec or {})}}
        )
        self.api = api or Ledgers()
        clock = SimpleNamespace(now=lambda: self.now, monotonic=lambda: self.now, sleep=self._sleep)
        owners = SimpleNamespace(chain=self._chain)
        runtime = SimpleNamespace(clock=clock, store=self.store, writer=self.api, owners=owners)
        self.cache = DetourCache(self.store, clock.now)
        self.webhook = RetryWebhook(runtime, self.cache, RetryLedgers(runtime))

    async def _sleep(self, seconds):
        self.now += seconds

    async def _chain(self, *_, **__):
        return (self.owner,)

    def request(self, old=NEW, new=REJECTED, *, uid=None, node="n0", user=None, spec=None, **meta):
        owner = {"apiVersion": "batch/v1", "kind": "Job", "name": "web", "uid": "web-uid", "controller": True}
        meta = {
            "name": "web-1",
            "namespace": "ns",
            "uid": uid or self.uid(),
            "creationTimestamp": format_time(self.now),
            "ownerReferences": [owner],
            "finalizers": ["example.com/other", names.JOB_FINALIZER],
            **meta,
        }
        spec = {"nodeName": node, "restartPolicy": "Never", "containers": [{"name": "app"}], **(spec or {})}
        return {
            "subResource": "status",
            "userInfo": {"username": user or f"system:node:{node}"},
            "oldObject": {"metadata": meta, "spec": spec, "status": old},
            "object": {"metadata": meta, "spec": spec, "status": new},
        }

    async def answer(self, request):
        """Gives "free", the reason for the charge, or "" if the write is left as it is."""
        values = {op["path"]: op["value"] for op in (await self.webhook.review(request)).patch}
        annotations = values.get("/metadata/annotations", {})
        assert (names.FREE_RETRY in annotations) == ("/metadata/finalizers" in values)
        if names.FREE_RETRY in annotations:
            assert values["/metadata/finalizers"] == ["example.com/other"]
            return "free"
        return annotations.get(names.CHARGED, "")

    def fail(self, *arguments, **options):
        return asyncio.run(self.answer(self.request(*arguments, **options)))

    def convict(self, **fields):
        found = Status(state=State.QUARANTINED, since=self.now, reason="DNSFails", **fields)
        self.store.node_health.put(NodeHealth(name="n0", uid="health", status=found))

    @property
    def states(self):
        return [retry.state for ledger in self.store.retry_ledgers for retry in ledger.retries]


OURS = {"uid": "u", "annotations": {names.ENDING: "u 2027-01-15T08:00:00Z FailedMount"}}
TWO = {"spec": {"containers": [{"name": "app"}, {"name": "other"}]}}
INIT = {"spec": {"initContainers": [{"name": "init"}]}}
START_ERROR = status("Failed", container(NOT_STARTED, **ID))


@pytest.mark.parametrize(
    ("old", "new", "options"),
    [
        (NEW, REJECTED, {}),
        (NEW, REJECTED, {"spec": {"restartPolicy": "OnFailure"}}),
        (STUCK, EXPIRED, OURS),
        (STUCK, status("Failed", container(LOST), **PRESSURE), {}),
        (STUCK, START_ERROR, {}),
        # A kubelet holds the final phase back until it has stopped the sandbox.
        (START_ERROR | NEW, START_ERROR, {}),
        (STUCK, status("Failed", container(NOT_STARTED, **ID), container(WAITING, "other")), TWO),
    ],
)
def test_a_pod_that_its_kubelet_never_started_is_free(old, new, options):
    assert Replica().fail(old, new, **options) == "free"


@pytest.mark.parametrize(
    ("old", "new", "options"),
    [
        pytest.param(STUCK, CRASHED, {}, id="exits at once"),
        pytest.param(
            status("Running", container({"running": {}}, **ID)), REJECTED, {}, id="restarted kubelet"
        ),
        pytest.param(STUCK, REJECTED, {}, id="restarted kubelet, start not yet reported"),
        pytest.param(NEW, REJECTED, {"creationTimestamp": "2027-01-15T07:58:00Z"}, id="long silence"),
        pytest.param(STUCK, status("Failed", **PRESSURE), {}, id="no container statuses"),
        pytest.param(NEW, status("Failed", reason="ProviderFailed"), {}, id="virtual node"),
        pytest.param(NEW, REJECTED, {"user": "system:node:n1"}, id="another node"),
        pytest.param(NEW, REJECTED, {"user": "system:kube-controller-manager"}, id="garbage collector"),
        pytest.param(NEW, REJECTED, {"deletionTimestamp": "2027-01-15T08:00:00Z"}, id="deleted"),
        pytest.param(REJECTED, REJECTED, {}, id="failed already"),
        pytest.param(STUCK, EXPIRED, {}, id="its own deadline"),
        pytest.param(STUCK, EXPIRED, OURS | {"uid": "another"}, id="our annotation, copied"),
        pytest.param(
            STUCK, EXPIRED | status("Failed", container(LOST, **ID)), OURS, id="started at the deadline"
        ),
        pytest.param(status("Pending", container(WAITING, **ID)), EXPIRED, OURS, id="created before it"),
        pytest.param(STUCK, EXPIRED | status("Failed", container(LOST, restartCount=1)), OURS, id="restart"),
        pytest.param(
            STUCK, EXPIRED | status("Failed", container(LOST, lastState=LOST)), OURS, id="last state"
        ),
        pytest.param(
            STUCK,
            EXPIRED | {"initContainerStatuses": [container(EXITED, "init", **ID)]},
            OURS | INIT,
            id="init",
        ),
        pytest.param(STUCK, EXPIRED, OURS | INIT, id="init container not reported"),
        pytest.param(STUCK, START_ERROR, {"spec": {"restartPolicy": "OnFailure"}}, id="may have restarted"),
        pytest.param(STUCK, status("Failed", container(TIMED_OUT, **ID)), {}, id="the start timed out"),
        pytest.param(
            status("Pending", container(WAITING, containerID="0")), START_ERROR, {}, id="second attempt"
        ),
        pytest.param(
            STUCK,
            status("Failed", container(NOT_STARTED, **ID), container(EXITED, "other", **ID)),
            TWO,
            id="two",
        ),
        pytest.param(
            NEW, REJECTED, {"annotations": {"batch.kubernetes.io/job-index-failure-count": "1"}}, id="index"
        ),
        pytest.param(NEW, REJECTED, {"annotations": {"large": "x" * (256 * 1024 - 10)}}, id="no room"),
    ],
)
def test_when_in_doubt_the_job_is_charged(old, new, options):
    assert Replica().fail(old, new, **options) != "free"


CONTAINERS = st.builds(
    lambda state, more: container(state, **more),
    st.sampled_from([WAITING, LOST, EXITED, NOT_STARTED, {"running": {}}, {}]),
    st.sampled_from([{}, ID, {"restartCount": 1}, {"lastState": EXITED}, {"lastState": NOT_STARTED}]),
)


@given(
    CONTAINERS,
    CONTAINERS,
    st.sampled_from(["Pending", "Running", "Unknown"]),
    st.sampled_from([EXPIRED, REJECTED, PRESSURE, {}]),
)
def test_no_trace_of_a_run_ever_goes_with_a_free_retry(before, after, phase, cause):
    if Replica().fail(status(phase, before), cause | status("Failed", after), **OURS) == "free":
        assert phase == "Pending"
        for seen in (before, after):
            assert seen["state"] not in (EXITED, {"running": {}})
            assert not (seen["restartCount"] or seen["lastState"])
            assert "containerID" not in seen or after["state"] == NOT_STARTED


def on_exit(action, operator, *values):
    return {
        "podFailurePolicy": {
            "rules": [{"action": action, "onExitCodes": {"operator": operator, "values": values}}]
        }
    }


@pytest.mark.parametrize(
    ("job", "said"),
    [
        ({"freeRetries": 0}, "sets freeRetries to 0"),
        ({"spec": {"managedBy": "kueue.x-k8s.io/multikueue"}}, "managed by kueue"),
        ({"spec": {"managedBy": "kubernetes.io/job-controller"}}, "free"),
        ({"spec": on_exit("FailJob", "In", 128)}, "a FailJob rule"),
        ({"spec": on_exit("FailJob", "In", 42)}, "free"),
        ({"spec": on_exit("FailIndex", "NotIn", 42)}, "free"),
        ({"spec": on_exit("Ignore", "In", 128)}, "ignores this failure"),
        ({"rules": [{"name": "mine", "verdict": "Ignore", "match": {"exitCodes": [128]}}]}, "nothing about"),
        ({"labels": {"prefect.io/flow-name": "etl"}}, "prefect may follow the pod"),
        ({"labels": {"prefect.io/flow-name": "etl"}, "annotations": RERUN}, "free"),
    ],
)
def test_the_job_and_its_policy_can_rule_it_out(job, said):
    assert said in Replica(**job).fail(STUCK, START_ERROR)


def dagster(component):
    return {"dagster/job": "etl", "app.kubernetes.io/component": component}


@pytest.mark.parametrize(
    ("labels", "restart", "free"),
    [
        (dagster("run_worker"), "Never", True),
        (dagster("step_worker"), "Never", True),
        (dagster("k8s_job_op"), "OnFailure", True),
        (dagster("k8s_job_op"), "Never", False),
        ({"dag_id": "d", "task_id": "t", "kubernetes_pod_operator": "True"}, "Never", False),
        ({"nextflow.io/processName": "align"}, "Never", False),
        ({"kueue.x-k8s.io/queue-name": "gpu", "jobset.sigs.k8s.io/jobset-name": "train"}, "Never", True),
    ],
)
def test_a_tool_that_follows_the_pod_gets_none(labels, restart, free):
    assert (Replica().fail(labels=labels, spec={"restartPolicy": restart}) == "free") == free


@pytest.mark.parametrize(
    ("annotations", "quarantine", "new", "free"),
    [
        (RERUN, {}, CRASHED, True),
        (RERUN, {"scope": Scope(pod_network=True)}, CRASHED, True),
        ({}, {}, CRASHED, False),
        ({names.RERUN: "false"}, {}, CRASHED, False),
        (RERUN, None, CRASHED, False),
        (RERUN, {"scope": Scope(resources=("nvidia.com/gpu",))}, CRASHED, False),
        (RERUN, {"basis": Basis.PODS}, CRASHED, False),
        (RERUN, {}, CRASHED | {"reason": "DeadlineExceeded"}, False),
    ],
)
def test_after_a_start_it_takes_consent_and_a_probes_quarantine(annotations, quarantine, new, free):
    replica = Replica(annotations=annotations)
    if quarantine is not None:
        replica.convict(**quarantine)
    assert (replica.fail(status("Running", container({"running": {}}, **ID)), new) == "free") == free


@settings(max_examples=25)
@given(st.lists(st.integers(0, 1), min_size=1, max_size=12), st.integers(1, 3))
def test_replicas_that_see_nothing_of_each_other_keep_to_the_cap(asked, parallelism):
    api = Ledgers()
    replicas = [Replica(api, spec={"parallelism": parallelism}) for _ in range(2)]

    async def at_once():
        calls = (replicas[n].answer(replicas[n].request(uid=f"pod-{i}")) for i, n in enumerate(asked))
        return await asyncio.gather(*calls)

    assert asyncio.run(at_once()).count("free") == min(len(asked), 3 * parallelism)


def test_a_repeated_write_takes_one_place_and_is_left_alone_once_it_seems_to_be_refused():
    replica = Replica(freeRetries=1)
    assert [replica.fail(uid="a"), replica.fail(uid="a")] == ["free", "free"]
    assert replica.fail(uid="b") == "its one free retry is used up"
    assert replica.states == [RetryState.RESERVED, RetryState.CHARGED]
    replica.now += 10
    assert replica.fail(uid="a") == ""


def test_a_pod_that_we_ended_keeps_its_free_retry_through_a_passing_error():
    replica, verdicts = Replica(), []
    for _ in range(6):
        verdicts.append(replica.fail(STUCK, EXPIRED, **OURS))
        replica.now += 10
    assert verdicts == ["free"] * 5 + [""]


@pytest.mark.parametrize(
    "message",
    [
        'failed to update container "x" state: no space left on device',
        "failed to start containerd task: closed",
    ],
)
def test_a_start_error_that_may_come_after_the_programs_start_is_charged(message):
    ended = {"terminated": {**NOT_STARTED["terminated"], "message": message}}
    assert Replica().fail(STUCK, START_ERROR) == "free"
    assert "may have started" in Replica().fail(STUCK, status("Failed", container(ended, **ID)))


@pytest.mark.parametrize(
    ("error", "wait"),
    [
        (ApiError(429, "throttled", retry_after=1), 1),
        (ApiError(0, "reset"), 0.1),
        (ApiError(504, "etcd"), 0.1),
    ],
)
def test_a_passing_error_of_the_api_server_fails_no_job(error, wait):
    replica = Replica()
    replica.api.errors, began = [error], replica.now
    assert (replica.fail(), replica.states) == ("free", [RetryState.RESERVED])
    assert replica.now - began == pytest.approx(wait, abs=0.01)


def test_a_review_that_runs_out_of_time_does_not_take_the_others_entries_with_it():
    replica = Replica(spec={"parallelism": 3})

    async def at_once():
        first, second, third = (asyncio.create_task(replica.answer(replica.request())) for _ in range(3))
        await first
        second.cancel()  # It has just begun the write that it shares with the third.
        return await third

    assert asyncio.run(at_once()) == "free"


@pytest.mark.parametrize("errors", [[ApiError(503, "unavailable")] * 3, [ApiError(403, "forbidden")]])
def test_without_a_stored_count_there_is_no_free_retry(errors):
    replica = Replica()
    replica.api.errors = list(errors)
    with pytest.raises(ApiError):  # The server then admits the write unchanged.
        replica.fail()


def test_a_dry_run_changes_and_counts_nothing():
    replica = Replica()
    assert asyncio.run(replica.answer(replica.request() | {"dryRun": True})) == ""
    assert not replica.states


def test_a_fault_of_the_workloads_own_is_charged():
    replica = Replica()
    replica.cache.draft(replace(replica.detour, trials=(Trial(revision="web-uid", failed_again_on="n1"),)))
    assert "the fault is its own" in replica.fail(STUCK, START_ERROR)


def test_observe_only_notes_a_job_that_a_node_has_failed():
    replica = Replica(mode="observe")
    assert (replica.fail(STUCK, START_ERROR), replica.states) == ("", [])
    assert (replica.fail(), replica.fail(), replica.states) == ("", "", [RetryState.OBSERVED])
    tolerant = Replica(mode="observe", spec={"backoffLimit": 1})
    assert (tolerant.fail(), tolerant.states) == ("", [])


def test_a_pause_does_not_charge_for_a_deadline_that_is_already_set():
    replica = Replica()
    replica.store.paused_until = replica.now + 60
    assert (replica.fail(), replica.fail(STUCK, EXPIRED, **OURS)) == ("", "free")


def test_the_ledger_alone_keeps_the_next_pod_off_every_node_that_took_a_free_retry():
    replica = Replica()
    for node in ("n0", "n1", "n2"):
        replica.fail(node=node)
    assert set(replica.avoidance().required) == {"n0", "n1", "n2"}
    replica.now += 61
    assert not replica.avoidance().required


def other_job(replica, node, *, namespace="ns", ago=0, state=RetryState.USED):
    retry, name = Retry(pod_uid=node, node=node, at=replica.now - ago, state=state), f"failed-on-{node}"
    job = Ref("batch/v1", "Job", name, name)
    ledger = RetryLedger(namespace=namespace, name=name, uid=name, job=job, retries=(retry,))
    replica.store.retry_ledgers.put(ledger)


def test_after_a_free_retry_a_job_prefers_to_avoid_where_others_have_just_had_one():
    replica = Replica()
    other_job(replica, "n1")
    assert not replica.avoidance().doubted
    replica.fail(node="n0")
    assert (replica.avoidance().required, replica.avoidance().doubted) == (("n0",), ("n1",))


@pytest.mark.parametrize("other", [{"namespace": "tenant"}, {"ago": 61}, {"state": RetryState.OBSERVED}])
def test_only_recent_free_retries_in_its_own_namespace_steer_another_job(other):
    replica = Replica()
    other_job(replica, "n1", **other)
    replica.fail(node="n0")
    assert not replica.avoidance().doubted
