"""Plain JSON calls to the API server."""

import contextlib
from collections.abc import AsyncIterator, Mapping

import aiohttp
import msgspec
from cachetools import TTLCache

from sidestep.kube.clock import SYSTEM_CLOCK, Clock
from sidestep.kube.credentials import Credentials
from sidestep.kube.resources import DRA_GROUP, DRA_VERSIONS, Resource, api_root
from sidestep.model.errors import SidestepError
from sidestep.model.record import Json, Record, clip

PAGE_SIZE = 500
_METADATA = "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1,application/json"


class ApiError(SidestepError):
    """A refusal with its HTTP status, or no answer at all, with status 0."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status

    @property
    def overtaken(self) -> bool:
        """Someone else changed or deleted the object first."""
        return self.status in (404, 409)


def if_unchanged(version: int | str) -> Json:
    """The operation that fails a JSON patch with a conflict if the object has a newer resourceVersion."""
    return {"op": "replace", "path": "/metadata/resourceVersion", "value": str(version)}


class Client:
    """The operator's writes go through the Writer, not through this."""

    def __init__(
        self, credentials: Credentials, session: aiohttp.ClientSession, *, clock: Clock = SYSTEM_CLOCK
    ) -> None:
        self.clock = clock
        self.credentials = credentials
        self._session = session
        self._discovered: TTLCache[str, list[Resource]] = TTLCache(maxsize=256, ttl=30)

    async def request(
        self,
        method: str,
        path: str,
        body: object = None,
        *,
        params: Mapping[str, str] | None = None,
        headers: Mapping[str, str] | None = None,
        timeout: float = 15,
    ) -> Json:
        server = self.credentials.server
        try:
            async with self._session.request(
                method,
                server + path,
                params=params,
                data=None if body is None else msgspec.json.encode(body),
                headers={"Content-Type": "application/json", "Accept": "application/json", **(headers or {})},
                timeout=aiohttp.ClientTimeout(total=timeout, connect=5),
                allow_redirects=False,
            ) as response:
                data = await response.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            cause = getattr(error, "strerror", None) or str(error) or "no answer in time"
            raise ApiError(0, f"cannot reach the cluster at {server}: {cause}") from None
        try:
            answer = msgspec.json.decode(data, type=dict)
        except msgspec.MsgspecError:
            status = response.status if response.status >= 300 else 0
            raise ApiError(status, f"{server} answered {response.status}: {data[:80]!r}") from None
        if response.status == 401:
            raise ApiError(401, f"the cluster at {server} does not accept these credentials")
        if response.status >= 300:
            raise ApiError(response.status, clip(str(answer.get("message") or response.reason), 1024))
        return answer

    async def get(
        self, resource: Resource, namespace: str, name: str, *, metadata_only: bool = False
    ) -> Json | None:
        """None if there is no such object."""
        headers = {"Accept": _METADATA} if metadata_only else None
        try:
            return await self.request("GET", resource.path(namespace, name), headers=headers)
        except ApiError as error:
            if error.status == 404:
                return None
            raise

    async def pages(
        self, resource: Resource, namespace: str = "", *, labels: str = "", fields: str = ""
    ) -> AsyncIterator[Json]:
        params = {"limit": str(PAGE_SIZE), "labelSelector": labels, "fieldSelector": fields}
        while True:
            page = await self.request("GET", resource.path(namespace), params=params, timeout=60)
            yield page
            if not (token := page["metadata"].get("continue")):
                return
            params["continue"] = token

    async def items(
        self, resource: Resource, namespace: str = "", *, labels: str = "", fields: str = ""
    ) -> list[Json]:
        pages = self.pages(resource, namespace, labels=labels, fields=fields)
        return [item async for page in pages for item in page["items"] or ()]

    async def create(self, resource: Resource, body: Json) -> Json:
        return await self.request("POST", resource.path(body["metadata"].get("namespace", "")), body)

    async def replace(self, resource: Resource, body: Json, subresource: str = "") -> Json:
        meta = body["metadata"]
        return await self.request(
            "PUT", resource.path(meta.get("namespace", ""), meta["name"], subresource), body
        )

    async def patch(
        self, resource: Resource, namespace: str, name: str, patch: Json | list[Json], subresource: str = ""
    ) -> Json:
        """A merge patch, or a JSON patch if given a list. A resourceVersion in it makes it conditional."""
        kind = "json" if isinstance(patch, list) else "merge"
        path = resource.path(namespace, name, subresource)
        return await self.request(
            "PATCH", path, patch, headers={"Content-Type": f"application/{kind}-patch+json"}
        )

    async def delete(
        self, resource: Resource, namespace: str, name: str, options: Json | None = None
    ) -> bool:
        """False if it was already gone."""
        try:
            await self.request("DELETE", resource.path(namespace, name), options)
        except ApiError as error:
            if error.status == 404:
                return False
            raise
        return True

    async def discover(self, api_version: str) -> list[Resource]:
        """The resources of one API version; none if it is not served."""
        if (known := self._discovered.get(api_version)) is None:
            try:
                served = (await self.request("GET", api_root(api_version))).get("resources") or ()
            except ApiError as error:
                if error.status != 404:
                    raise
                served = ()
            group, _, version = api_version.rpartition("/")
            known = self._discovered[api_version] = [
                Resource(group, version, r["name"], r["kind"], r["namespaced"])
                for r in served
                if "/" not in r["name"]
            ]
        return known

    async def find(self, api_version: str, kind: str) -> Resource | None:
        return next(
            (resource for resource in await self.discover(api_version) if resource.kind == kind), None
        )

    async def find_dra(self, kind: str) -> Resource | None:
        """A DRA resource in the newest version that the cluster serves."""
        for version in DRA_VERSIONS:
            if resource := await self.find(f"{DRA_GROUP}/{version}", kind):
                return resource
        return None

    async def groups(self) -> set[str]:
        return {group["name"] for group in (await self.request("GET", "/apis"))["groups"]}

    async def require(self, *resources: Resource) -> None:
        """Fails unless these CRDs of ours are installed."""
        if missing := [str(r) for r in resources if r not in await self.discover(r.api_version)]:
            raise SidestepError(
                f"missing CRDs: {', '.join(missing)}; install them with `kubectl apply -f crds/`"
            )


@contextlib.asynccontextmanager
async def connect(kubeconfig: str | None = None, context: str | None = None) -> AsyncIterator[Client]:
    credentials = Credentials(kubeconfig, context)
    await credentials.load()
    async with credentials.session() as session:
        yield Client(credentials, session)


def selector_error(selector: str, error: ApiError) -> SidestepError:
    if selector and error.status == 400:
        return SidestepError(f"{selector[:80]!r} is not a label selector: {error}")
    return error


def preconditions(record: Record) -> Json:
    """As `metadata` of a patch or `preconditions` of a deletion, these fail it if the object has changed."""
    return {"uid": record.uid, "resourceVersion": str(record.version)}
