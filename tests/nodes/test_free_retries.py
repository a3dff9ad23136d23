"""Free retries on real kubelets, under NodeRestriction. Logs show how often each program has run."""

import time

import pytest

from sidestep.model.pods.pod import parse_pod
from sidestep.steering.core import deadlines
from tests.nodes.workloads import runs, set_policy
from tests.support import build
from tests.support.health import prefers
from tests.support.jobs import FREE, outcome
from tests.support.kube import consistently, eventually


def pytest_generate_tests(metafunc):
    if "failures" in metafunc.fixturenames:
        metafunc.parametrize("failures", [5, 9] if metafunc.config.option.long else [5])


@pytest.fixture
def jobs(cluster, kube):
    kube.annotate("Namespace", kube.namespace, build.STEER)
    set_policy(kube, stuckAfter="5s")
    yield Jobs(cluster, kube)
    for pod in kube.pods():
        print(pod["metadata"]["name"], pod["metadata"].get("annotations"), pod["status"] | {"conditions": ()})


class Jobs:
    def __init__(self, cluster, kube):
        self._cluster, self._kube = cluster, kube

    def create(self, name, node, then="true", annotations=None, **spec):
        """A Job with no retry, whose pods go to the node for as long as they may."""
        mounts = [{"name": v["name"], "mountPath": f"/{v['name']}"} for v in spec.get("volumes", ())]
        spec |= runs(f"echo working; {then}", volumeMounts=mounts)
        spec["affinity"] = prefers("kubernetes.io/hostname", node)
        self._kube.create(build.job(name, annotations, job_spec={"backoffLimit": 0}, **spec))

    def runs(self, name):
        return self._cluster.container_logs(self._kube.namespace, f"{name}-?????").count("working")

    def end(self, name):
        """Waits for the Job's end. Returns that, its failures, its runs, and why each failed pod was free."""
        eventually(lambda: outcome(self._kube.get("Job", name))[0], 90)
        failed = self._kube.pods(name, "Failed")
        free = [pod["metadata"].get("annotations", {}).get(FREE) for pod in failed]
        return *outcome(self._kube.get("Job", name)), self.runs(name), free

    def events(self, name):
        found = self._kube.list("Event", fieldSelector="involvedObject.kind=Pod")
        return {event["reason"] for event in found if event["involvedObject"]["name"][:-6] == name}


def test_pods_that_never_started_are_free_and_none_that_did_runs_twice(cluster, kube, jobs):
    n3, n4 = cluster.nodes["n3"], cluster.nodes["n4"]
    kube.create(build.policy("patient", stuckAfter="1h"))
    kube.patch("Node", "n3", {"metadata": {"labels": {"was": "here"}}})
    n4.break_("ips")
    racers = [f"races{number}" for number in range(3)]
    for name in racers:
        jobs.create(name, "n4", "sleep 2", {"sidestep.dev/policy": "patient"})
    jobs.create("stuck", "n4")
    jobs.create("rejected", "n3", securityContext=n3.rejected)
    jobs.create("exits", "n3", "exit 1")
    jobs.create("interrupted", "n3", "sleep 600", nodeSelector={"was": "here"})

    assert jobs.end("rejected") == ("Complete", 0, 1, ["SysctlForbidden"])
    assert jobs.end("exits") == ("Failed", 1, 1, [None])
    assert jobs.end("stuck") == ("Complete", 0, 1, ["FailedCreatePodSandBox"])
    # A kubelet that restarts rejects a running pod whose node no longer matches, with no container statuses.
    eventually(lambda: jobs.runs("interrupted"))
    kube.patch("Node", "n3", {"metadata": {"labels": {"was": None}}})
    n3.restart_kubelet()
    assert jobs.end("interrupted")[:2] == ("Failed", 1)
    assert [pod["status"]["reason"] for pod in kube.pods("interrupted")] == ["NodeAffinity"]

    # The operator avoids the worst moment for a deadline, so the test sets it: just as the container starts.
    waiting = {name: parse_pod(kube.pods(name)[0]) for name in racers}
    assert {pod.node for pod in waiting.values()} == {"n4"}
    n4.mend()

    def all_ended():
        for name in [name for name in waiting if "Pulled" in jobs.events(name)]:
            patch = deadlines.patch(pod := waiting.pop(name), "FailedCreatePodSandBox", time.time())
            del patch["metadata"]["resourceVersion"]
            kube.patch("Pod", pod.name, patch)
        return not waiting

    eventually(all_ended)
    assert all(jobs.end(name)[2] <= 1 for name in racers)


def test_a_frozen_runtime_and_a_read_only_disk_cost_no_job(cluster, kube, jobs):
    n3, n4 = cluster.nodes["n3"], cluster.nodes["n4"]
    n3.break_("frozen")
    n4.break_("read-only")
    jobs.create("frozen", "n3")
    jobs.create("read-only", "n4")
    # This kubelet takes note of the deadline, and cannot finish until it can write again.
    eventually(lambda: any(pod["status"].get("observedGeneration") == 2 for pod in kube.pods("read-only")))

    # The kubelet would start the pod before it saw a deadline, so the pod waits, as it does without Sidestep.
    # A probe there ends in 10 s, unless the freeze has caught one whose sandbox was being made.
    eventually(lambda: kube.get("NodeHealth", "n3"))
    consistently(lambda: "activeDeadlineSeconds" not in kube.pods("frozen")[0]["spec"], 15)
    n3.mend()
    n4.mend()
    assert jobs.end("frozen") == ("Complete", 0, 1, [])
    assert jobs.end("read-only") in [("Complete", 0, 1, [reason]) for reason in ("Failed", "FailedMount")]


def test_a_volume_that_recovers_just_after_a_failure_costs_no_job(cluster, kube, jobs, failures):
    """It is tried again 8 s after its fifth failure, while the kubelet waits and would see no deadline.

    After the ninth, which takes two minutes and so `--long`, the kubelet stops waiting first.
    """
    free = ["FailedMount"] * (failures == 9)
    folder = f"/var/lib/kubelet/{kube.namespace}"
    for name in ("n1", "n2", "n4"):
        cluster.nodes[name].run("mkdir", folder)
    set_policy(kube, stuckAfter="1s")
    volume = {"name": "data", "hostPath": {"path": folder, "type": "Directory"}}
    jobs.create("job", "n3", "sleep 3", volumes=[volume])

    def failed_enough():
        return any(event["count"] >= failures for event in kube.events("FailedMount"))

    eventually(failed_enough, 180)
    if free:
        eventually(lambda: any("activeDeadlineSeconds" in pod["spec"] for pod in kube.pods("job")))
    cluster.nodes["n3"].run("mkdir", folder)
    assert jobs.end("job") == ("Complete", 0, 1, free)


def test_a_container_that_the_runtime_cannot_start_is_free(cluster, kube, jobs):
    cluster.nodes["n3"].break_("runc")
    jobs.create("job", "n3")
    assert jobs.end("job") == ("Complete", 0, 1, ["StartError"])
