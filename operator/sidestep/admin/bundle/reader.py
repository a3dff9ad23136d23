"""Reads a bundle's contents from the cluster, within bounds. What cannot be read is noted and skipped."""

import asyncio
import contextlib
import importlib.metadata
import json
import platform
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import aiohttp

from sidestep.admin.bundle import shapes
from sidestep.admin.bundle.contents import Contents
from sidestep.admin.bundle.redaction import Redactor
from sidestep.kube import crds, pause, resources
from sidestep.kube.client import ApiError, Client
from sidestep.kube.resources import Resource
from sidestep.model.base import names
from sidestep.model.base.record import Json

MAX_OBJECTS = 1000
MAX_LISTED = 20_000
MAX_PODS_WITH_LOGS = 6
MAX_LOG_BYTES = 1 << 20
_MAX_LOG_LINES = 10_000
_LOG_TIMEOUT = 20
_NAME = "sidestep"


def _newest(body: Json) -> str:
    return str(body.get("lastTimestamp") or body["metadata"].get("creationTimestamp"))


@dataclass(frozen=True)
class _Listing:
    file: str
    holds: str
    resource: Resource
    shape: shapes.Shape
    # The query's namespace and selectors.
    where: dict[str, str] = field(default_factory=dict)
    wanted: Callable[[Json], bool] = lambda body: True
    # These come first, and then the newest, so that they stay when there are too many.
    urgent: Callable[[Json], bool] = lambda body: False
    # Whether the objects have pod templates, whose values must not appear in any text either.
    has_templates: bool = False


async def read(client: Client, namespace: str, redactor: Redactor) -> Contents:
    """Read everything but doctor's findings. The Redactor is shown each pod template on the way."""
    reader = _Reader(client, namespace, redactor)
    await reader.versions()
    unwell = await reader.own_kinds()
    await reader.nodes(unwell)
    await reader.events()
    await reader.logs(await reader.installation())
    return reader.contents


