"""Wires the claims feature into the operator."""

from sidestep.cluster.claims import REPORTS
from sidestep.handlers.claims.reconciler import Reconciler
from sidestep.handlers.runtime import Runtime
from sidestep.model.claim import Claim


async def install(runtime: Runtime) -> None:
    claims = next((source for source in runtime.sources if source.kind is Claim), None)
    if claims is None:
        return
    await runtime.client.require(REPORTS.resource)
    runtime.sources.append(REPORTS)
    runtime.leader_loops["claims"] = Reconciler(runtime, claims).run
