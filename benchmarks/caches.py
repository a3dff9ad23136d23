"""Runs inside the operator of `churn`, to count the entries of its caches and at the end to fill them all.

It finds every cachetools cache and every `lru_cache` by itself, so a new one needs no entry here to be seen.
This imports nothing of the other benchmarks, which would add to the operator's memory.
"""

import asyncio
import collections
import contextlib
import ctypes
import dataclasses
import functools
import gc
import io
import itertools
import json
import math
import pickle
import signal
import sys
import uuid
import weakref
from pathlib import Path

import cachetools
import msgspec

COUNT, FILL = signal.SIGUSR1, signal.SIGUSR2
# A dict grows once more when its entries are replaced, so the first fill is not yet the most.
FILLS = 3
_SAMPLES = 8
_DATA = (str, bytes, int, float, tuple, list, dict, set, frozenset, collections.deque, msgspec.Struct)
_caches = weakref.WeakValueDictionary()
_serial = itertools.count()


def install(report):
    """Call this before Sidestep is imported. Each signal is answered with a line of JSON in `report`."""
    create = cachetools.Cache.__init__

    def created(cache, *arguments, **options):
        create(cache, *arguments, **options)
        frame = sys._getframe(1)
        while frame.f_globals["__name__"] == "cachetools":
            frame = frame.f_back
        cache.place = f"{frame.f_globals['__name__'].removeprefix('sidestep.')}:{frame.f_lineno}"
        cache.samples = collections.deque(maxlen=_SAMPLES)
        _caches[id(cache)] = cache

    def sampling(store):
        def stored(cache, key, value):
            # A dict may be emptied later, and then would count for nothing in a cache that adds up lengths.
            cache.samples.append((key, value.copy() if cache.getsizeof is len else value))
            store(cache, key, value)

        return stored

    def answering(work):
        def answer():
            found = None  # The operator's log then has the traceback.
            try:
                found = work()
            finally:
                with Path(report).open("a") as file:
                    print(json.dumps(found), file=file)

        # Between two steps of the event loop no cache is half changed.
        return lambda *_: asyncio.get_running_loop().call_soon_threadsafe(answer)

    cachetools.Cache.__init__ = created
    for kind in (cachetools.LRUCache, cachetools.TTLCache, cachetools.FIFOCache):
        kind.__setitem__ = sampling(kind.__setitem__)
    signal.signal(COUNT, answering(counts))
    signal.signal(FILL, answering(fill_all))


def _bounded():
    """The caches with a size limit, less those whose entries expire at once and so cannot be filled."""
    return [cache for cache in _caches.values() if cache.maxsize < math.inf and getattr(cache, "ttl", True)]


def _memoized():
    modules = [module for name, module in sys.modules.items() if name.startswith("sidestep.")]
    found = (value for module in modules for value in vars(module).values())
    wrappers = (value for value in found if isinstance(value, functools._lru_cache_wrapper))
    return {f for f in wrappers if f.__module__.startswith("sidestep.") and f.cache_info().maxsize}


def counts():
    """By cache, its entries and its limit. Expired entries count for as long as they take up memory."""
    found = {cache.place: (cachetools.Cache.currsize.fget(cache), cache.maxsize) for cache in _bounded()}
    for function in _memoized():
        info, name = function.cache_info(), f"{function.__module__}.{function.__name__}"
        found[name.removeprefix("sidestep.")] = (info.currsize, info.maxsize)
    return found


def fill_all():
    """Replaces every entry of every cache, FILLS times. The operator is of no use afterwards."""
    from sidestep.history.core.recorder import Recorder
    from sidestep.model.store.table import Table
    from sidestep.steering.core.recent_failures import RecentFailedPods

    gc.unfreeze()
    kinds = (Recorder, Table, RecentFailedPods)
    others = [found for found in gc.get_objects() if type(found) in kinds]
    unused = sorted(cache.place for cache in _bounded() if not cache.samples)
    pod = _parsed_pod(0)

    def stand_in():
        """One pod's record is more than most caches hold in an entry."""
        return "", [msgspec.structs.replace(pod, uid=_uid(), name=_uid())]

    copiers = [(cache, list(map(_copier, cache.samples)) or [stand_in]) for cache in _bounded()]
    memory, added = [_megabytes()], collections.Counter()
    with contextlib.ExitStack() as stack:
        steps = [(cache.place, functools.partial(_fill, cache, copies)) for cache, copies in copiers]
        steps += [(type(other).__name__, functools.partial(_fill_other, other)) for other in others]
        steps.append(("lru_cache", _fill_memoized))
        for cache in _bounded():
            if isinstance(cache, cachetools.TTLCache):
                stack.enter_context(cache.timer)  # This stops its clock, so nothing expires meanwhile.
        for _ in range(FILLS):
            for place, step in steps:
                before = _megabytes()
                step()
                added[place] += _megabytes() - before
            gc.collect()
            memory.append(_megabytes())
        return {"memory": memory, "counts": counts(), "unused": unused, "added": added.most_common()}


