"""Wires the claims feature into the operator."""

import logging

from sidestep.cluster.claims import REPORTS
from sidestep.handlers.claims.reconciler import Reconciler
from sidestep.handlers.runtime import Runtime
from sidestep.model.claim import Claim

log = logging.getLogger(__name__)


async def install(runtime: Runtime) -> None:
    claims = next((source for source in runtime.sources if source.kind is Claim), None)
    if claims is None:
        log.info("The cluster serves no ResourceClaims, so there are none to reconcile")
        return
    await runtime.client.require(REPORTS.resource)
    log.info("Reconciling the ResourceClaims of %s", claims.resource.api_version)
    runtime.sources.append(REPORTS)
    runtime.leader_loops["claims"] = Reconciler(runtime, claims).run
