"""Queues the work that changes to claims, pods and nodes call for, and writes ResourceClaimReports."""

import asyncio
from functools import partial
from typing import Protocol

from sidestep.claims.controller.cases import Case, Cases, CasesRuntime
from sidestep.claims.controller.repairs import Repairs, RepairsRuntime
from sidestep.claims.core.report import NAME, Report, dump_report, report_status
from sidestep.claims.reader import REPORTS
from sidestep.kube.client import ApiError, preconditions
from sidestep.kube.sources import Source
from sidestep.model.cluster.claim import Claim
from sidestep.model.cluster.node import Node
from sidestep.model.pods.pod import Pod
from sidestep.runtime.manager import HasStore, HasWriter
from sidestep.runtime.queue import WorkQueue

# Changes within this many seconds of each other are handled together.
_EVALUATE_DELAY = 0.1
_REPORT_DELAY = 1.0


class ReconcilerRuntime(CasesRuntime, RepairsRuntime, Protocol):
    """The parts of the Runtime that the claim reconciler uses."""


class ReportRuntime(HasStore, HasWriter, Protocol):
    """The parts of the Runtime that writing a ResourceClaimReport uses."""


class Reconciler:
    """Runs three work queues: one evaluates claims, and two repair and report them by namespace."""

    def __init__(self, runtime: ReconcilerRuntime, claims: Source) -> None:
        store = self._store = runtime.store
        self._cases = Cases(runtime, claims.resource, self._on_case)
        self._claim_queue = WorkQueue("claims", self._evaluate, clock=runtime.clock)
        self._repair_queue = WorkQueue(
            "claim-repairs", Repairs(runtime, claims, self._cases).run, workers=2, clock=runtime.clock
        )
        self._report_queue = WorkQueue(
            "claim-reports", partial(publish, runtime, self._cases), workers=2, clock=runtime.clock
        )
        self._claims_by_consumer = store.claims.index(
            lambda claim: [c.uid for c in claim.consumers if c.is_pod]
        )
        store.claims.listen(self._on_claim)
        store.pods.listen(self._on_pod)
        store.nodes.listen(self._on_node)
        store.table(Report).listen(self._on_report)

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(self._report_queue.run(self._seed_reports))
                group.create_task(self._repair_queue.run(lambda: None))
                group.create_task(self._claim_queue.run(self._seed_claims))
        finally:
            self._cases.close_all()

    def _seed_claims(self) -> None:
        for claim in self._store.claims:
            self._claim_queue.add((claim.namespace, claim.name))

    def _seed_reports(self) -> None:
        for report in self._store.table(Report):
            self._queue_report(report.namespace)

    async def _evaluate(self, key: tuple[str, str]) -> None:
        await self._cases.judge(*key)

    def _on_case(self, old: Case | None, new: Case | None) -> None:
        if new:
            self._claim_queue.add((new.claim.namespace, new.claim.name), max(new.again, _EVALUATE_DELAY))
        if new and new.due:
            self._repair_queue.add(new.claim.namespace, _EVALUATE_DELAY)
        if (case := new or old) and (old.entries if old else ()) != (new.entries if new else ()):
            self._queue_report(case.claim.namespace)

    def _queue_claim(self, namespace: str, name: str) -> None:
        self._claim_queue.add((namespace, name), _EVALUATE_DELAY)

    def _queue_report(self, namespace: str) -> None:
        self._report_queue.add(namespace, _REPORT_DELAY)

    def _on_claim(self, old: Claim | None, new: Claim | None) -> None:
        if claim := new or old:
            self._queue_claim(claim.namespace, claim.name)
        for consumer in old.consumers if old else ():
            if not self._claims_by_consumer[consumer.uid]:
                self._cases.departed.pop(consumer.uid, None)

    def _on_pod(self, old: Pod | None, new: Pod | None) -> None:
        if not (pod := new or old):
            return
        held = self._claims_by_consumer[pod.uid]
        if held and not new:
            self._cases.departed[pod.uid] = pod
        for claim in held:
            self._queue_claim(claim.namespace, claim.name)
        for entry in (*pod.claims, *(old.claims if old else ())):
            if entry.name:
                self._queue_claim(pod.namespace, entry.name)

    def _on_node(self, old: Node | None, new: Node | None) -> None:
        """Queue the claims of the node's pods if it came, went or changed labels.

        An allocated claim without a reservation already has a finding, so it is being polled.
        """
        if (node := new or old) and not (old and new and old.labels == new.labels):
            for pod in self._store.pods_on_node[node.name]:
                self._on_pod(None, pod)

    def _on_report(self, old: Report | None, new: Report | None) -> None:
        if report := new or old:
            self._queue_report(report.namespace)


async def publish(runtime: ReportRuntime, cases: Cases, namespace: str) -> None:
    """Create, update or delete the namespace's ResourceClaimReport, so that it lists the current findings."""
    reports = runtime.store.table(Report)
    stored = reports.named(namespace, NAME)
    # A new leader may not have evaluated these claims yet.
    for name in {entry.claim for entry in (stored.entries if stored else ())}:
        if not cases.get(namespace, name):
            await cases.judge(namespace, name)
    entries = [entry for case in cases.within(namespace).values() for entry in case.entries]
    status = report_status(entries)
    if stored and not entries:
        await runtime.writer.delete(REPORTS.resource, stored)
        reports.remove(stored.uid)
    elif stored and stored.status != status:
        patch = {"metadata": preconditions(stored), "status": status}
        REPORTS.put(runtime.store, await runtime.writer.patch(REPORTS.resource, namespace, NAME, patch))
    elif entries and not stored:
        try:
            body = await runtime.writer.create(REPORTS.resource, dump_report(namespace, status))
        except ApiError as error:
            if "NamespaceTerminating" in error.causes:
                return
            raise
        REPORTS.put(runtime.store, body)
