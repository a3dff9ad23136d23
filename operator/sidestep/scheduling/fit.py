"""Whether a pod could be bound right now. It errs towards no, on which Sidestep does less."""

from collections.abc import Collection, Iterable

from sidestep.model.detour import GROUP_KIND
from sidestep.model.pod import Pod
from sidestep.model.store import Store
from sidestep.model.workload import PodWorkload
from sidestep.scheduling.eligibility import slots
from sidestep.scheduling.topology import NodeConstraints


def places_needed(pod: Pod, subject: PodWorkload, store: Store) -> int:
    """For the pod and its waiting siblings. A Job makes those in bursts, faster than the Store shows them."""
    siblings = store.pods_by_controller[pod.controller.uid] if pod.controller else ()
    if not pod.controller and subject.workload.kind == GROUP_KIND:
        siblings = store.pods_by_group[pod.namespace, subject.workload.name]
    # A StatefulSet makes a pod's replacement only once the pod is gone.
    returns = pod.controller is not None and pod.controller.is_a("apps", "StatefulSet")
    bound = [p.live and bool(p.node) for p in siblings if (p.live or returns) and p.uid != pod.uid]
    return max(1 + len(bound), subject.job.parallelism if subject.job else 0) - sum(bound)


def has_room(
    pod: Pod,
    needed: int,
    reach: NodeConstraints,
    eligible: Iterable[str],
    excluded: Collection[str],
    store: Store,
) -> bool:
    """For `needed` such pods, on eligible nodes that are not excluded, preempting nobody."""
    if store.partial:
        return False
    for name in eligible:
        if name not in excluded:
            needed -= _slots_on(name, pod, reach, store)
            if needed <= 0:
                return True
    return False


def _slots_on(name: str, pod: Pod, reach: NodeConstraints, store: Store) -> int:
    node = store.nodes.named("", name)
    count = slots(pod.requests, node, store.held_on(name)) if node else 0
    if count and pod.placement.choosy:
        # Anti-affinity, spread and host ports mostly set a pod against others of its kind.
        count = int(all(other.placement != pod.placement for other in store.pods_on_node[name]))
    if count and reach.drivers:
        count = min(count, _free_devices(name, reach.drivers, store) // len(pod.claims))
    return count


def _free_devices(node: str, drivers: Collection[str], store: Store) -> int:
    offered = {
        (s.driver, s.pool, d) for s in store.slices_by_node[node] if s.driver in drivers for d in s.devices
    }
    claims = (claim for pool in {device[:2] for device in offered} for claim in store.claims_by_pool[pool])
    return len(offered - {(d.driver, d.pool, d.device) for claim in claims for d in claim.devices})
