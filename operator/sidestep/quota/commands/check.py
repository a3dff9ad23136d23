"""Reads from the cluster what `sidestep quota` needs, with whatever rights the user has."""

import contextlib
from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from sidestep.cli.output import say
from sidestep.kube import sources
from sidestep.kube.client import ApiError, Client
from sidestep.kube.discovery import server_version
from sidestep.kube.resources import DRA_GROUP, NAMESPACES, POLICIES, Resource
from sidestep.kube.sources import Source
from sidestep.model.device_class import DeviceClass, parse_device_class
from sidestep.model.policy import DEFAULT, parse_policy
from sidestep.model.record import Json
from sidestep.model.store import Store
from sidestep.model.volumes import StorageClass
from sidestep.model.workload_kinds import Kinds
from sidestep.quota.commands.files import Submission
from sidestep.quota.commands.manifests import Manifest
from sidestep.quota.core.adapters.registry import adapter_of, reference_of
from sidestep.quota.core.change import Change, applied, autoscaled
from sidestep.quota.core.charges import DRA_EXTENDED_RESOURCES
from sidestep.quota.core.defaults import Defaults
from sidestep.quota.core.headroom import QuotaHeadroom
from sidestep.quota.core.ledger import NAME, Ledger
from sidestep.quota.core.quotas import Quota, parse_quota
from sidestep.quota.core.usage import NamespaceUsage
from sidestep.quota.core.verdict import Verdict, in_turn, judge
from sidestep.quota.reader import (
    CLASSES,
    LEDGER_SOURCE,
    QUOTAS,
    QuotaState,
    device_class_sources,
    dra_items,
    read_books,
    read_ledger,
    read_survey,
    resource_of,
    with_references,
)

_CLASSES = (*CLASSES, *(source for source in sources.STORAGE if source.kind is StorageClass))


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
    """Return a Store with the cluster-wide settings that decide what pods are charged."""
    store = Store()
    store.server_version = await server_version(client)
    devices = await device_class_sources(client) if store.server_version >= DRA_EXTENDED_RESOURCES else []
    for source in (*_CLASSES, *devices):
        with _if_allowed(source.resource.plural):
            await sources.fill(client, store, [source])
    try:
        if policy := await client.get(POLICIES, "", DEFAULT):
            store.policies.put(parse_policy(policy))
    except ApiError as error:
        # Few users may read policies. A kind that only the policy describes is then reported as unknown.
        if error.status != 403:
            raise
    return store


def classes_in(manifests: Iterable[Manifest]) -> Store:
    """Return a Store with the classes in the files, for a check without a cluster."""
    store = Store()
    devices = Source(
        Resource(DRA_GROUP, "v1", "deviceclasses", "DeviceClass"), DeviceClass, parse_device_class
    )
    by_kind = {(source.resource.group, source.resource.kind): source for source in (*_CLASSES, devices)}
    for manifest in manifests:
        if source := by_kind.get((manifest.group, manifest.body["kind"])):
            with manifest.located() as root:
                # The Store tells objects apart by UID, and files have none.
                name = root["metadata"]["name"].text()
                meta = {"name": name, "uid": name, "annotations": root["metadata"]["annotations"].texts()}
                if not isinstance(root["value"].value, int | None):
                    raise root["value"].wrong("a whole number")
                spec = {"extendedResourceName": root["spec"]["extendedResourceName"].text()}
                if record := source.parse(manifest.body | {"metadata": meta, "spec": spec}):
                    store.table(source.kind).put(record)
    return store


async def _read_state(client: Client, namespace: str, classes: Store) -> QuotaState:
    ledger = Ledger(namespace=namespace, name=NAME)
    with _if_allowed(f"the reservations in {namespace}"):
        ledger = await read_ledger(client, namespace)
    return await read_survey(client, ledger, store=classes)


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
        state = await read_survey(client, ledger, store=classes)
        state.quotas = [quota for quota in quotas if quota.namespace == ledger.namespace]
        headroom[ledger.namespace] = await read_books(client, state, state.defaults(classes))
    return [
        (quota, headroom.get(quota.namespace) or QuotaHeadroom([quota], (), NamespaceUsage()))
        for quota in quotas
    ]


