"""What the webhook adds to creating a pod: with nothing to steer, and with 50 of 5,000 nodes quarantined."""

import asyncio
import re
import statistics
import time
from collections import Counter

from benchmarks import bodies, seed
from benchmarks.rig import Row, rig
from sidestep.kube.owners import FRESH
from sidestep.kube.resources import PODS
from tests.support import build
from tests.support.kube import eventually
from tests.support.world import metric

PODS_EACH, NODES, QUARANTINED = 400, 5000, 50


def webhook_seconds(world, operator):
    """The time in all steering reviews so far, as Sidestep and as the API server have measured it."""
    pattern = r'^apiserver_admission_webhook_admission_duration_seconds_sum\{name="steer.* (\S+)$'
    called = sum(map(float, re.findall(pattern, world.kube.text("/metrics"), re.M)))
    return metric(operator, "sidestep_webhook_duration_seconds_sum", webhook="steer"), called


def measure(world, operator, title, owner, numbers, *, steered):
    # The webhook never sees kube-system, so the two can take turns under the same conditions.
    times = {world.kube.namespace: [], "kube-system": []}

    async def create(client):
        for number in numbers:
            for namespace, taken in times.items():
                body = bodies.pod(number, namespace)
                body["metadata"]["ownerReferences"] = [owner]
                started = time.perf_counter()
                pod = await client.create(PODS, body)
                taken.append(time.perf_counter() - started)
                assert ("affinity" in pod["spec"]) == (steered and namespace != "kube-system")
                await asyncio.sleep(0.01)  # Lets the watchers finish with it.

    before, started = len(world.calls()), time.monotonic()
    spent = webhook_seconds(world, operator)
    world.run(create)
    own, called = (
        (now - then) / PODS_EACH * 1000
        for now, then in zip(webhook_seconds(world, operator), spent, strict=True)
    )
    refreshes = 1 + int((time.monotonic() - started) / FRESH)
    # Writes are the leader's reports, such as a quarantine's count of steered pods. No review waits for them.
    made = world.calls()[before:]
    calls = [call for call in made if call[0] in ("get", "list")]
    writes = len(made) - len(calls)
    assert metric(operator, "sidestep_webhook_requests_total", webhook="steer") >= numbers.stop
    ours, theirs = (statistics.median(taken) * 1000 for taken in times.values())
    measured = f"{ours:.2f} ms ({ours / theirs:.2f}x)"
    yield Row(title, measured, f"no webhook: {theirs:.2f} ms", "at most 1.4x", ours <= 1.4 * theirs)
    yield Row("  mean time of the call, and in Sidestep's handler", f"{called:.2f} ms, {own:.2f} ms")
    # The owner is read once, and again whenever its cached copy is older than FRESH.
    allowed = refreshes if steered else 1
    met = len(calls) <= allowed and set(calls) <= {("get", "replicasets")}
    reads = ", ".join(f"{count} {verb} {what}" for (verb, what), count in Counter(calls).items()) or "0"
    yield Row(
        f"  API reads for {PODS_EACH} pods",
        reads,
        f"background writes: {writes}",
        f"{allowed}, to cache the owner",
        met,
    )


def run():
    with rig(api_flags=seed.UNTAINTED) as world:
        kube = world.kube
        kube.namespace = world.add_namespace(build.STEER)
        meta = kube.create(build.deployment("web", 0, kind="ReplicaSet"))["metadata"]
        owner = {
            "apiVersion": "apps/v1",
            "kind": "ReplicaSet",
            "name": "web",
            "uid": meta["uid"],
            "controller": True,
        }
        world.halt("kube-controller-manager", "kube-scheduler", "kubelets")
        seed.add_nodes(world, range(NODES))
        operator = world.operator()
        eventually(lambda: kube.get("ClusterCapacity", "cluster"))
        title = "Pod creation with nothing to steer, median"
        yield from measure(world, operator, title, owner, range(PODS_EACH), steered=False)
        world.quarantine(*(f"n{seed.FIRST_NODE + number}" for number in range(QUARANTINED)))
        eventually(lambda: all("status" in record for record in kube.list("NodeHealth")))
        before = None
        while before != (before := world.writes()):  # Until their events and history have been written.
            time.sleep(5)
        title = f"Pod creation with {QUARANTINED} of {NODES:,} nodes quarantined"
        yield from measure(world, operator, title, owner, range(PODS_EACH, 2 * PODS_EACH), steered=True)
