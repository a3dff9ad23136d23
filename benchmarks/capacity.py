"""The CPU time that capacity costs the operator, in memory and with no API server.

python benchmarks/capacity.py [NODES] [PODS]
"""

import contextlib
import gc
import json
import random
import sys
import time

from msgspec.structs import replace

from sidestep.capacity.summary import STORED, summarise
from sidestep.capacity.tally import Tally
from sidestep.model.node import parse_node
from sidestep.model.pod import Pod
from sidestep.model.requests import pod_requests
from sidestep.model.store import Store

EVENTS = 10_000


@contextlib.contextmanager
def timed(what, count=1):
    start = time.process_time()
    yield
    print(f"{what}: {(time.process_time() - start) / count * 1000:.3f} ms")


def node(number):
    labels = {"node.kubernetes.io/instance-type": f"type-{number % 40}", "accelerator": f"gpu-{number % 6}"}
    sizes = {
        "cpu": "64",
        "memory": "263846412Ki",
        "ephemeral-storage": "1e12",
        "pods": "110",
        "nvidia.com/gpu": "8",
    }
    status = {"allocatable": sizes, "conditions": [{"type": "Ready", "status": "True"}]}
    return parse_node(
        {"metadata": {"name": f"n{number}", "uid": f"n{number}", "labels": labels}, "status": status}
    )


def pod_parts(rng):
    sizes = [{"cpu": f"{rng.randrange(1, 999)}m", "memory": f"{rng.randrange(1, 999)}Mi"} for _ in range(2)]
    containers = [{"name": f"c{n}", "resources": {"requests": size}} for n, size in enumerate(sizes)]
    return {"containers": containers}, {"containerStatuses": containers}


def main(nodes=5000, pods=150_000):
    gc.set_threshold(50_000, 20, 100)  # As the operator does.
    rng, store = random.Random(0), Store()
    parts = [pod_parts(rng) for _ in range(pods)]
    with timed("requests of one two-container pod", pods):
        requests = [pod_requests(*part) for part in parts]
    for number in range(nodes):
        store.nodes.put(node(number))
    for number, sizes in enumerate(requests):
        store.pods.put(Pod(uid=f"p{number}", name=f"p{number}", node=f"n{number % nodes}", requests=sizes))

    with timed(f"first count of {nodes} nodes and {pods} pods"):
        tally = Tally(store)
        tally.settle()
    changed = [replace(pod, phase="Running") for pod in rng.sample(list(store.pods), min(EVENTS, pods))]
    with timed("one pod event, stored and its node recomputed", len(changed)):
        for pod in changed:
            store.pods.put(pod)
            tally.settle()
    with timed("one summary", 100):
        summaries = [summarise(tally, STORED) for _ in range(100)]
    print(f"ClusterCapacity's status: {len(json.dumps(summaries[0], separators=(',', ':'))) / 1000:.1f} kB")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
