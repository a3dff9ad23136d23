"""Checks whether a pod fits on a node now. When unsure it answers no, so that Sidestep evicts less."""

from collections.abc import Collection, Iterable

from sidestep.model.detour import GROUP_KIND
from sidestep.model.pod import Pod
from sidestep.model.store import Store
from sidestep.model.workload import PodWorkload
from sidestep.scheduling.eligibility import slots
from sidestep.scheduling.topology import NodeConstraints


def places_needed(pod: Pod, subject: PodWorkload, store: Store) -> int:
    """Return how many pods need a node: this one, and its siblings that are not bound yet.

    A Job creates pods in bursts, faster than the watch reports them, so its parallelism counts in full.
    """
    siblings = store.pods_by_controller[pod.controller.uid] if pod.controller else ()
    if not pod.controller and subject.workload.kind == GROUP_KIND:
        siblings = store.pods_by_group[pod.namespace, subject.workload.name]
    # A StatefulSet makes a pod's replacement only once the pod is gone.
    is_stateful = pod.controller is not None and pod.controller.is_a("apps", "StatefulSet")
    bound = [p.live and bool(p.node) for p in siblings if (p.live or is_stateful) and p.uid != pod.uid]
    return max(1 + len(bound), subject.job.parallelism if subject.job else 0) - sum(bound)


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
    count = slots(pod.requests, node, store.held_on(name)) if node else 0
    if count and pod.placement.choosy:
        # Anti-affinity, spread and host ports usually keep replicas apart, so assume one per node.
        count = int(all(other.placement != pod.placement for other in store.pods_on_node[name]))
    if count and reach.drivers:
        count = min(count, _free_devices(name, reach.drivers, store) // len(pod.claims))
    return count


def _free_devices(node: str, drivers: Collection[str], store: Store) -> int:
    """Count the node's devices of these drivers that no ResourceClaim has allocated."""
    offered = {
        (s.driver, s.pool, d) for s in store.slices_by_node[node] if s.driver in drivers for d in s.devices
    }
    claims = (claim for pool in {device[:2] for device in offered} for claim in store.claims_by_pool[pool])
    return len(offered - {(d.driver, d.pool, d.device) for claim in claims for d in claim.devices})
