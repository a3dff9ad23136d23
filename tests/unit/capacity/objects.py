"""Records for the capacity tests, made by the product's own parsers."""

from sidestep.capacity.core.summary import UNLIMITED, summarise
from sidestep.capacity.core.tally import EVERYTHING, Tally
from sidestep.model.claim import parse_claim
from sidestep.model.device_slice import parse_device_slice
from sidestep.model.node import parse_node
from sidestep.model.pod import parse_pod
from sidestep.model.store import Store

GPU = "nvidia.com/gpu"
DRIVER = "gpu.example.com"
DRA = f"dra/{DRIVER}"


def _meta(name, **more):
    return {"name": name, "uid": name, **more}


def node(name, allocatable=None, *, labels=None, ready=True, cordoned=False):
    status = {
        "allocatable": {"cpu": "8", "pods": "10"} if allocatable is None else allocatable,
        "conditions": [{"type": "Ready", "status": str(ready)}],
    }
    body = {"metadata": _meta(name, labels=labels), "spec": {"unschedulable": cordoned}, "status": status}
    return parse_node(body)


def pod(name, on, requests, phase="Running", namespace="a"):
    spec = {"nodeName": on, "containers": [{"name": "app", "resources": {"requests": requests}}]}
    return parse_pod({"metadata": _meta(name, namespace=namespace), "spec": spec, "status": {"phase": phase}})


def device_slice(name, on, devices, *, pool=None, generation=1, **spec):
    spec |= {"driver": DRIVER, "nodeName": on, "pool": {"name": pool or on, "generation": generation}}
    spec["devices"] = [{"name": d} if isinstance(d, str) else d for d in devices]
    return parse_device_slice({"metadata": _meta(name), "spec": spec})


def claim(name, pool, devices, *, namespace="a", reserved_for=(), **result):
    results = [{"driver": DRIVER, "pool": pool, "device": device, **result} for device in devices]
    status = {
        "allocation": {"devices": {"results": results}},
        "reservedFor": [{"resource": "pods", "name": pod, "uid": pod} for pod in reserved_for],
    }
    return parse_claim({"metadata": _meta(name, namespace=namespace), "status": status})


def store_of(records):
    store = Store()
    for record in records:
        store.table(type(record)).put(record)
    return store


def summary_of(*records, suspects=None, selection=EVERYTHING, limits=UNLIMITED):
    tally = Tally(store_of(records), selection)
    tally.suspect(suspects or {})
    tally.settle()
    return summarise(tally, limits)
