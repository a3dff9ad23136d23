"""One node of ten rejects pods, and a Deployment wants 30."""

import contextlib
import statistics
import time

from benchmarks.rig import Row, rig
from sidestep.kube.resources import PODS
from tests.support import build
from tests.support.kube import Refused, eventually

ROUNDS = 7
PATIENCE = 10
# Only the answer has a generated name.
POD_CREATES = {"level": "RequestResponse", "verbs": ["create"], "resources": [{"resources": ["pods"]}]}


def after_the_record(world, failed):
    """Counts the failed pods that were asked for after the Detour was stored, and those then under way.

    A pod's admission comes before its own write, so one can be stored after a record that it never saw.
    """
    creates = [
        entry
        for entry in world.audited()
        if entry["verb"] == "create" and entry["objectRef"].get("namespace") == world.kube.namespace
    ]
    stored = next((e["stageTimestamp"] for e in creates if e["objectRef"]["resource"] == "detours"), None)
    pods = [e for e in creates if e.get("responseObject", {}).get("metadata", {}).get("name") in failed]
    assert len(pods) == len(failed), "the audit log lacks a pod"
    if stored is None:
        return 0, 0
    late = sum(entry["requestReceivedTimestamp"] > stored for entry in pods)
    return late, sum(entry["stageTimestamp"] > stored for entry in pods) - late


def attempt(world, annotations, *, evict=False):
    kube = world.kube
    kube.namespace = namespace = world.add_namespace()
    running, failed = {}, set()

    def on_pod(kind, pod, at):
        name, phase = pod["metadata"]["name"], pod["status"]["phase"]
        if phase == "Running":
            running.setdefault(name, at)
        elif phase == "Failed":
            failed.add(name)

    evicted = set()
    with world.watching(PODS, on_pod, namespace):
        started = time.time()
        kube.create(build.deployment("web", 30, annotations, requests={"cpu": "2", "memory": "8Gi"}))
        while len(running) < 30 and time.time() < started + PATIENCE:
            time.sleep(0.02)
            for name in failed - evicted if evict else ():
                evicted.add(name)
                eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
                with contextlib.suppress(Refused):
                    kube.call("POST", kube.path("Pod", name, sub="eviction"), eviction)
    kube.delete("Deployment", "web")
    eventually(lambda: not kube.list("Pod"), 300)
    late = after_the_record(world, failed) if annotations == build.STEER else None
    return max(running.values()) - started, len(running), len(failed), late


def run():
    with rig(audit_rules=[POD_CREATES]) as world:
        world.nodes(10, n3="reject")
        _, alone, alone_failed, _ = attempt(world, {})
        _, evicting, evicting_failed, _ = attempt(world, {}, evict=True)
        # One quarantine would outlast all rounds, so this measures a workload's own steering.
        world.node_health = False
        world.operator()
        _, _, observed, _ = attempt(world, {"sidestep.dev/steering": "observe"})
        writes = world.writes("detours")
        healthy, steered = [], []
        for _ in range(ROUNDS):
            world.lab.mend_node("n3")
            healthy.append(attempt(world, build.STEER))
            world.lab.break_node("n3")
            steered.append(attempt(world, build.STEER))
    seconds, running, failed, late = zip(*steered, strict=True)
    ours, theirs = statistics.median(seconds), statistics.median(result[0] for result in healthy)
    yield Row(
        "Bad node: all 30 running",
        f"{ours:.2f} s ({ours / theirs:.2f}x)",
        f"healthy cluster: {theirs:.2f} s",
        "at most 2x",
        ours <= 2 * theirs and min(running) == 30,
    )
    yield Row(
        "  failed pods",
        f"{min(failed)} to {max(failed)}",
        f"no operator: {alone_failed}, {alone} running after {PATIENCE} s",
    )
    yield Row("", "", f"evicting only: {evicting_failed}, {evicting} running after {PATIENCE} s")
    asked_after, under_way = map(sum, zip(*late, strict=True))
    yield Row("  asked for after the record, landed there", str(asked_after), "", "none", not asked_after)
    yield Row("  being created as it was stored, landed there", str(under_way))
    yield Row(
        "  Detour writes, only observing the loop",
        str(writes),
        f"{observed} failures",
        "fewer",
        writes < observed,
    )
