"""Many workloads meet many bad nodes at once."""

import statistics

from benchmarks import seed
from benchmarks.rig import Row, rig
from benchmarks.rounds import broken, compare, timed
from sidestep.kube.resources import DEPLOYMENTS, PODS
from tests.support import build
from tests.support.kube import eventually

REPLICAS, ROUNDS = 4, 3
WORKLOADS, NODES, BAD, LYING_AROUND = 200, 100, 20, 12_000


def scale(world, workloads, replicas):
    patch = {"spec": {"replicas": replicas}}
    world.each(lambda client, n: client.patch(DEPLOYMENTS, world.namespace, f"w{n}", patch), range(workloads))
    if not replicas:
        eventually(lambda: not world.kube.list("Pod", fieldSelector="status.phase!=Failed", limit=1), 600)


def bring_up(world, workloads):
    """Scales that many workloads up, and returns the Round until all of their pods ran."""
    seen = {"Running": set(), "Failed": set()}

    def on_pod(kind, pod, at):
        seen[pod["status"]["phase"]].add(pod["metadata"]["uid"])

    with world.watching(PODS, on_pod, world.namespace, "status.phase!=Pending"), timed(world) as result:
        scale(world, workloads, REPLICAS)
        eventually(lambda: len(seen["Running"]) >= workloads * REPLICAS, 600)
    result.failed_pods = len(seen["Failed"])
    return result


def litter(world, workloads, count):
    """Leaves that many Failed pods, which are copies of a rejected pod of each workload."""
    kube = world.kube
    scale(world, workloads, 1)
    eventually(lambda: len(kube.pods(phase="Running")) == workloads)
    status = {"phase": "Failed", "reason": "OutOfcpu", "message": "Pod was rejected: not enough cpu"}
    models = [{**pod, "status": status} for pod in kube.pods()]
    scale(world, workloads, 0)
    copies = (
        seed.renamed(pod, f"{pod['metadata']['name']}-{n}")
        for pod in models
        for n in range(count // workloads)
    )
    seed.store(world, "v1", "Pod", copies)


def storm(world, workloads, turn):
    with broken(world, turn, BAD):
        return bring_up(world, workloads)


def writes(rounds):
    """The median number of writes, and the same as text, by kind."""
    detours, records = (
        statistics.median(result.writes(kind) for result in rounds) for kind in ("detours", "nodehealths")
    )
    return detours + records, f"{detours:.0f} + {records:.0f}"


def run():
    quiet, stormy = [], []
    with rig() as world:
        world.nodes(NODES)
        for number in range(WORKLOADS):
            world.kube.create(build.deployment(f"w{number}", 0, build.STEER, requests={"cpu": "1"}))
        litter(world, WORKLOADS, LYING_AROUND)
        world.operator()
        smaller = storm(world, WORKLOADS // 2, ROUNDS)
        for number in range(ROUNDS):
            scale(world, WORKLOADS, 0)
            quiet.append(bring_up(world, WORKLOADS))
            scale(world, WORKLOADS, 0)
            stormy.append(storm(world, WORKLOADS, number))
    title = f"Storm: {WORKLOADS} workloads, {BAD} bad nodes of {NODES}, {LYING_AROUND:,} Failed pods"
    yield from compare(title, stormy, quiet, 1.4)
    failed = max(result.failed_pods for result in stormy) / BAD
    yield Row("  failed pods per bad node, worst round", f"{failed:.1f}", "", "at most 15", failed <= 15)
    pods = WORKLOADS * REPLICAS
    lost = statistics.median(result.failed_pods for result in stormy)
    probes = statistics.median(result.calls["create pods"] for result in stormy)
    yield Row(
        "  pods that it takes",
        f"{pods} + {lost} failed + {probes} probes ({(pods + lost + probes) / pods:.2f}x)",
        str(pods),
    )
    (half, baseline), (whole, measured) = writes([smaller]), writes(stormy)
    yield Row(
        "  Detour + NodeHealth writes",
        f"{measured} ({whole / half:.2f}x)",
        f"half the workloads: {baseline}",
        "under 1.5x",
        whole < 1.5 * half,
    )
