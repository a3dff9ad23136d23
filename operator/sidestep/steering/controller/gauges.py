"""Figures about all Detours together: gauges, and suspect nodes."""

import time
from collections import Counter

from sidestep.evidence.suspects import suspect_nodes
from sidestep.runtime.manager import Runtime
from sidestep.steering.controller import metrics


async def survey(runtime: Runtime) -> None:
    store, now = runtime.store, time.time()
    avoided = [records for detour in store.detours if (records := detour.avoided(now))]
    suspects = suspect_nodes(store, now)
    metrics.DETOURS.set(len(avoided))
    metrics.AVOIDED.set(len({record.name for records in avoided for record in records}))
    metrics.SUSPECT.set(len(suspects))
    metrics.INVALID_POLICIES.set(sum(bool(policy.problem) for policy in store.policies))
    conditions = (c for detour in store.detours for c in detour.conditions if c.type == "EvictionBlocked")
    metrics.BLOCKED.clear()
    for reason, count in Counter(c.reason for c in conditions if c.status == "True").items():
        metrics.BLOCKED.labels(reason).set(count)
    for name in suspects:
        if node := store.nodes.named("", name):
            text = f"Several workloads avoid this node and run elsewhere; see `sidestep explain node/{name}`"
            runtime.writer.event(node.ref, "", "NodeSuspect", text, warning=True)
