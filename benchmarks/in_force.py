"""From a pod's failure until each of two replicas steers by its record, the first of its workload.

Every other failure blames no node, so Sidestep leaves it alone. A bare client answers those with one prepared
write, which a plain watch waits for. No replica can learn of a stored record sooner than that.
"""

import asyncio
import re
import time

from benchmarks.rig import Row, percentile, rig
from sidestep.kube.owners import FRESH
from sidestep.kube.resources import DETOURS, PODS
from sidestep.model.base.record import Ref
from sidestep.model.crds.detour import Detour, NodeRecord, detour_name, dump_detour
from tests.support import build
from tests.support.kube import eventually
from tests.support.webhook import webhook_port
from tests.support.world import metric, with_fault

WORKLOADS = 150
REJECTED = {"phase": "Failed", "reason": "OutOfcpu", "message": "Pod was rejected: not enough cpu"}
BLAMELESS = {"phase": "Failed", "reason": "DeadlineExceeded", "message": "Pod was active for too long"}
# Asking a replica again and again would slow it down, so it logs when its webhook's cache gets a record.
LOGGING = """
import time
from sidestep.steering.core.cache import DetourCache
original = DetourCache._set_in_force
def logged(self, key, detour):
    original(self, key, detour)
    if detour:
        print(f"In force for {key[1].name} at {time.time()}", flush=True)
DetourCache._set_in_force = logged
"""


def in_force_since(operator):
    found = re.findall(r"In force for (\S+) at ([\d.]+)", operator.log.read_text())
    return {name: float(at) for name, at in reversed(found)}


def prepared_detour(deployment, node):
    meta, now = deployment["metadata"], time.time()
    workload = Ref("apps/v1", "Deployment", meta["name"], meta["uid"])
    record = NodeRecord(name=node, since=now, last_failure_at=now, expires_at=now + 3600)
    return dump_detour(
        Detour(namespace=meta["namespace"], name=detour_name(workload), workload=workload, nodes=(record,))
    )


def check_steering(world, replica, pods):
    """Checks, with dry runs that only this replica reviews, that it does steer by what it has logged."""
    world.service.backends = [webhook_port(replica)]
    world.service.cut()
    for pod in pods:
        meta = {"name": "copy", "ownerReferences": pod["metadata"]["ownerReferences"]}
        copy = {**build.pod("copy"), "metadata": meta}
        eventually(lambda copy=copy: "affinity" in world.kube.create(copy, dryRun="All")["spec"])


async def fail_in_turn(client, pods, prepared):
    """Fails each pod, and waits for its Detour. Returns when each was sent, watched, and had that."""
    sent, watched, delivered = {}, {}, {}

    async def watch(resource, fields=""):
        version = (await client.request("GET", resource.path(), params={"limit": "1"}))["metadata"]
        return client.watch(resource, "", version["resourceVersion"], fields=fields, timeout=1200)

    async def added(events):
        async with asyncio.timeout(30):
            while (await anext(events))["type"] != "ADDED":
                pass
        return time.time()

    async with await watch(PODS, "status.phase=Failed") as failures, await watch(DETOURS) as detours:
        for name, pod in pods.items():
            meta, status = pod["metadata"], BLAMELESS if name in prepared else REJECTED
            async with asyncio.TaskGroup() as writes:
                sent[name] = time.time()
                writes.create_task(
                    client.patch(PODS, meta["namespace"], meta["name"], {"status": status}, "status")
                )
                watched[name] = await added(failures)
                if name in prepared:
                    writes.create_task(client.create(DETOURS, prepared[name]))
                delivered[name] = await added(detours)
            if name in prepared:  # The leader would look at it every few seconds.
                await client.delete(DETOURS, meta["namespace"], prepared[name]["metadata"]["name"])
            await asyncio.sleep(0.1)
    return sent, watched, delivered


def run():
    ours, bare = ([f"{way}{number}" for number in range(WORKLOADS)] for way in ("ours", "bare"))
    with rig() as world:
        kube = world.kube
        world.nodes(10, **{f"n{number}": "silent" for number in range(10)})
        kube.create(build.policy(stuckAfter="1h", avoidFor="1h"))
        # A quarantine would take the place of the records, and the silent kubelets answer no probe.
        world.node_health = False
        leader, follower = world.replicas(entry=with_fault(LOGGING))
        deployments = {name: kube.create(build.deployment(name, 1, build.STEER)) for name in (*ours, *bare)}
        eventually(lambda: sum("nodeName" in pod["spec"] for pod in kube.pods()) == len(deployments), 180)
        pods = {pod["metadata"]["labels"]["app"]: pod for pod in kube.pods()}
        prepared = {name: prepared_detour(deployments[name], pods[name]["spec"]["nodeName"]) for name in bare}
        time.sleep(FRESH + 1)  # Until the owner cache is stale, as it will be for most failures.
        in_turn = {name: pods[name] for pair in zip(ours, bare, strict=True) for name in pair}
        sent, watched, delivered = world.run(lambda client: fail_in_turn(client, in_turn, prepared))
        assert metric(leader, "sidestep_writes_total", resource="detours", verb="create") == WORKLOADS
        check_steering(world, follower, [pods[name] for name in ours[::20]])
        on_leader, on_follower = in_force_since(leader), in_force_since(follower)

    def delay(times, share, names=ours):
        return percentile([(times[name] - sent[name]) * 1000 for name in names], share)

    def shown(times, names=ours):
        slow, usual = (delay(times, share, names) for share in (0.99, 0.5))
        return f"{slow:.0f} ms ({slow - watch:+.0f}); median {usual:.0f}"

    watch = delay(watched, 0.99, sent)
    baseline = f"a plain watch: {watch:.0f} ms; median {delay(watched, 0.5, sent):.0f}"
    on_both = {name: max(on_leader[name], on_follower[name]) for name in ours}
    for title, times in (
        ("Failure to record in force on the leader, node health off, p99", on_leader),
        ("  and on a second replica", on_both),
    ):
        yield Row(title, shown(times), baseline, "within 20 ms", delay(times, 0.99) - watch <= 20)
    yield Row("  the floor for that: a plain watch, one bare write, its watch", "", shown(delivered, bare))