async def check(
    client: Client, namespace: str, submission: Submission, classes: Store, *, kinds: Kinds = ()
) -> list[tuple[Change, Verdict]]:
    """Judge the workloads in order, as the webhook would if all of them had opted in."""
    with contextlib.suppress(ApiError):
        if await client.get(NAMESPACES, "", namespace, metadata_only=True) is None:
            say(f"Warning: the namespace {namespace} does not exist.", err=True)
    state = await _read_state(client, namespace, classes)
    quotas = {quota.name: quota for quota in state.quotas}
    for name, quota in submission.quotas.items():
        quotas[name] = replace(quota, used=quotas[name].used) if name in quotas else quota
    state.quotas = list(quotas.values())
    state.limit_ranges = _overlaid(state.limit_ranges, submission.limit_ranges)
    if state.counts(state.defaults(classes).charges_claims):
        stored = state.claim_templates or await dra_items(client, "ResourceClaimTemplate", namespace)
        state.claim_templates = _overlaid(stored, submission.claim_templates)
    if not quotas:
        say(f"The namespace {namespace} has no ResourceQuota.", err=True)
    defaults = replace(state.defaults(classes), kinds=kinds)
    headroom = (
        await read_books(client, state, defaults) if quotas else QuotaHeadroom([], (), NamespaceUsage())
    )
    changes = [
        applied(namespace, body, await _stored(client, namespace, body, kinds) if quotas else None)
        for body in submission.workloads.values()
    ]
    bodies = [body for change in changes for body in (change.old, change.new)]
    defaults = await with_references(
        client, namespace, bodies, replace(defaults, referenced=submission.referenced)
    )
    return _judge_all(changes, submission, headroom, defaults, client.clock.now())


def check_offline(
    namespace: str, submission: Submission, classes: Store, kinds: Kinds
) -> list[tuple[Change, Verdict]]:
    """Judge the workloads in order, as if the namespace held nothing but what is in the files."""
    state = QuotaState(Ledger(), list(submission.quotas.values()), list(submission.limit_ranges.values()))
    if state.counts(state.defaults(classes).charges_claims):
        state.claim_templates = list(submission.claim_templates.values())
    if not state.quotas:
        say(f"The files have no ResourceQuota for the namespace {namespace}.", err=True)
    absent = dict.fromkeys(filter(None, map(reference_of, submission.workloads.values())))
    defaults = replace(state.defaults(classes), kinds=kinds, referenced=absent | submission.referenced)
    changes = [applied(namespace, body, None) for body in submission.workloads.values()]
    return _judge_all(changes, submission, QuotaHeadroom(state.quotas, (), NamespaceUsage()), defaults, 0)


def _judge_all(
    changes: list[Change], submission: Submission, headroom: QuotaHeadroom, defaults: Defaults, now: float
) -> list[tuple[Change, Verdict]]:
    bounds = submission.autoscalers
    changes = [
        autoscaled(change, *bounds[change.key]) if change.key in bounds else change for change in changes
    ]
    verdicts = in_turn(changes, headroom, defaults, now, bounded=False)
    # An autoscaler acts once everything is applied, so the workloads after its own take room from it too.
    return [
        (
            change,
            replace(verdict, cautions=judge(change, headroom, defaults, now).cautions or verdict.cautions),
        )
        if change.max_replicas
        else (change, verdict)
        for change, verdict in zip(changes, verdicts, strict=True)
    ]


async def _stored(client: Client, namespace: str, body: Json, kinds: Kinds) -> Json | None:
    """Return the workload as the cluster has it, or None if it is to be judged as new."""
    resource, name = resource_of(adapter_of(body, kinds)), body["metadata"]["name"]
    # RBAC answers 403 before the server can say that it lacks the CRD.
    if name and await client.find(resource.api_version, resource.kind):
        try:
            return await client.get(resource, namespace, name)
        except ApiError as error:
            if error.status != 403:
                raise
            say(
                f"Warning: you may not read {resource.kind} {namespace}/{name}, so it is judged as new.",
                err=True,
            )
    return None


def _overlaid(stored: Iterable[Json], given: dict[str, Json]) -> list[Json]:
    return list(({body["metadata"]["name"]: body for body in stored} | given).values())
