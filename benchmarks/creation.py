"""What the webhook adds to creating a pod that needs no steering."""

import asyncio
import statistics
import time

from benchmarks import bodies
from benchmarks.rig import Row, rig
from sidestep.kube.resources import PODS
from tests.support.kube import eventually
from tests.support.world import metric

PODS_EACH = 600


def run():
    with rig() as world:
        operator = world.operator()
        eventually(lambda: world.kube.get("ClusterCapacity", "cluster"))
        # The webhook never sees kube-system, so the two can take turns under the same conditions.
        times = {world.namespace: [], "kube-system": []}

        async def create(client):
            for number in range(PODS_EACH):
                for namespace, taken in times.items():
                    body = bodies.pod(number, namespace)
                    body["spec"]["schedulerName"] = "nobody"
                    started = time.perf_counter()
                    await client.create(PODS, body)
                    taken.append(time.perf_counter() - started)
                    await asyncio.sleep(0.01)  # Lets the watchers finish with it.

        before = len(world.calls())
        world.run(create)
        calls = [call for call in world.calls()[before:] if call[1] != "clustercapacities"]
        assert metric(operator, "sidestep_webhook_requests_total", webhook="steer") >= PODS_EACH
    ours, theirs = (statistics.median(taken) * 1000 for taken in times.values())
    yield Row(
        "Pod creation, median",
        f"{ours:.2f} ms ({ours / theirs:.2f}x)",
        f"no webhook: {theirs:.2f} ms",
        "at most 1.4x",
        ours <= 1.4 * theirs,
    )
    yield Row(f"  API calls for {PODS_EACH} pods", str(len(calls)), "", "none", not calls)