def _fill(cache, copiers):
    size = 0
    for copy in itertools.cycle(copiers):
        key, value = copy()
        cache[_uid() if isinstance(key, str) else (key, next(_serial))] = value
        if (size := size + cache.getsizeof(value)) > cache.maxsize:
            return


def _fill_other(owner):
    """These three keep their own limits in a dict."""
    from sidestep.failures.loss import Loss
    from sidestep.history.core.recorder import MAX_LOSSES, Recorder
    from sidestep.model.store import table
    from sidestep.steering.core import recent_failures

    if isinstance(owner, Recorder):
        owner._counted = {
            (uid := _uid()[:8]): Loss(uid=uid, node="n0", at=float(n)) for n in range(MAX_LOSSES)
        }
    elif isinstance(owner, table.Table):
        for _ in range(table._MAX_DELETED):
            owner.remove(_uid())
    else:
        for _ in range(recent_failures._MAX_PENDING):
            owner.add(_parsed_pod(0), 0.0)


def _fill_memoized():
    from sidestep.model.cluster.node import parse_node
    from sidestep.model.crds.detour import detour_name
    from sidestep.model.crds.workload_kinds import PodSetPaths, WorkloadKind
    from sidestep.nodehealth.core.crashes import outcome
    from sidestep.quota.core.adapters.declared import adapter_for

    for number in itertools.islice(_serial, max(f.cache_info().maxsize for f in _memoized())):
        pod = _parsed_pod(number)
        detour_name(pod.controller)
        parse_node({"metadata": {"name": "n0"}, "status": {"nodeInfo": {"kernelVersion": f"6.{number}"}}})
        outcome(f"n{number}", failed=False)
        pod.placement.affinity[0].matches("n0", {"example.com/pool": pod.controller.name})
        kind = {"api_version": "example.com/v1", "kind": f"Kind{number}", "resource": f"kind{number}s"}
        adapter_for(WorkloadKind(**kind, pod_sets=(PodSetPaths(template="spec.template"),)))


def _parsed_pod(workload):
    """A steered pod that shares nothing with those of another workload."""
    from benchmarks import bodies
    from sidestep.model.base.names import EXCLUSIONS
    from sidestep.model.base.times import format_time
    from sidestep.model.pods.pod import parse_pod

    body, name = bodies.pod(workload * bodies.PODS_PER_WORKLOAD, "default", variables=0), f"app-{workload}"
    owner = {"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": name, "controller": True}
    body["metadata"] |= {
        "uid": _uid(),
        "creationTimestamp": format_time(1.7e9 + workload),
        "ownerReferences": [{**owner, "uid": str(uuid.UUID(int=workload))}],
        "annotations": {EXCLUSIONS: json.dumps({"required": [f"n{workload}"]})},
    }
    terms = [{"matchExpressions": [{"key": "example.com/pool", "operator": "In", "values": [name]}]}]
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}
    body["spec"]["affinity"] = {"nodeAffinity": required}
    body["spec"]["containers"][0]["resources"]["requests"]["memory"] = f"{1000 + workload}Ki"
    return parse_pod(body)


def _copier(entry):
    """Returns a function that copies the entry. Copies share only what real entries always do."""
    from sidestep.model.pods.placement import Placement
    from sidestep.nodehealth.core.probes import Probe

    shared, file = [], io.BytesIO()

    class Pickler(pickle.Pickler):
        def persistent_id(self, part):
            interned = type(part) is str and sys.intern(part.encode().decode()) is part
            is_data = isinstance(part, _DATA) or dataclasses.is_dataclass(type(part))
            if interned or isinstance(part, Placement | Probe) or not is_data:
                shared.append(part)
                return len(shared) - 1
            return None

    class Unpickler(pickle.Unpickler):
        persistent_load = staticmethod(shared.__getitem__)

    Pickler(file).dump(entry)
    return lambda: Unpickler(io.BytesIO(file.getvalue())).load()


def _uid():
    return f"{next(_serial):x}"[::-1].ljust(36, "-")


def _megabytes():
    """The heap, after handing back what the operator does every few seconds."""
    ctypes.CDLL(None).malloc_trim(0)
    status = Path("/proc/self/status").read_text()
    return int(status.partition("RssAnon:")[2].split()[0]) * 1024 / 1e6