class _Reader:
    def __init__(self, client: Client, namespace: str, redactor: Redactor) -> None:
        self.contents = Contents()
        self._client = client
        self._namespace = namespace
        self._redactor = redactor

    @contextlib.contextmanager
    def _noting_failure(self, what: str) -> Iterator[None]:
        try:
            yield
        except ApiError as error:
            self.contents.miss(what, str(error), forbidden=error.status == 403)

    async def versions(self) -> None:
        found: Json = {
            "command": importlib.metadata.version("sidestep"),
            "python": platform.python_version(),
            "platform": f"{platform.system()} {platform.machine()}",
        }
        with self._noting_failure("the version of Kubernetes"):
            found["kubernetes"] = shapes.copy(await self._client.request("GET", "/version"), shapes.VERSION)
        holds = (
            "This command's and the cluster's versions. The operator's is its image, in operator/pods.json"
        )
        self.contents.add("versions.json", holds, found)

    async def own_kinds(self) -> set[str]:
        """Read every kind of Sidestep's, and return the names of the nodes that are not Healthy."""

        def unwell(body: Json) -> bool:
            return (body.get("status") or {}).get("state") not in (None, "Healthy")

        found: list[Json] = []
        for plural, spec in crds.shipped().items():
            kind, version = spec["names"]["kind"], spec["versions"][0]["name"]
            resource = Resource(names.GROUP, version, plural, kind, spec["scope"] == "Namespaced")
            listing = _Listing(
                f"resources/{plural}.json",
                f"Each {kind}",
                resource,
                shapes.of_crd(plural),
                urgent=unwell,
                has_templates=resource == resources.POLICIES,
            )
            found += filter(unwell, await self._list(listing))
        return {body["metadata"]["name"] for body in found}

    async def nodes(self, unwell: set[str]) -> None:
        def urgent(node: Json) -> bool:
            conditions = node["status"].get("conditions") or ()
            odd = any((c["type"] == "Ready") != (c["status"] == "True") for c in conditions)
            return odd or node["metadata"]["name"] in unwell

        holds = "The nodes' conditions, taints and versions, those in trouble first"
        await self._list(_Listing("nodes.json", holds, resources.NODES, shapes.NODE, urgent=urgent))

    async def events(self) -> None:
        def about_ours(event: Json) -> bool:
            return str(event["involvedObject"].get("name")).startswith(_NAME)

        kind = resources.EVENTS, shapes.EVENT
        holds, where = "The events that Sidestep has posted, newest first", {"fields": f"source={_NAME}"}
        await self._list(_Listing("events.json", holds, *kind, where))
        holds, where = "The events about the operator and its probe pods", {"namespace": self._namespace}
        await self._list(_Listing("operator/events.json", holds, *kind, where, about_ours))

    async def installation(self) -> list[Json]:
        """Read the objects that run the operator, and return its pods, newest first."""
        home, named = {"namespace": self._namespace}, {"fields": f"metadata.name={_NAME}"}
        replicas, probes = (
            {**home, "labels": s} for s in (f"app.kubernetes.io/name={_NAME}", names.PROBE_LABEL)
        )
        paused = {**home, "fields": f"metadata.name={pause.NAME}"}
        found = {}
        for name, holds, resource, shape, where in (
            (
                "deployment",
                "The operator's Deployment",
                resources.DEPLOYMENTS,
                shapes.DEPLOYMENT,
                home | named,
            ),
            ("pods", "The operator's pods", resources.PODS, shapes.POD, replicas),
            ("probe-pods", "The probe pods that exist now", resources.PODS, shapes.POD, probes),
            ("lease", "The leader's Lease", resources.LEASES, shapes.LEASE, home | named),
            ("pause", "The Lease that holds a pause", resources.LEASES, shapes.LEASE, paused),
            ("mutating", "The mutating webhooks", resources.MUTATING_WEBHOOKS, shapes.WEBHOOKS, named),
            ("validating", "The validating webhooks", resources.VALIDATING_WEBHOOKS, shapes.WEBHOOKS, named),
        ):
            # A probe pod's values are either a policy's, or the addresses that a check's message names.
            templates = name in ("deployment", "pods")
            found[name] = await self._list(
                _Listing(f"operator/{name}.json", holds, resource, shape, where, has_templates=templates)
            )
        return found["pods"]

    async def _list(self, listing: _Listing) -> list[Json]:
        """Add a file with the listing's first MAX_OBJECTS, and return those. A failed page keeps the rest."""
        best: list[tuple[tuple[bool, str], Json]] = []
        listed, count, whole = 0, 0, False
        namespace, labels, fields = (listing.where.get(key, "") for key in ("namespace", "labels", "fields"))
        try:
            async for page in self._client.pages(listing.resource, namespace, labels=labels, fields=fields):
                bodies = list(filter(listing.wanted, page["items"] or ()))
                if listing.has_templates:
                    self._redactor.learn([_templates_in(body) for body in bodies])
                for body in bodies:
                    copied = shapes.copy(body, listing.shape)
                    assert isinstance(copied, dict)
                    best.append(((listing.urgent(body), _newest(body)), copied))
                best = sorted(best, key=lambda entry: entry[0], reverse=True)[:MAX_OBJECTS]
                listed, count = listed + len(page["items"] or ()), count + len(bodies)
                whole = not page["metadata"].get("continue")
                if listed >= MAX_LISTED:
                    break
        except ApiError as error:
            why = "its CRD is not installed" if error.status == 404 else str(error)
            self.contents.miss(listing.file, why, forbidden=error.status == 403)
            if not best:
                return []
        kept = [body for _, body in best]
        self.contents.add_list(listing.file, listing.holds, kept, count, whole=whole)
        return kept

    async def logs(self, pods: list[Json]) -> None:
        """Read the logs of the operator's container, and of its run before the last restart."""
        if not pods:
            self.contents.miss("logs", f"no pod of the operator was found in {self._namespace}")
        # Evicted pods can pile up, and must not crowd out those that run.
        pods = sorted(pods, key=lambda pod: pod["status"].get("phase") != "Running")
        if older := len(pods[MAX_PODS_WITH_LOGS:]):
            self.contents.miss("logs", f"{older} more pod(s) are over the limit of {MAX_PODS_WITH_LOGS}")
        async with self._client.credentials.session() as session:
            reads = []
            for pod in pods[:MAX_PODS_WITH_LOGS]:
                statuses = pod["status"].get("containerStatuses") or ()
                restarted = any(s["name"] == _NAME and s.get("lastState") for s in statuses)
                runs = (False, True) if restarted else (False,)
                reads += [self._log(session, pod["metadata"]["name"], previous=run) for run in runs]
            await asyncio.gather(*reads)

    async def _log(self, session: aiohttp.ClientSession, pod: str, *, previous: bool) -> None:
        file = f"logs/{pod}{'.previous' if previous else ''}.log"
        url = self._client.credentials.server + resources.PODS.path(self._namespace, pod, "log")
        query = {"container": _NAME, "tailLines": str(_MAX_LOG_LINES), "previous": str(previous).lower()}
        with self._noting_failure(file):
            log, cut = await read_tail(session, url, query)
            holds = "The operator's log" + (", before its last restart" if previous else "")
            self.contents.add_log(file, holds, log, cut=cut or log.count("\n") >= _MAX_LOG_LINES)


async def read_tail(session: aiohttp.ClientSession, url: str, query: dict[str, str]) -> tuple[str, bool]:
    """Return the last whole lines of a log that fit MAX_LOG_BYTES, and whether there was more.

    The API's `limitBytes` would keep the start instead, and a Client reads only JSON.
    """
    tail, cut, limit = bytearray(), False, aiohttp.ClientTimeout(total=_LOG_TIMEOUT)
    try:
        async with session.get(url, params=query, timeout=limit, allow_redirects=False) as response:
            async for chunk in response.content.iter_any():
                tail += chunk
                cut = cut or len(tail) > MAX_LOG_BYTES
                del tail[:-MAX_LOG_BYTES]
    except (aiohttp.ClientError, TimeoutError) as error:
        raise ApiError(0, str(error) or f"no answer in {_LOG_TIMEOUT} s") from None
    # Half a line could hold half a token, which nothing would recognize.
    text = (tail.partition(b"\n")[2] if cut else tail).decode(errors="replace")
    if response.status == 204:
        raise ApiError(204, "the pod is on no node yet")
    if response.status != 200:
        with contextlib.suppress(ValueError, TypeError, KeyError):
            text = str(json.loads(text)["message"])
        raise ApiError(response.status, text or str(response.reason))
    return text, cut


def _templates_in(body: Json) -> object:
    """Return the parts of a policy, Deployment or pod that can have variables and arguments."""
    return body.get("spec"), (body.get("status") or {}).get("lastGoodSpec")
