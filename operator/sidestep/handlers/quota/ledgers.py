"""What the webhook and the leader both do with a namespace's ledger."""

from collections.abc import Sequence

from sidestep.cluster.client import ApiError
from sidestep.cluster.quota import LEDGERS, Survey
from sidestep.handlers.runtime import Runtime
from sidestep.quota.ledger import Entry, Ledger, ledger_body

# Listing more pods than this would take too much of a review's 2 s.
MAX_CENSUS = 1000


def crowded(runtime: Runtime, survey: Survey) -> bool:
    pods = runtime.store.pods.within(survey.ledger.namespace)
    if len(pods) <= MAX_CENSUS:
        return False
    return survey.counts_finished_pods or sum(not pod.finished for pod in pods) > MAX_CENSUS


async def swap(runtime: Runtime, ledger: Ledger, entries: Sequence[Entry]) -> bool:
    """False if someone else has written since `ledger` was read."""
    writer = runtime.writer
    try:
        if not entries:
            await writer.delete(LEDGERS, ledger, any_replica=True)
        elif ledger.uid:
            await writer.replace(LEDGERS, ledger_body(ledger, entries), any_replica=True)
        else:
            await writer.create(LEDGERS, ledger_body(ledger, entries), any_replica=True)
    except ApiError as error:
        if error.status == 409 or (error.status == 404 and ledger.uid):
            return False
        raise
    return True
