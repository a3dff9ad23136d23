"""A small Kubernetes API client that sends and returns plain JSON, and the error that it raises."""

import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from email.utils import mktime_tz, parsedate_tz

import aiohttp
import msgspec
from cachetools import TTLCache

from sidestep.kube.clock import SYSTEM_CLOCK, Clock, ClusterClock
from sidestep.kube.credentials import Credentials
from sidestep.kube.impersonation import NO_IMPERSONATION, Impersonation
from sidestep.kube.resources import DRA_GROUP, DRA_VERSIONS, Resource, api_root
from sidestep.model.base.errors import SidestepError
from sidestep.model.base.record import Json, Record, clip

PAGE_SIZE = 500
# A throttled request is sent again this often at most, and waits no longer in all than its timeout.
_RETRIES = 5
_LONGEST_RETRY_AFTER = 60
_METADATA = "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1,application/json"


class ApiError(SidestepError):
    """A request failed. `status` is the HTTP status, or 0 if the server did not answer."""

    def __init__(
        self, status: int, message: str, *, causes: tuple[str, ...] = (), retry_after: float = 0
    ) -> None:
        super().__init__(message)
        self.status = status
        # The reasons in the Status's `details.causes`, such as "NamespaceTerminating".
        self.causes = causes
        # The seconds in the Retry-After header; 0 if there was none.
        self.retry_after = retry_after

    @property
    def overtaken(self) -> bool:
        """Whether someone else changed or deleted the object first."""
        return self.status in (404, 409)

    @property
    def transient(self) -> bool:
        """Whether the server was unreachable, overloaded or failing, so that another try may work."""
        return self.status in (0, 429) or self.status >= 500


def if_unchanged(version: int | str) -> Json:
    """Return a JSON patch operation that makes the patch conflict if the resourceVersion has changed."""
    return {"op": "replace", "path": "/metadata/resourceVersion", "value": str(version)}


def _causes(status: Json) -> tuple[str, ...]:
    try:
        return tuple(str(cause["reason"]) for cause in status["details"]["causes"] if "reason" in cause)
    except (KeyError, TypeError):
        return ()


def _retry_after(response: aiohttp.ClientResponse) -> int:
    try:
        return min(max(int(response.headers.get("Retry-After", 0)), 0), _LONGEST_RETRY_AFTER)
    except ValueError:
        return 0


