"""Ten minutes of workloads coming, failing and going, and then a quiet cluster."""

import itertools
import time

from benchmarks.rig import Row, megabytes, rig
from tests.support import build
from tests.support.kube import eventually
from tests.support.world import metric

MINUTES, ALIVE, QUIET = 10, 20, 30
ANNOTATIONS = {**build.STEER, "sidestep.dev/quota": "enforce"}


def run():
    with rig() as world:
        kube = world.kube
        world.nodes(10, n0="reject", n1="no-ip")
        kube.create(build.policy(avoidFor="10s", stuckAfter="2s", eviction={"maxPerMinute": 600}))
        kube.create(
            {"kind": "ResourceQuota", "metadata": {"name": "team"}, "spec": {"hard": {"cpu": "1000"}}}
        )
        operator = world.operator()
        started, memory = time.monotonic(), []
        for number in itertools.count():
            kube.create(build.deployment(f"w{number}", 5, ANNOTATIONS))
            kube.delete("Deployment", f"w{number - ALIVE}")
            if time.monotonic() > started + 60 * (len(memory) + 1):
                memory.append(megabytes(operator.process.pid))
                if len(memory) == MINUTES:
                    break  # The last stuck pods keep their events: a simulated kubelet reports only once.
                # Events leave the Store when they expire, after an hour. Here that is a minute.
                kube.delete("Event")
            time.sleep(0.5)
        failures, evictions = (
            metric(operator, f"sidestep_{name}_total") for name in ("pod_failures", "evictions")
        )
        eventually(lambda: len(kube.pods(phase="Running")) == 5 * ALIVE, 120)
        eventually(lambda: not any(detour["status"]["nodes"] for detour in kube.list("Detour")))
        time.sleep(15)  # ClusterCapacity may be one write behind.
        before = world.writes()
        time.sleep(QUIET)
        writes = world.writes() - before
    yield Row(
        f"Churn: {number + 1} workloads, {failures:.0f} failures, {evictions:.0f} evictions",
        f"minute 10: {memory[-1]:.0f} MB ({memory[-1] / memory[0]:.2f}x)",
        f"minute 1: {memory[0]:.0f} MB; minute 5: {memory[4]:.0f} MB",
        "flat (5%)",
        memory[-1] <= 1.05 * memory[0],
    )
    yield Row(f"  writes in {QUIET} quiet seconds, bar the Lease", str(writes), "", "none", not writes)
