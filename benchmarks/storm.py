"""Many workloads meet many bad nodes at once."""

import os
import re
import statistics
import time
from pathlib import Path
from typing import NamedTuple

from benchmarks import seed
from benchmarks.rig import Row, cpu_seconds, rig
from sidestep.kube.resources import DEPLOYMENTS, PODS
from tests.support import build
from tests.support.kube import eventually

REPLICAS, PATIENCE = 4, 180
# Whether a node is stored as Suspect before its quarantine is a race, so one round's writes are too noisy.
ROUNDS = 3
# Both timings start from an idle control plane, which goes on working for 2 s after the last pod is gone.
SETTLE = 3


class Storm(NamedTuple):
    quiet: float
    seconds: float
    all_run: bool
    cpu: float
    failed: int
    missed: int
    detour_writes: int
    health_writes: int
    busy_cores: float
    api_share: float


def shared_cpu(world):
    """The time, and the CPU seconds so far of the whole machine and of the API server."""
    api = re.search(r"^process_cpu_seconds_total (\S+)$", world.kube.text("/metrics"), re.M)[1]
    user, nice, system, _, _, hard, soft = map(int, Path("/proc/stat").read_text().split()[1:8])
    return time.monotonic(), (user + nice + system + hard + soft) / os.sysconf("SC_CLK_TCK"), float(api)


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
        time.sleep(SETTLE)
        quiet, all_run, _ = bring_up(world, workloads)
        assert all_run, "the quiet cluster gives no baseline"
        scale(world, workloads, 0)
        time.sleep(SETTLE)
        assert not world.kube.list("Detour")
        for number in range(bad):
            world.lab.break_node(f"n{number}")
        missed, cpu, before = world.failed_open(), cpu_seconds(pid), world.writes("nodehealths")
        shared = shared_cpu(world)
        seconds, all_run, failed = bring_up(world, workloads)
        wall, machine, api = (now - then for now, then in zip(shared_cpu(world), shared, strict=True))
        missed, cpu = world.failed_open() - missed, cpu_seconds(pid) - cpu
        time.sleep(5)
        writes = world.writes("detours"), world.writes("nodehealths") - before
        return Storm(quiet, seconds, all_run, cpu, failed, missed, *writes, machine / wall, api / machine)


def rows(title, rounds, bad):
    """The rows for time, failed pods and time-outs, each from the round that was worst for it."""
    slowest = max(rounds, key=lambda found: found.seconds / found.quiet)
    yield Row(
        title,
        f"{slowest.seconds:.1f} s ({slowest.seconds / slowest.quiet:.2f}x), {slowest.cpu:.1f} s CPU",
        f"quiet cluster: {slowest.quiet:.1f} s",
        "at most 2x",
        all(found.all_run for found in rounds) and slowest.seconds <= 2 * slowest.quiet,
    )
    yield Row(
        "  cores busy, and the API server's share", f"{slowest.busy_cores:.1f}, {slowest.api_share:.0%}"
    )
    if len(rounds) > 1:
        ratios = ", ".join(f"{found.seconds / found.quiet:.2f}x" for found in rounds)
        yield Row("  each round", ratios, ", ".join(f"{found.quiet:.1f} s" for found in rounds))
    failed, missed = max(found.failed for found in rounds), max(found.missed for found in rounds)
    yield Row("  failed pods per bad node", f"{failed / bad:.1f}", "", "at most 15", failed <= 15 * bad)
    yield Row("  webhook time-outs and errors", str(missed), "", "none", not missed)


def writes(rounds):
    """The mean number of all writes, and the same as text, by kind."""
    detours = statistics.mean(found.detour_writes for found in rounds)
    records = statistics.mean(found.health_writes for found in rounds)
    return detours + records, f"{detours:.0f} + {records:.0f}"


def growth(few, many):
    """The row that compares writes with those for half the workloads on the same bad nodes."""
    (half, baseline), (whole, measured) = writes(few), writes(many)
    return Row(
        "  Detour + NodeHealth writes",
        f"{measured} ({whole / half:.2f}x)",
        f"half the workloads: {baseline}",
        "under 1.5x",
        whole < 1.5 * half,
    )


def run():
    few, many = ([storm(workloads, 10, 50) for _ in range(ROUNDS)] for workloads in (50, 100))
    yield from rows("Storm: 100 workloads, 10 bad nodes of 50", many, 10)
    yield growth(few, many)
    few, many = ([storm(workloads, 20, 100, lying_around=12_000)] for workloads in (100, 200))
    yield from rows("Storm: 200 workloads, 20 of 100, 12,000 Failed pods", many, 20)
    yield growth(few, many)