class Client:
    """Reads and writes Kubernetes objects. Controllers only read with it, and write through the Writer.

    The operator sets `retry_writes` to False: after a wait, it must check its Lease and mode again.

    A connection keeps TLS buffers as large as the largest request and answer that it has carried. Given a
    `watch_session`, the many connections that watches hold open never carry a listing or a write.
    """

    def __init__(
        self,
        credentials: Credentials,
        session: aiohttp.ClientSession,
        *,
        clock: Clock = SYSTEM_CLOCK,
        retry_writes: bool = True,
        watch_session: aiohttp.ClientSession | None = None,
    ) -> None:
        self._retry_writes = retry_writes
        self.clock = clock
        self.credentials = credentials
        self._session = session
        self._watch_session = watch_session or session
        self._discovered: TTLCache[str, list[Resource]] = TTLCache(maxsize=256, ttl=30, timer=clock.monotonic)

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
        """Send a request and return the decoded answer, or raise ApiError.

        A 429 with Retry-After is waited out and retried, except for an eviction: there it is the refusal
        of a PodDisruptionBudget.
        """
        repeatable = method == "GET" or (
            self._retry_writes and not (method == "POST" and path.endswith("/eviction"))
        )
        retries, wait_left = _RETRIES if repeatable else 0, timeout
        limits = aiohttp.ClientTimeout(total=timeout, connect=5)
        while True:
            try:
                async with self._open(self._session, method, path, body, params, headers, limits) as response:
                    return await self._decode(response)
            except ApiError as error:
                if not (retries and error.status == 429 and 0 < error.retry_after <= wait_left):
                    raise
                retries, wait_left = retries - 1, wait_left - error.retry_after
                await self.clock.sleep(error.retry_after)

    @contextlib.asynccontextmanager
    async def watch(
        self,
        resource: Resource,
        namespace: str,
        version: str,
        *,
        labels: str = "",
        fields: str = "",
        timeout: float = 60,
    ) -> AsyncIterator[AsyncIterator[Json]]:
        """Open a watch from a resourceVersion, and give its events. The server ends it after `timeout`."""
        params = {
            "watch": "true",
            "allowWatchBookmarks": "true",
            "resourceVersion": version,
            **({"labelSelector": labels} if labels else {}),
            "fieldSelector": fields,
            "timeoutSeconds": str(max(round(timeout), 1)),
        }
        limits = aiohttp.ClientTimeout(connect=5, sock_read=timeout + 5)
        path = resource.path(namespace)
        async with self._open(self._watch_session, "GET", path, None, params, None, limits) as response:
            if response.status != 200:
                await self._decode(response)
            async with contextlib.aclosing(self._events(response)) as events:
                yield events

    async def _events(self, response: aiohttp.ClientResponse) -> AsyncGenerator[Json]:
        """Yield each whole line. An event that was cut short is sent again when the watch resumes."""
        rest = b""
        async for chunk in response.content.iter_any():
            *lines, rest = (rest + chunk).split(b"\n")
            for line in filter(None, lines):
                try:
                    event = msgspec.json.decode(line, type=dict)
                except msgspec.MsgspecError:
                    raise ApiError(
                        0, f"{self.credentials.server} sent the watch event {line[:80]!r}"
                    ) from None
                yield event

    @contextlib.asynccontextmanager
    async def _open(
        self,
        session: aiohttp.ClientSession,
        method: str,
        path: str,
        body: object,
        params: Mapping[str, str] | None,
        headers: Mapping[str, str] | None,
        limits: aiohttp.ClientTimeout,
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Send one request. A connection that fails, even while the body is read, raises ApiError."""
        server, sent_at = self.credentials.server, self.clock.monotonic()
        try:
            async with session.request(
                method,
                server + path,
                params=params,
                data=None if body is None else msgspec.json.encode(body),
                headers={"Content-Type": "application/json", "Accept": "application/json", **(headers or {})},
                timeout=limits,
                allow_redirects=False,
            ) as response:
                self._learn_time(response, sent_at)
                yield response
        except (aiohttp.ClientError, TimeoutError) as error:
            cause = getattr(error, "strerror", None) or str(error) or "no answer in time"
            raise ApiError(0, f"cannot reach the cluster at {server}: {cause}") from None

    def _learn_time(self, response: aiohttp.ClientResponse, sent_at: float) -> None:
        # A server error may come from a load balancer, which has a clock of its own.
        date = parsedate_tz(response.headers.get("Date", "")) if response.status < 500 else None
        if date and isinstance(self.clock, ClusterClock):
            self.clock.observe(mktime_tz(date), sent_at=sent_at)

    async def now(self) -> float:
        """Return the cluster's time, to a command that needs it before it has made any other request."""
        await self.request("GET", "/version")
        return self.clock.now()

    async def _decode(self, response: aiohttp.ClientResponse) -> Json:
        server, data, retry_after = self.credentials.server, await response.read(), _retry_after(response)
        try:
            answer = msgspec.json.decode(data, type=dict)
        except msgspec.MsgspecError:
            status = response.status if response.status >= 300 else 0
            raise ApiError(
                status, f"{server} answered {response.status}: {data[:80]!r}", retry_after=retry_after
            ) from None
        if response.status == 401:
            raise ApiError(401, f"the cluster at {server} does not accept these credentials")
        if response.status >= 300:
            message = clip(str(answer.get("message") or response.reason), 1024)
            raise ApiError(response.status, message, causes=_causes(answer), retry_after=retry_after)
        return answer

    async def get(
        self, resource: Resource, namespace: str, name: str, *, metadata_only: bool = False
    ) -> Json | None:
        """Return the object, or None if it does not exist."""
        headers = {"Accept": _METADATA} if metadata_only else None
        try:
            return await self.request("GET", resource.path(namespace, name), headers=headers)
        except ApiError as error:
            if error.status == 404:
                return None
            raise

    async def pages(
        self,
        resource: Resource,
        namespace: str = "",
        *,
        labels: str = "",
        fields: str = "",
        cached: bool = False,
    ) -> AsyncIterator[Json]:
        """List a resource. With `cached`, the API server answers from its watch cache, in a single page."""
        params = {"labelSelector": labels, "fieldSelector": fields}
        params |= {"resourceVersion": "0"} if cached else {"limit": str(PAGE_SIZE)}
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
        self,
        resource: Resource,
        namespace: str,
        name: str,
        patch: Json | list[Json],
        subresource: str = "",
        *,
        strategic: bool = False,
    ) -> Json:
        """Send a JSON patch if given a list, or else a merge patch, which may be `strategic`.

        A resourceVersion in the patch makes it conditional.
        """
        kind = "json" if isinstance(patch, list) else "strategic-merge" if strategic else "merge"
        path = resource.path(namespace, name, subresource)
        return await self.request(
            "PATCH", path, patch, headers={"Content-Type": f"application/{kind}-patch+json"}
        )

    async def delete(
        self, resource: Resource, namespace: str, name: str, options: Json | None = None
    ) -> bool:
        """Delete the object. Return False if it was already gone."""
        try:
            await self.request("DELETE", resource.path(namespace, name), options)
        except ApiError as error:
            if error.status == 404:
                return False
            raise
        return True

    async def discover(self, api_version: str) -> list[Resource]:
        """Return the resources of one API version, or none if it is not served. Cached for 30 s."""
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
        """Return a DRA resource in the newest version that the cluster serves."""
        for version in DRA_VERSIONS:
            if resource := await self.find(f"{DRA_GROUP}/{version}", kind):
                return resource
        return None

    async def allows(self, attributes: Json, **subject: object) -> bool:
        """Ask whether RBAC allows a request: for the `user` and `groups` given, or else for this client."""
        kind = "SubjectAccessReview" if subject else "SelfSubjectAccessReview"
        reviews = Resource("authorization.k8s.io", "v1", f"{kind.lower()}s", kind, namespaced=False)
        review = await self.create(
            reviews, {"metadata": {}, "spec": {**subject, "resourceAttributes": attributes}}
        )
        return bool(review["status"]["allowed"])

    async def groups(self) -> set[str]:
        return {group["name"] for group in (await self.request("GET", "/apis"))["groups"]}

    async def require(self, *resources: Resource) -> None:
        """Raise an error unless these Sidestep CRDs are installed."""
        if missing := [str(r) for r in resources if r not in await self.discover(r.api_version)]:
            raise SidestepError(
                f"missing CRDs: {', '.join(missing)}; `sidestep doctor` says how to install them"
            )


