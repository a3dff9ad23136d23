"""Turns changes in the Store into work: judge a claim, then repair and report by namespace."""

import asyncio
from functools import partial

from sidestep.claims.controller.cases import Case, Cases
from sidestep.claims.controller.repairs import Repairs
from sidestep.claims.core.report import NAME, Report, dump_report, report_status
from sidestep.claims.reader import REPORTS
from sidestep.kube.client import ApiError, preconditions
from sidestep.kube.sources import Source
from sidestep.model.claim import Claim
from sidestep.model.node import Node
from sidestep.model.pod import Pod
from sidestep.runtime.manager import Runtime
from sidestep.runtime.queue import WorkQueue

# Changes that come this close together share one piece of work.
_JUDGE_DELAY = 0.1
_REPORT_DELAY = 1.0


class Reconciler:
    def __init__(self, runtime: Runtime, claims: Source) -> None:
        store = self._store = runtime.store
        self._cases = Cases(runtime, claims.resource, self._on_case)
        self._judging = WorkQueue("claims", self._judge)
        self._repairing = WorkQueue("claim-repairs", Repairs(runtime, claims, self._cases).run, workers=2)
        self._reporting = WorkQueue("claim-reports", partial(publish, runtime, self._cases), workers=2)
        self._held_by = store.claims.index(lambda claim: [c.uid for c in claim.consumers if c.is_pod])
        store.claims.listen(self._on_claim)
        store.pods.listen(self._on_pod)
        store.nodes.listen(self._on_node)
        store.table(Report).listen(self._on_report)

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(self._reporting.run(self._seed_reports))
                group.create_task(self._repairing.run(lambda: None))
                group.create_task(self._judging.run(self._seed_claims))
        finally:
            self._cases.close_all()

    def _seed_claims(self) -> None:
        for claim in self._store.claims:
            self._judging.add((claim.namespace, claim.name))

    def _seed_reports(self) -> None:
        for report in self._store.table(Report):
            self._report(report.namespace)

    async def _judge(self, key: tuple[str, str]) -> None:
        await self._cases.judge(*key)

    def _on_case(self, old: Case | None, new: Case | None) -> None:
        if new:
            self._judging.add((new.claim.namespace, new.claim.name), max(new.again, _JUDGE_DELAY))
        if new and new.due:
            self._repairing.add(new.claim.namespace, _JUDGE_DELAY)
        if (case := new or old) and (old.entries if old else ()) != (new.entries if new else ()):
            self._report(case.claim.namespace)

    def _look_at(self, namespace: str, name: str) -> None:
        self._judging.add((namespace, name), _JUDGE_DELAY)

    def _report(self, namespace: str) -> None:
        self._reporting.add(namespace, _REPORT_DELAY)

    def _on_claim(self, old: Claim | None, new: Claim | None) -> None:
        if claim := new or old:
            self._look_at(claim.namespace, claim.name)

    def _on_pod(self, old: Pod | None, new: Pod | None) -> None:
        if not (pod := new or old):
            return
        held = self._held_by[pod.uid]
        if held and not new:
            self._cases.departed[pod.uid] = pod
        for claim in held:
            self._look_at(claim.namespace, claim.name)
        for entry in (*pod.claims, *(old.claims if old else ())):
            if entry.name:
                self._look_at(pod.namespace, entry.name)

    def _on_node(self, old: Node | None, new: Node | None) -> None:
        """Unreserved claims have a finding already, and so are judged again without being told."""
        if (node := new or old) and not (old and new and old.labels == new.labels):
            for pod in self._store.pods_on_node[node.name]:
                self._on_pod(None, pod)

    def _on_report(self, old: Report | None, new: Report | None) -> None:
        if report := new or old:
            self._report(report.namespace)


async def publish(runtime: Runtime, cases: Cases, namespace: str) -> None:
    reports = runtime.store.table(Report)
    stored = reports.named(namespace, NAME)
    # A new leader may not have come to these claims yet.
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
            if error.status == 403 and "is being terminated" in str(error):
                return
            raise
        REPORTS.put(runtime.store, body)
