"""The Store and the planners at up to Kubernetes' own limit, in process, for sizing."""

import gc
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor

import msgspec
from msgspec.structs import replace

from benchmarks import bodies
from benchmarks.rig import Row, megabytes
from sidestep.capacity.core.summary import STORED, summarise
from sidestep.capacity.core.tally import Tally
from sidestep.kube import sources
from sidestep.kube.client import PAGE_SIZE
from sidestep.model.record import Ref
from sidestep.runtime.mirror import Mirror
from sidestep.steering.core.plan import decide
from sidestep.steering.core.snapshot import Snapshot
from tests.support.scene import REJECTED, Scene

SIZES = ((15_000, 500), (60_000, 2000), (150_000, 5000))


def timed(work, count=1):
    started = time.process_time()
    work()
    return (time.process_time() - started) / count


def measure(pods, nodes):
    gc.set_threshold(50_000, 20, 100)  # As the operator does while it lists.
    empty, scene = megabytes(), Scene(nodes=0)
    store, filling = scene.store, 0.0
    for number in range(nodes):
        body = bodies.node(number)
        body["metadata"]["uid"] = f"{number:036}"
        sources.NODES.put(store, msgspec.json.decode(msgspec.json.encode(body)))
    mirror = Mirror(sources.PODS, store)
    for start in range(0, pods, PAGE_SIZE):
        items = [bodies.stored_pod(number, nodes) for number in range(start, start + PAGE_SIZE)]
        meta = {"resourceVersion": str(pods), "continue": "more" * (start + PAGE_SIZE < pods)}
        page = msgspec.json.encode({"metadata": meta, "items": items})
        filling += timed(
            lambda page=page, start=start: mirror.on_page(msgspec.json.decode(page), first=not start)
        )
    assert len(store.pods) == pods
    tally = Tally(store)
    filling += timed(tally.settle)

    gc.freeze()

    def events():
        for pod in sample:
            store.pods.put(replace(pod, version=pod.version + pods))
            tally.settle()

    sample = list(store.pods)[:5000]
    event = timed(events, len(sample))
    summary = timed(lambda: summarise(tally, STORED))
    scene.owner = replace(scene.owner, ref=Ref("apps/v1", "ReplicaSet", "big", "big"))
    members = [scene.member(scene.running(f"n{number % nodes}")) for number in range(1000)]
    failures = [scene.member(scene.pod(f"n{number}", **REJECTED)) for number in range(50)]
    snapshot = Snapshot(store=store, detour=scene.detour, members=members, failures=failures)
    plan = timed(lambda: decide(snapshot, scene.now))
    return filling, megabytes(field="VmHWM") - empty, event, summary, plan


def run():
    for pods, nodes in SIZES:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            filling, memory, event, summary, plan = fresh.submit(measure, pods, nodes).result()
        yield Row(
            f"In process: {pods:,} pods, {nodes:,} nodes",
            f"{filling:.1f} s CPU, {memory:.0f} MB",
            f"event {event * 1e6:.0f} us, capacity {summary * 1e3:.0f} ms, plan {plan * 1e3:.0f} ms",
        )
