"""Kubernetes' own limit of 150,000 pods on 5,000 nodes, and a tenth of it, on the real API server."""

import re
import statistics
import subprocess
import sys
import time

from benchmarks import seed
from benchmarks.rig import Row, cpu_seconds, idle_share, megabytes, rig, stop
from sidestep.kube.client import PAGE_SIZE
from sidestep.kube.node_pods import MOST_PODS
from sidestep.kube.webhooks import TIMEOUT_SECONDS
from sidestep.lab.cluster import webhook_flag
from tests.support import build
from tests.support.kube import eventually
from tests.support.world import metric

SIZES = ((15_000, 500), (150_000, 5000))
WORKLOAD, PENDING = "explain group/ci", "explain pod/large"
REJECTED = {"phase": "Failed", "reason": "OutOfcpu", "message": "Pod was rejected: not enough cpu"}
UNSCHEDULABLE = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}


def pod_listings(world):
    """The URLs with which the operator's account has listed pods."""
    return [
        entry["requestURI"]
        for entry in world.audited()
        if entry["verb"] == "list" and entry["objectRef"]["resource"] == "pods"
    ]


def longest_wait(operator, seconds):
    """How long the event loop, which the webhooks share, takes at most to answer in the next seconds."""
    waits, until = [], time.monotonic() + seconds
    while (asked := time.monotonic()) < until:
        assert operator.fetch("/healthz")[0] == 200
        waits.append(time.monotonic() - asked)
        time.sleep(0.05)
    return max(waits)


def seconds_for(world, command):
    arguments = [*command.split(), *([] if command == "nodes" else ["-n", world.namespace])]
    started = time.monotonic()
    result = world.cli(*arguments, kubeconfig=world.lab.operator_kubeconfig)
    assert result.returncode == 0 and "may not list pods" not in result.stdout, result
    return time.monotonic() - started


def commands(world, operator):
    """Runs the commands about a workload with a pod stuck on a node that it avoids, and a Pending pod."""
    kube, node = world.kube, f"n{seed.FIRST_NODE}"
    group = {**build.STEER, "sidestep.dev/group": "ci"}
    for name in ("failed", "stuck"):
        kube.create(build.pod(name, group))
        binding = {"metadata": {"name": name}, "target": {"name": node}}
        kube.call("POST", kube.path("Pod", name, sub="binding"), binding)
    kube.patch("Pod", "failed", {"status": REJECTED}, sub="status")
    eventually(lambda: kube.list("Detour"))
    # Every node could take this one if it were empty, so the room on all of them matters.
    kube.create(build.pod("large", requests={"cpu": "64"}))
    kube.patch("Pod", "large", {"status": {"conditions": [UNSCHEDULABLE]}}, sub="status")
    stop(operator)  # The commands sign in with its account, whose requests the API server logs.
    for command in ("status", "nodes", f"explain node/{node}", WORKLOAD, PENDING):
        before = len(pod_listings(world))
        seconds, urls = seconds_for(world, command), pod_listings(world)[before:]
        wide = [url for url in urls if not re.search(r"/namespaces/|nodeName(=|%3D)n", url)]
        assert all(f"limit={PAGE_SIZE}" in url for url in wide), wide
        listed, allowed = len(wide) * PAGE_SIZE, MOST_PODS if command == PENDING else 0
        narrow = f"{len(urls) - len(wide)} listings of one namespace or node"
        measured = f"{listed:,} of all pods, {narrow}; {seconds:.1f} s"
        yield Row(f"  sidestep {command}", measured, "", f"at most {allowed:,} of all", listed <= allowed)
    rounds = [(seconds_for(world, PENDING), seconds_for(world, WORKLOAD)) for _ in range(5)]
    pending, workload = map(statistics.median, zip(*rounds, strict=True))
    yield Row(
        "  explain of a Pending pod, median",
        f"{pending:.1f} s ({pending / workload:.2f}x)",
        f"of a workload: {workload:.1f} s",
        "at most 2x",
        pending <= 2 * workload,
    )


def run():
    with rig(api_flags=seed.UNTAINTED) as world:
        seeded, had_pods, had_nodes = seed.RunningPods(world), 0, 0
        world.allow_webhooks()
        for pods, nodes in SIZES:
            seed.add_nodes(world, range(had_nodes, nodes))
            seeded.add(range(had_pods, pods), nodes)
            had_pods, had_nodes = pods, nodes
            command = [sys.executable, "-m", "benchmarks.plain", "list", world.lab.kubeconfig]
            listed, plain = map(float, subprocess.check_output(command).split())
            operator = world.spawn(webhook_flag())
            pid, started = operator.process.pid, time.monotonic()
            eventually(
                lambda operator=operator: time.sleep(0.1) or "Ready, with" in operator.log.read_text(), 600
            )
            cpu, seconds = cpu_seconds(pid), time.monotonic() - started
            stall = longest_wait(operator, 15)  # The leader's first pass over all pods.
            leading, idle = cpu_seconds(pid) - cpu, idle_share(pid, 10)
            # Sweeps add a few check pods.
            assert min(listed, metric(operator, "sidestep_store_objects", resource="pods")) >= pods
            largest = (pods, nodes) == SIZES[-1]
            yield Row(
                f"Ready with {pods:,} pods of {seeded.kilobytes:.1f} kB on {nodes:,} nodes",
                f"{cpu:.1f} s CPU ({cpu / plain:.2f}x), after {seconds:.0f} s",
                f"a plain listing: {plain:.1f} s CPU",
                *(("at most 2x", cpu <= 2 * plain) if largest else ()),
            )
            yield Row("  then taking the lead, and idle", f"{leading:.1f} s CPU; {idle:.1%} of a core")
            peak = megabytes(pid, "VmHWM")
            yield Row("  peak memory", f"{peak:.0f} MB", "", *(("300 MB", peak < 300) if largest else ()))
            if largest:
                target = f"under the webhooks' {TIMEOUT_SECONDS} s", stall < TIMEOUT_SECONDS
                yield Row("  longest wait for an answer while taking the lead", f"{stall:.2f} s", "", *target)
                yield from commands(world, operator)
            stop(operator)