@contextlib.asynccontextmanager
async def connect(
    kubeconfig: str | None = None,
    context: str | None = None,
    *,
    clock: Clock = SYSTEM_CLOCK,
    retry_writes: bool = True,
    impersonate: Impersonation = NO_IMPERSONATION,
) -> AsyncIterator[Client]:
    """Load the credentials, and give a Client whose connections close when the block ends.

    From its first answer on, the Client's `clock` tells the cluster's time, unless another is given.
    """
    clock = ClusterClock() if clock is SYSTEM_CLOCK else clock
    credentials = Credentials(kubeconfig, context, impersonate=impersonate)
    await credentials.load()
    async with credentials.session() as session, credentials.session() as watch_session:
        yield Client(
            credentials, session, clock=clock, retry_writes=retry_writes, watch_session=watch_session
        )


def selector_error(selector: str, error: ApiError) -> SidestepError:
    """Return an error that names the user's label selector if the server rejected it, or else `error`."""
    if selector and error.status == 400:
        return SidestepError(f"{selector[:80]!r} is not a label selector: {error}")
    return error


def preconditions(record: Record) -> Json:
    """Return the UID and resourceVersion, which make a patch or deletion fail if the object has changed."""
    return {"uid": record.uid, "resourceVersion": str(record.version)}
