"""Checks whether a pod fits on a node now. When unsure it answers no, so that Sidestep evicts less."""

from collections.abc import Collection, Iterable

from sidestep.model.crds.detour import GROUP_KIND
from sidestep.model.pods.pod import Pod
from sidestep.model.store.store import Store
from sidestep.model.workloads.workload import PodWorkload
from sidestep.scheduling.devices import free_devices, split_requests
from sidestep.scheduling.eligibility import slots
from sidestep.scheduling.topology import NodeConstraints


def places_needed(pod: Pod, workload: PodWorkload, store: Store) -> int:
    """Return how many pods need a node: this one, and its siblings that are not bound yet.

    A Job creates pods in bursts, faster than the watch reports them, so its parallelism counts in full.
    """
    bound, unbound = _siblings(pod, workload, store)
    return max(1 + unbound, workload.job.parallelism - bound if workload.job else 0)


def _siblings(pod: Pod, workload: PodWorkload, store: Store) -> tuple[int, int]:
    """Return how many of the pod's siblings have a node, and how many need one."""
    if not pod.controller:
        is_group = workload.ref.kind == GROUP_KIND
        group = store.pods_by_group[pod.namespace, workload.ref.name] if is_group else ()
        placed = [bool(p.node) for p in group if p.live and p.uid != pod.uid]
        return placed.count(True), placed.count(False)
    uid, stored = pod.controller.uid, store.pods.get(pod.uid)
    own = [stored] if stored and stored.controller and stored.controller.uid == uid else []
    bound, unbound = (
        store.live_pods_of(uid, bound=has_node) - sum(p.live and bool(p.node) == has_node for p in own)
        for has_node in (True, False)
    )
    # A StatefulSet makes a pod's replacement only once the pod is gone.
    if pod.controller.is_a("apps", "StatefulSet"):
        unbound = len(store.pods_by_controller[uid]) - len(own) - bound
    return bound, unbound


def may_preempt(pod: Pod, store: Store) -> bool:
    """Check whether the scheduler could end another user's pod to make room for this one."""
    return pod.preempts and pod.priority > store.lowest_priority


def has_room(
    pod: Pod,
    needed: int,
    reach: NodeConstraints,
    eligible: Iterable[str],
    excluded: Collection[str],
    store: Store,
) -> bool:
    """Check whether `needed` such pods fit on the eligible nodes outside `excluded`, without preemption.

    The answer is no if only some namespaces are watched, since the nodes' usage is then unknown.
    """
    if store.partial:
        return False
    for name in eligible:
        if name not in excluded:
            needed -= _pods_that_fit(name, pod, reach, store)
            if needed <= 0:
                return True
    return False


def _pods_that_fit(name: str, pod: Pod, reach: NodeConstraints, store: Store) -> int:
    """Return how many more pods like this one fit on the node."""
    node = store.nodes.named("", name)
    if node is None:
        return 0
    rest, devices = split_requests(pod.requests, node, store)
    count = slots(rest, node, store.held_on(name))
    if count and pod.placement.one_per_node:
        count = int(all(other.placement != pod.placement for other in store.pods_on_node[name]))
    if count and reach.drivers:
        # Its claims and its extended resources may draw on the same devices.
        needed = len(pod.claims) + sum(devices.get(driver, 0) for driver in reach.drivers)
        count = min(count, free_devices(name, reach.drivers, store) // needed)
    for driver, needed in devices.items():
        count = min(count, free_devices(name, (driver,), store) // needed)
    return count
