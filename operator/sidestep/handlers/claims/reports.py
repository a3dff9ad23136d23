"""Keeps each namespace's ResourceClaimReport equal to its findings."""

from sidestep.claims.report import NAME, Report, dump_report, report_status
from sidestep.cluster.claims import REPORTS
from sidestep.cluster.client import ApiError
from sidestep.cluster.writer import preconditions
from sidestep.handlers.claims.cases import Cases
from sidestep.handlers.runtime import Runtime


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
