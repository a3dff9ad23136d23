"""Fills a lab with many objects by writing them to its etcd, many times faster than creating them.

Each is a copy of an object that went through the API server, which then serves them like any other.
"""

import base64
import copy
import itertools
import json
import urllib.request
import uuid

from benchmarks import bodies
from sidestep.kube.resources import NODES
from sidestep.lab.faults import APPLIED, HEALTHY, running_status
from tests.support.kube import eventually

# Numbers of a fixed width, so that one can replace another inside a protobuf message.
FIRST_NODE, _FIRST_WORKLOAD, _MODEL_WORKLOAD = 1000, 10_000, 98_765
NAMESPACES = 100
_PUTS_AT_ONCE = 100
# Without this, each node would need a second write to remove its not-ready taint.
UNTAINTED = ("--disable-admission-plugins=TaintNodesByCondition",)


def _etcd(world, path, body):
    request = urllib.request.Request(f"{world.lab.plane.etcd_url}/v3/kv/{path}", json.dumps(body).encode())
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
        return json.load(response)


def _text(data):
    return base64.b64encode(data).decode()


def _put(world, pairs):
    pairs = iter(pairs)
    while batch := list(itertools.islice(pairs, _PUTS_AT_ONCE)):
        puts = [{"requestPut": {"key": _text(key.encode()), "value": _text(value)}} for key, value in batch]
        _etcd(world, "txn", {"success": puts})


def renamed(body, name):
    """Returns a copy of a stored object, as another object."""
    body = copy.deepcopy(body)
    body["metadata"].update(name=name, uid=str(uuid.uuid4()), resourceVersion="")
    return body


def store(world, api_version, kind, objects):
    def pair(body):
        key = f"/registry/{kind.lower()}s/{body['metadata']['namespace']}/{body['metadata']['name']}"
        return key, json.dumps({**body, "apiVersion": api_version, "kind": kind}).encode()

    _put(world, map(pair, objects))


def add_nodes(world, numbers):
    def add(client, number):
        body = bodies.node(FIRST_NODE + number)
        body["metadata"]["annotations"] = {APPLIED: HEALTHY}
        return client.create(NODES, body)

    world.each(add, numbers)


class RunningPods:
    """Adds Running pods, ten to a ReplicaSet that does not exist. So it stops all that would act on them."""

    def __init__(self, world):
        self._world, kube = world, world.kube
        for number in (*range(NAMESPACES), 999):
            kube.create({"kind": "Namespace", "metadata": {"name": f"space-{number:03}"}})
        eventually(lambda: kube.get("ServiceAccount", "default", "space-999"))
        world.halt("kube-controller-manager", "kube-scheduler", "kubelets")
        body = bodies.pod(_MODEL_WORKLOAD * bodies.PODS_PER_WORKLOAD, "space-999")
        name = body["metadata"]["name"]
        owner = {"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": name[:-6], "controller": True}
        body["metadata"]["ownerReferences"] = [{**owner, "uid": f"{_MODEL_WORKLOAD:036}"}]
        kube.call("POST", kube.path("Pod", namespace="space-999"), body)
        binding = {"metadata": {"name": name}, "target": {"name": "n9999"}}
        kube.call("POST", kube.path("Pod", name, "space-999", "binding"), binding)
        body = kube.get("Pod", name, "space-999")
        body = kube.patch("Pod", name, {"status": running_status(body)}, "space-999", "status")
        self.kilobytes = len(json.dumps(body, separators=(",", ":"))) / 1000
        self._name, self._uid = name.encode(), body["metadata"]["uid"].encode()
        key = _text(f"/registry/pods/space-999/{name}".encode())
        self._model = base64.b64decode(_etcd(world, "range", {"key": key})["kvs"][0]["value"])
        kube.delete("Pod", name, "space-999", gracePeriodSeconds=0)

    def add(self, numbers, nodes):
        """Pods that are written together share a resourceVersion, which a running watch cannot follow."""
        _put(self._world, (self._copy(number, nodes) for number in numbers))

    def _copy(self, number, nodes):
        workload = _FIRST_WORKLOAD + number // bodies.PODS_PER_WORKLOAD
        namespace, name = (
            f"space-{workload % NAMESPACES:03}",
            f"app-{workload}-{workload:010x}-{number % 10:05}",
        )
        value = self._model
        for old, new in (
            (self._uid, f"{number:08x}-0000-0000-0000-000000000000"),
            (self._name, name),
            (b"%d" % _MODEL_WORKLOAD, str(workload)),
            (b"%010x" % _MODEL_WORKLOAD, f"{workload:010x}"),
            (b"space-999", namespace),
            (b"n9999", f"n{FIRST_NODE + number % nodes}"),
        ):
            value = value.replace(old, new.encode())
        return f"/registry/pods/{namespace}/{name}", value
