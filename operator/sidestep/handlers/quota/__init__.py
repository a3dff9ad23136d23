"""Wires the quota feature into the operator."""

from sidestep.cluster.quota import CLASSES, LEDGER_SOURCE, LEDGERS, QUOTAS
from sidestep.cluster.sources import Source
from sidestep.cluster.webhooks import QUOTA_PATH
from sidestep.handlers.quota.metrics import RESERVATIONS
from sidestep.handlers.quota.review import Reviewer
from sidestep.handlers.quota.upkeep import Upkeep
from sidestep.handlers.runtime import Runtime
from sidestep.model.record import identity
from sidestep.quota.ledger import Ledger
from sidestep.quota.quotas import Quota


async def install(runtime: Runtime) -> None:
    await runtime.client.require(LEDGERS)
    # The Store need only know which namespaces have a quota: decisions read the figures live.
    quotas = Source(QUOTAS, Quota, lambda body: Quota(**identity(body)))
    runtime.sources += [quotas, LEDGER_SOURCE, *CLASSES]
    runtime.webhooks[QUOTA_PATH] = Reviewer(runtime).review
    runtime.leader_loops["quota"] = Upkeep(runtime).run
    RESERVATIONS.set_function(lambda: sum(len(ledger.entries) for ledger in runtime.store.table(Ledger)))
