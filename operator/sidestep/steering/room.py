"""Whether a pod could be bound right now. It errs towards no, which only makes an exclusion preferred."""

from collections.abc import Collection, Iterable

from sidestep.model.pod import Pod
from sidestep.model.store import Store
from sidestep.steering.eligibility import slots
from sidestep.steering.reach import Reach


def has_room(
    pod: Pod, reach: Reach, eligible: Iterable[str], excluded: Collection[str], store: Store
) -> bool:
    """On an eligible node that is not excluded, preempting nobody, after its waiting steered siblings."""
    if store.partial:
        return False
    siblings = store.pods_by_controller[pod.controller.uid] if pod.controller else ()
    needed = 1 + sum(
        p.uid != pod.uid and p.live and not p.node and bool(p.exclusions.required) for p in siblings
    )
    for name in eligible:
        if name not in excluded:
            needed -= _slots_on(name, pod, reach, store)
            if needed <= 0:
                return True
    return False


def _slots_on(name: str, pod: Pod, reach: Reach, store: Store) -> int:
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
