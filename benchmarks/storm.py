"""Many workloads meet many bad nodes at once."""

import time
from typing import NamedTuple

from benchmarks import seed
from benchmarks.rig import Row, cpu_seconds, rig
from sidestep.kube.resources import DEPLOYMENTS, PODS
from tests.support import build
from tests.support.kube import eventually

REPLICAS, PATIENCE = 4, 180


class Storm(NamedTuple):
    quiet: float
    seconds: float
    all_run: bool
    cpu: float
    failed: int
    missed: int
    detour_writes: int
    health_writes: int


def scale(world, workloads, replicas):
    patch = {"spec": {"replicas": replicas}}
    world.each(lambda client, n: client.patch(DEPLOYMENTS, world.namespace, f"w{n}", patch), range(workloads))
    if not replicas:
        eventually(lambda: not world.kube.list("Pod", fieldSelector="status.phase!=Failed", limit=1), 600)


def bring_up(world, workloads):
    """Returns the seconds until all pods ran, whether they did, and how many failed on the way."""
    seen = {"Running": set(), "Failed": set()}

    def on_pod(kind, pod, at):
        seen[pod["status"]["phase"]].add(pod["metadata"]["uid"])

    with world.watching(PODS, on_pod, world.namespace, "status.phase!=Pending"):
        started = time.monotonic()
        scale(world, workloads, REPLICAS)
        while len(seen["Running"]) < workloads * REPLICAS and time.monotonic() < started + PATIENCE:
            time.sleep(0.05)
        return time.monotonic() - started, len(seen["Running"]) == workloads * REPLICAS, len(seen["Failed"])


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


def storm(workloads, bad, nodes, lying_around=0):
    with rig() as world:
        world.nodes(nodes)
        for number in range(workloads):
            world.kube.create(build.deployment(f"w{number}", 0, build.STEER, requests={"cpu": "1"}))
        if lying_around:
            litter(world, workloads, lying_around)
        pid = world.operator().process.pid
        time.sleep(3)
        quiet, all_run, _ = bring_up(world, workloads)
        assert all_run, "the quiet cluster gives no baseline"
        scale(world, workloads, 0)
        assert not world.kube.list("Detour")
        for number in range(bad):
            world.lab.break_node(f"n{number}")
        missed, cpu, before = world.failed_open(), cpu_seconds(pid), world.writes("nodehealths")
        seconds, all_run, failed = bring_up(world, workloads)
        missed, cpu = world.failed_open() - missed, cpu_seconds(pid) - cpu
        time.sleep(5)
        writes = world.writes("detours"), world.writes("nodehealths") - before
        return Storm(quiet, seconds, all_run, cpu, failed, missed, *writes)


def rows(title, found, bad):
    yield Row(
        title,
        f"{found.seconds:.1f} s ({found.seconds / found.quiet:.2f}x), {found.cpu:.1f} s CPU",
        f"quiet cluster: {found.quiet:.1f} s",
        "at most 2x",
        found.all_run and found.seconds <= 2 * found.quiet,
    )
    yield Row(
        "  failed pods per bad node", f"{found.failed / bad:.1f}", "", "at most 15", found.failed <= 15 * bad
    )
    yield Row("  webhook time-outs and errors", str(found.missed), "", "none", not found.missed)


def writes(found):
    return f"{found.detour_writes} + {found.health_writes}"


def run():
    few, many = storm(50, 10, 50), storm(100, 10, 50)
    yield from rows("Storm: 100 workloads, 10 bad nodes of 50", many, 10)
    growth = (many.detour_writes + many.health_writes) / (few.detour_writes + few.health_writes)
    baseline = f"half the workloads: {writes(few)}"
    yield Row(
        "  Detour + NodeHealth writes",
        f"{writes(many)} ({growth:.2f}x)",
        baseline,
        "under 1.5x",
        growth < 1.5,
    )
    large = storm(200, 20, 100, lying_around=12_000)
    yield from rows("Storm: 200 workloads, 20 of 100, 12,000 Failed pods", large, 20)
    yield Row("  Detour + NodeHealth writes", writes(large))
