"""The idle operator, with 10,000 finished one-pod Jobs lying around."""

from benchmarks import seed
from benchmarks.rig import Row, idle_share, rig, stop
from sidestep.lab.faults import RUN_FOR
from tests.support import build
from tests.support.kube import eventually
from tests.support.world import metric

JOBS = 10_000
# Watches are reopened once a minute, and sending the Jobs again then would count.
EMPTY_SECONDS, SECONDS = 15, 62


def idle(world, seconds):
    operator = world.operator()
    # Starting has ended once three seconds pass with next to no work.
    eventually(lambda: idle_share(operator.process.pid, 3) < 0.03)
    share = idle_share(operator.process.pid, seconds)
    pods = metric(operator, "sidestep_store_objects", resource="pods")
    stop(operator)
    return share, pods


def run():
    with rig() as world:
        kube = world.kube
        kube.namespace = world.add_namespace({**build.STEER, "sidestep.dev/quota": "enforce"})
        kube.create({"kind": "ResourceQuota", "metadata": {"name": "team"}, "spec": {"hard": {"cpu": "10"}}})
        world.nodes(10)
        empty, _ = idle(world, EMPTY_SECONDS)

        kube.create(build.job("once", pod_annotations={RUN_FOR: "0"}))
        eventually(lambda: kube.get("Job", "once")["status"].get("completionTime"))
        job, (pod,) = kube.get("Job", "once"), kube.pods("once")
        world.halt("kube-controller-manager", "kube-scheduler", "kubelets")
        jobs = [seed.renamed(job, f"once-{number}") for number in range(1, JOBS)]
        pods = [seed.renamed(pod, f"once-{number}-pod") for number in range(1, JOBS)]
        for owner, owned in zip(jobs, pods, strict=True):
            name, uid = owner["metadata"]["name"], owner["metadata"]["uid"]
            owned["metadata"]["ownerReferences"][0].update(name=name, uid=uid)
            owned["metadata"]["labels"].update({"job-name": name, "controller-uid": uid})
        seed.store(world, "batch/v1", "Job", jobs)
        seed.store(world, "v1", "Pod", pods)
        # Until the API server's cache has the Jobs, a watch on them gets nothing.
        path = kube.path("Job")
        eventually(
            lambda: kube.call("GET", path, resourceVersion=0, fieldSelector=f"metadata.name={name}")["items"]
        )
        littered, held = idle(world, SECONDS)
        assert held == JOBS
    yield Row(
        f"Idle CPU with {JOBS:,} finished Jobs",
        f"{littered:.2%} of a core ({littered / empty:.2f}x)",
        f"empty cluster: {empty:.2%}",
        "at most 2x",
        littered <= 2 * empty,
    )
