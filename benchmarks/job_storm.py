"""Many one-pod Jobs with no retry meet many bad nodes at once."""

from collections import Counter

from benchmarks.rig import Row, rig
from benchmarks.rounds import broken, compare, timed
from sidestep.kube.resources import JOBS
from sidestep.lab.faults import RUN_FOR
from tests.support import build
from tests.support.jobs import CHARGED, outcome
from tests.support.kube import eventually

COUNT, FEWER, NODES, BAD, ROUNDS = 500, 200, 50, 10, 3


def submit(world, count, run_for):
    """Runs the Jobs in a new namespace. Returns the Round, and how many Jobs failed for each reason."""
    namespace = world.kube.namespace = world.add_namespace()
    ends = {}

    def on_job(kind, job, at):
        if end := outcome(job)[0]:
            ends[job["metadata"]["name"]] = end

    def create(client, number):
        spec = {
            "job_spec": {"backoffLimit": 0},
            "pod_annotations": {RUN_FOR: str(run_for)},
            "requests": {"cpu": "1"},
        }
        body = build.job(f"j{number}", build.STEER, **spec)
        body["metadata"]["namespace"] = namespace
        return client.create(JOBS, {**body, "apiVersion": "batch/v1"})

    with world.watching(JOBS, on_job, namespace), timed(world) as result:
        world.each(create, range(count))
        eventually(lambda: len(ends) == count, 600)
    lost = [pod["metadata"] for pod in world.kube.list("Pod", fieldSelector="status.phase=Failed")]
    result.failed_pods = len(lost)
    charged = {
        m["ownerReferences"][0]["name"]: m["annotations"][CHARGED]
        for m in lost
        if CHARGED in m["annotations"]
    }
    return result, Counter(charged.get(name, "no answer") for name, end in ends.items() if end == "Failed")


def failures(title, rounds):
    """The row for the Jobs that failed, and one for each reason."""
    failed = sum((why for _, why in rounds), Counter())
    rejected = ", ".join(str(result.failed_pods) for result, _ in rounds)
    yield Row(title, str(failed.total()), f"rejected pods: {rejected}", "none", not failed)
    for why, count in failed.most_common():
        yield Row(f"    {why}", str(count))


def run():
    quiet, stormy = [], []
    with rig() as world:
        world.nodes(NODES)
        world.operator()
        for number in range(ROUNDS):
            quiet.append(submit(world, COUNT, run_for=1)[0])
            with broken(world, number, BAD):
                stormy.append(submit(world, COUNT, run_for=1))
        # No quarantine helps here, and Jobs that stay for a while leave the bad nodes the emptiest.
        with broken(world, ROUNDS, BAD, "sysctl"):
            unconvicted = submit(world, FEWER, run_for=10)
    title = f"Storm: {COUNT} one-pod Jobs, {BAD} bad nodes of {NODES}"
    yield from compare(title, [result for result, _ in stormy], quiet, 1.5)
    yield from failures("  failed Jobs", stormy)
    yield from failures(f"  failed Jobs of {FEWER}, on bad nodes that pass probes", [unconvicted])
