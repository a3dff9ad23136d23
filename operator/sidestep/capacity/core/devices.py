"""Counts DRA devices by node, from ResourceSlices and the allocations of claims."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from sidestep.capacity.core.hardware import DRA_PREFIX, is_gpu
from sidestep.model.claim import Claim, pools_of
from sidestep.model.device_slice import DeviceSlice, DeviceTaintRule
from sidestep.model.quantity import ONE
from sidestep.model.store import Store
from sidestep.scheduling.devices import is_usable

# A driver and the name of one of its pools.
Pool = tuple[str, str]


@dataclass
class Share:
    """The devices of one pool on one node, counted in nano-units like any other resource."""

    resource: str
    product: str
    offered: int = 0
    taken: int = 0
    # The part of `taken` that belongs to the namespace or phases that the report selects.
    selected: int = 0
    # Not taken, but tainted or partitioned.
    unusable: int = 0


class Devices:
    """Counts devices by node, and recounts only the pools that change.

    Devices that are not local to a node are counted under the node name "".
    """

    def __init__(self, store: Store, selects: Callable[[Claim], bool]) -> None:
        self._store = store
        self._selects = selects
        self._slices = store.slices_by_pool
        self._claims = store.claims_by_pool
        self._stale: set[Pool] = {(s.driver, s.pool) for s in store.slices}
        self._nodes_of: dict[Pool, list[str]] = {}
        self._shares: dict[str, dict[Pool, Share]] = {}
        store.slices.listen(self._slice_changed)
        store.taint_rules.listen(self._rule_changed)
        store.claims.listen(self._claim_changed)

    def on(self, node: str) -> list[Share]:
        return list(self._shares.get(node, {}).values())

    def gpu_product(self, node: str) -> str:
        return min((s.product for s in self.on(node) if s.product and is_gpu(s.resource)), default="")

    def settle(self) -> set[str]:
        """Recount the pools that have changed, and return the names of their nodes."""
        touched: set[str] = set()
        while self._stale:
            pool = self._stale.pop()
            for node in self._nodes_of.pop(pool, ()):
                touched.add(node)
                del self._shares[node][pool]
                if not self._shares[node]:
                    del self._shares[node]
            for node, share in self._count(pool).items():
                touched.add(node)
                self._shares.setdefault(node, {})[pool] = share
                self._nodes_of.setdefault(pool, []).append(node)
        return touched

    def _count(self, pool: Pool) -> dict[str, Share]:
        # Several claims can share a device. Admin access does not take it from others.
        holders = [
            (device.device, self._selects(claim))
            for claim in self._claims[pool]
            for device in claim.devices
            if (device.driver, device.pool) == pool and not device.admin_access
        ]
        taken, selected = {name for name, _ in holders}, {name for name, chosen in holders if chosen}
        # While a driver rewrites a pool, slices of its older generation are still around.
        newest = max((s.generation for s in self._slices[pool]), default=0)
        shares: dict[str, Share] = {}
        seen: set[str] = set()
        for part in sorted(self._slices[pool], key=lambda s: s.name):
            nodes = part.device_nodes or (part.node,) * len(part.devices)
            for name, node in zip(part.devices, nodes, strict=True):
                if part.generation == newest and name not in seen:
                    seen.add(name)
                    share = shares.setdefault(node, Share(DRA_PREFIX + part.driver, part.product))
                    share.offered += ONE
                    share.taken += ONE * (name in taken)
                    share.selected += ONE * (name in selected)
                    share.unusable += ONE * (name not in taken and not is_usable(part, name, self._store))
        return shares

    def _slice_changed(self, old: DeviceSlice | None, new: DeviceSlice | None) -> None:
        self._stale.update((s.driver, s.pool) for s in (old, new) if s)

    def _rule_changed(self, old: DeviceTaintRule | None, new: DeviceTaintRule | None) -> None:
        for driver, pool, _ in filter(None, {rule.selector for rule in (old, new) if rule}):
            self._stale.update(p for p in self._nodes_of if driver in ("", p[0]) and pool in ("", p[1]))

    def _claim_changed(self, old: Claim | None, new: Claim | None) -> None:
        self._stale.update(pool for claim in (old, new) if claim for pool in pools_of(claim))


def devices_of(claims: list[Claim]) -> dict[str, int]:
    """Count the devices allocated to these claims, by resource name."""
    held = {(d.driver, d.pool, d.device) for claim in claims for d in claim.devices if not d.admin_access}
    counts = Counter(DRA_PREFIX + driver for driver, _, _ in held)
    return {resource: count * ONE for resource, count in counts.items()}
