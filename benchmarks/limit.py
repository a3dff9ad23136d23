"""Kubernetes' own limit of 150,000 pods on 5,000 nodes, and a tenth of it, on the real API server."""

import re
import subprocess
import sys
import time

from benchmarks import seed
from benchmarks.rig import Row, cpu_seconds, idle_share, megabytes, rig, stop
from sidestep.lab.cluster import webhook_flag
from tests.support import build
from tests.support.kube import eventually
from tests.support.world import metric

SIZES = ((15_000, 500), (150_000, 5000))
REJECTED = {"phase": "Failed", "reason": "OutOfcpu", "message": "Pod was rejected: not enough cpu"}


def pod_listings(world):
    """The URLs with which the operator's account has listed pods."""
    return [
        entry["requestURI"]
        for entry in world.audited()
        if entry["verb"] == "list" and entry["objectRef"]["resource"] == "pods"
    ]


def commands(world, operator):
    """Runs the commands about a workload that avoids one node, and has a pod stuck there."""
    kube, node = world.kube, f"n{seed.FIRST_NODE}"
    group = {**build.STEER, "sidestep.dev/group": "ci"}
    for name in ("failed", "stuck"):
        kube.create(build.pod(name, group))
        binding = {"metadata": {"name": name}, "target": {"name": node}}
        kube.call("POST", kube.path("Pod", name, sub="binding"), binding)
    kube.patch("Pod", "failed", {"status": REJECTED}, sub="status")
    eventually(lambda: kube.list("Detour"))
    stop(operator)  # The commands sign in with its account, whose requests the API server logs.
    for command in ("status", "nodes", "explain group/ci", f"explain node/{node}"):
        before, started = len(pod_listings(world)), time.monotonic()
        arguments = [*command.split(), *([] if command == "nodes" else ["-n", world.namespace])]
        result = world.cli(*arguments, kubeconfig=world.lab.operator_kubeconfig)
        seconds, urls = time.monotonic() - started, pod_listings(world)[before:]
        assert result.returncode == 0 and "may not list pods" not in result.stdout, result
        narrow = sum("/namespaces/" in url or re.search(r"nodeName(=|%3D)n", url) is not None for url in urls)
        measured = (
            f"{len(urls) - narrow} pages of all pods, {narrow} of one namespace or node; {seconds:.1f} s"
        )
        yield Row(f"  sidestep {command}", measured, "", "none of all pods", narrow == len(urls))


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
                lambda operator=operator: time.sleep(0.5) or "Ready, with" in operator.log.read_text(), 600
            )
            cpu, seconds = cpu_seconds(pid), time.monotonic() - started
            time.sleep(10)  # The leader's first pass over all pods.
            leading, idle = cpu_seconds(pid) - cpu, idle_share(pid, 10)
            assert listed == pods == metric(operator, "sidestep_store_objects", resource="pods")
            largest = (pods, nodes) == SIZES[-1]
            yield Row(
                f"Ready with {pods:,} pods of {seeded.kilobytes:.1f} kB on {nodes:,} nodes",
                f"{cpu:.1f} s CPU ({cpu / plain:.2f}x), after {seconds:.0f} s",
                f"a plain listing: {plain:.1f} s CPU",
                *(("at most 2x", cpu <= 2 * plain) if largest else ()),
            )
            yield Row("  then taking the lead, and idle", f"{leading:.1f} s CPU; {idle:.1%} of a core")
            peak = megabytes(pid, "VmHWM")
            yield Row("  peak memory", f"{peak:.0f} MB", "", *(("400 MB", peak < 400) if largest else ()))
            if largest:
                yield from commands(world, operator)
            stop(operator)
