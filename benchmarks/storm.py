"""200 workloads fail on 20 nodes of 100, with 12,000 of their Failed pods lying around."""

import re
import time

from benchmarks.rig import Row, cpu_seconds, rig, stop
from sidestep.kube.resources import DEPLOYMENTS, PODS
from tests.support import build
from tests.support.kube import eventually
from tests.support.world import metric

WORKLOADS, REPLICAS, LYING_AROUND = 200, 4, 12_000


def scale(world, replicas):
    patch = {"spec": {"replicas": replicas}}
    world.each(lambda client, n: client.patch(DEPLOYMENTS, world.namespace, f"w{n}", patch), range(WORKLOADS))
    if not replicas:
        eventually(lambda: not world.kube.list("Pod", fieldSelector="status.phase!=Failed", limit=1), 600)


def bring_up(world):
    running = set()
    with world.watching(
        PODS, lambda kind, pod, at: running.add(pod["metadata"]["uid"]), fields="status.phase=Running"
    ):
        started = time.monotonic()
        scale(world, REPLICAS)
        while len(running) < WORKLOADS * REPLICAS and time.monotonic() < started + 600:
            time.sleep(0.1)
    return time.monotonic() - started, len(running)


def failed_open(world):
    text = world.kube.text("/metrics")
    assert 'apiserver_admission_webhook_request_total{code="200",name="steer.sidestep.dev"' in text
    return sum(
        map(
            int, re.findall(r'^apiserver_admission_webhook_fail_open_count\{name="steer.* (\d+)$', text, re.M)
        )
    )


def run():
    with rig() as world:
        world.nodes(100)
        for number in range(WORKLOADS):
            world.kube.create(build.deployment(f"w{number}", 0, build.STEER, requests={"cpu": "1"}))
        operator = world.operator()
        quiet, _ = bring_up(world)
        scale(world, 0)
        stop(operator)

        for number in range(100):
            world.lab.break_node(f"n{number}")
        failed = set()
        with world.watching(
            PODS, lambda kind, pod, at: failed.add(pod["metadata"]["uid"]), fields="status.phase=Failed"
        ):
            scale(world, REPLICAS)
            eventually(lambda: len(failed) >= LYING_AROUND - WORKLOADS * REPLICAS // 2, 1800)
            scale(world, 0)
        for number in range(20, 100):
            world.lab.mend_node(f"n{number}")

        operator = world.operator()
        time.sleep(3)
        assert not world.kube.list("Detour")
        missed, cpu = failed_open(world), cpu_seconds(operator.process.pid)
        seconds, running = bring_up(world)
        missed, cpu = failed_open(world) - missed, cpu_seconds(operator.process.pid) - cpu
        time.sleep(5)
        failures, writes = metric(operator, "sidestep_pod_failures_total"), world.writes("detours")
        records = sum(len(detour["status"]["nodes"]) for detour in world.kube.list("Detour"))
    yield Row(
        f"Storm, {len(failed):,} Failed pods lying around",
        f"{running} running in {seconds:.0f} s, {cpu:.0f} s CPU",
        f"quiet cluster: {quiet:.0f} s",
        f"all {WORKLOADS * REPLICAS} run",
        running == WORKLOADS * REPLICAS,
    )
    yield Row("  webhook time-outs and errors", str(missed), "", "none", not missed)
    yield Row(
        "  Detour writes",
        str(writes),
        f"{failures:.0f} failures, {records} records",
        "fewer",
        writes < failures,
    )
