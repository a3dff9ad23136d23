"""Checks due repairs against the API server, and writes them."""

import time

from sidestep.claims.controller.cases import Case, Cases
from sidestep.claims.controller.metrics import ABANDONED, REPAIRS
from sidestep.claims.core.findings import Reason
from sidestep.claims.core.messages import announcements
from sidestep.claims.core.repair import Repair, plan_repair, plan_unprotect
from sidestep.claims.core.snapshot import named_nodes, situation_among
from sidestep.claims.reader import live_pods
from sidestep.kube.client import ApiError
from sidestep.kube.resources import NODES
from sidestep.kube.sources import Source
from sidestep.model.claim import Claim, parse_claim
from sidestep.model.pod import Pod
from sidestep.runtime.manager import Runtime, report

# Claims that share one list of their namespace's pods.
BATCH = 50


class Repairs:
    """The Store only says where to look.

    A claim is taken first, its pods are listed after that, and the write holds only for that version of
    the claim. So a pod that the list calls gone is gone, and one that reserves meanwhile fails the write.
    """

    def __init__(self, runtime: Runtime, claims: Source, cases: Cases) -> None:
        self._runtime = runtime
        self._claims = claims
        self._cases = cases

    async def run(self, namespace: str) -> float | None:
        names = [name for name, case in self._cases.within(namespace).items() if case.due][:BATCH]
        batch = [case for name in names if (case := await self._cases.judge(namespace, name)) and case.due]
        if batch:
            pods = await live_pods(self._runtime.client, namespace, [case.claim for case in batch])
            for case in batch:
                try:
                    await self._repair(case, pods)
                except ApiError as error:
                    # One claim that is refused must not hold up the rest, nor be retried at once.
                    report("claim-repairs", error)
                    self._cases.event(case.claim, "RepairFailed", str(error), warning=True)
                    self._cases.patience.forget(case.claim.uid)
                await self._cases.judge(namespace, case.claim.name)
        return 0.1 if len(names) == BATCH else None

    async def _repair(self, case: Case, pods: list[Pod]) -> None:
        claim, store = case.claim, self._runtime.store
        situation = situation_among(claim, pods, store)
        repair = plan_repair(
            situation, case.due, time.time(), release_idle=store.defaults.release_idle_claims
        )
        if repair is None or await self._node_is_back(repair):
            ABANDONED.labels("overturned").inc()
            self._cases.patience.forget(claim.uid)
            return
        if not (written := await self._write(repair)):
            return
        self._cases.patience.repaired(repair, time.monotonic())
        for finding in repair.findings:
            REPAIRS.labels(finding.reason).inc()
        for reason, message in announcements(repair):
            self._cases.event(claim, reason, message)
        if repair.deallocates and (sequel := plan_unprotect(written)):
            await self._write(sequel)

    async def _write(self, repair: Repair) -> Claim | None:
        """Returns the claim as written. None if it had changed, and the Store then has it afresh."""
        claim, store, resource = repair.before, self._runtime.store, self._claims.resource
        try:
            body = await self._runtime.writer.patch(
                resource, claim.namespace, claim.name, repair.patch, repair.subresource, enforcing=True
            )
        except ApiError as error:
            if not error.overtaken:
                raise
            ABANDONED.labels("conflict").inc()
            self._cases.patience.conflicted(claim.uid)
            await self._read_again(claim)
            return None
        store.claims.put(written := parse_claim(body))
        if repair.after.deleting and not repair.after.finalizers:
            store.claims.remove(claim.uid)
        return written

    async def _node_is_back(self, repair: Repair) -> bool:
        """Whether a node that the Store calls gone exists after all."""
        if repair.findings[0].reason is Reason.PINNED:
            for name in named_nodes(repair.before):
                known = self._runtime.store.nodes.named("", name)
                if not known and await self._runtime.client.get(NODES, "", name, metadata_only=True):
                    return True
        return False

    async def _read_again(self, claim: Claim) -> None:
        store = self._runtime.store
        if body := await self._runtime.client.get(self._claims.resource, claim.namespace, claim.name):
            self._claims.put(store, body)
        else:
            store.claims.remove(claim.uid)
