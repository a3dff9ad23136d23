"""Reads from the cluster what `sidestep quota` needs, with whatever rights the user has."""

import contextlib
from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from sidestep.cli.output import say
from sidestep.kube import sources
from sidestep.kube.client import ApiError, Client
from sidestep.kube.resources import NAMESPACES
from sidestep.model.record import Json
from sidestep.model.store import Store
from sidestep.model.volumes import StorageClass
from sidestep.quota.commands.files import Submission
from sidestep.quota.core.change import Change, applied
from sidestep.quota.core.charges import is_claim_key
from sidestep.quota.core.headroom import QuotaHeadroom
from sidestep.quota.core.ledger import NAME, Ledger
from sidestep.quota.core.quotas import Quota, parse_quota
from sidestep.quota.core.usage import NamespaceUsage
from sidestep.quota.core.verdict import Verdict, in_turn
from sidestep.quota.reader import (
    CLASSES,
    LEDGER_SOURCE,
    QUOTAS,
    WORKLOADS,
    QuotaState,
    dra_items,
    read_books,
    read_ledger,
    read_survey,
)


@contextlib.contextmanager
def _if_allowed(what: str) -> Iterator[None]:
    """Turn a 403 into a warning, so that a user with rights in one namespace still gets an answer."""
    try:
        yield
    except ApiError as error:
        if error.status != 403:
            raise
        say(f"Warning: you may not read {what}, so the answer leaves them out.", err=True)


async def read_classes(client: Client) -> Store:
    store = Store()
    for source in (*CLASSES, *(s for s in sources.STORAGE if s.kind is StorageClass)):
        with _if_allowed(source.resource.plural):
            await sources.fill(client, store, [source])
    return store


async def _read_state(client: Client, namespace: str) -> QuotaState:
    ledger = Ledger(namespace=namespace, name=NAME)
    with _if_allowed(f"the reservations in {namespace}"):
        ledger = await read_ledger(client, namespace)
    return await read_survey(client, ledger)


async def standing(client: Client, namespace: str, selector: str) -> list[tuple[Quota, QuotaHeadroom]]:
    """Return each quota with its headroom. Pods are listed only in namespaces that have reservations."""
    store = Store()
    with _if_allowed("reservations"):
        await sources.fill(client, store, [LEDGER_SOURCE], namespace)
    ledgers = store.table(Ledger)
    quotas = [parse_quota(body) for body in await client.items(QUOTAS, namespace, labels=selector)]
    classes = await read_classes(client) if ledgers else Store()
    headroom = {}
    for ledger in ledgers:
        state = await read_survey(client, ledger)
        state.quotas = [quota for quota in quotas if quota.namespace == ledger.namespace]
        headroom[ledger.namespace] = await read_books(client, state, state.defaults(classes))
    return [
        (quota, headroom.get(quota.namespace) or QuotaHeadroom([quota], (), NamespaceUsage()))
        for quota in quotas
    ]


async def check(
    client: Client, namespace: str, submission: Submission, classes: Store
) -> list[tuple[Change, Verdict]]:
    """Judge the workloads in order, as the webhook would if all of them had opted in."""
    with contextlib.suppress(ApiError):
        if await client.get(NAMESPACES, "", namespace, metadata_only=True) is None:
            say(f"Warning: the namespace {namespace} does not exist.", err=True)
    state = await _read_state(client, namespace)
    quotas = {quota.name: quota for quota in state.quotas}
    for name, quota in submission.quotas.items():
        quotas[name] = replace(quota, used=quotas[name].used) if name in quotas else quota
    state.quotas = list(quotas.values())
    state.limit_ranges = _overlaid(state.limit_ranges, submission.limit_ranges)
    if state.counts(is_claim_key):
        stored = state.claim_templates or await dra_items(client, "ResourceClaimTemplate", namespace)
        state.claim_templates = _overlaid(stored, submission.claim_templates)
    if not quotas:
        say(f"The namespace {namespace} has no ResourceQuota.", err=True)
    defaults = state.defaults(classes)
    headroom = (
        await read_books(client, state, defaults) if quotas else QuotaHeadroom([], (), NamespaceUsage())
    )
    changes = [
        applied(namespace, body, await _stored(client, namespace, body) if quotas else None)
        for body in submission.workloads.values()
    ]
    return list(
        zip(changes, in_turn(changes, headroom, defaults, client.clock.now(), bounded=False), strict=True)
    )


async def _stored(client: Client, namespace: str, body: Json) -> Json | None:
    resource, name = WORKLOADS[body["kind"]], body["metadata"]["name"]
    # RBAC answers 403 before the server can say that it has no Spark CRDs.
    if not (name and await client.find(resource.api_version, resource.kind)):
        return None
    return await client.get(resource, namespace, name)


def _overlaid(stored: Iterable[Json], given: dict[str, Json]) -> list[Json]:
    return list(({body["metadata"]["name"]: body for body in stored} | given).values())
