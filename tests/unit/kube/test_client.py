import asyncio
import contextlib

import pytest

from sidestep.kube.client import ApiError, connect
from sidestep.kube.clock import Clock
from sidestep.kube.credentials import Credentials
from sidestep.kube.resources import PODS
from tests.support.fake_api import fake_api, item, listing, status

THROTTLED = status(429, {"Retry-After": "1"})


class Impatient(Clock):
    def __init__(self):
        self.waits = []

    async def sleep(self, seconds):
        self.waits.append(seconds)


@pytest.fixture
def api(tmp_path):
    with fake_api(tmp_path) as api:
        yield api


def call(api, work, **options):
    """Returns the answer or the ApiError, and the waits."""

    async def run():
        async with connect(api.kubeconfig, clock=Impatient(), **options) as client:
            try:
                return await work(client), client.clock.waits
            except ApiError as error:
                return error, client.clock.waits

    return asyncio.run(run())


def test_a_throttled_listing_is_tried_again(api):
    api.script[PODS.path()] += [THROTTLED, listing(1, item("a", 1))]
    assert call(api, lambda client: client.items(PODS)) == ([item("a", 1)], [1])


@pytest.mark.parametrize(
    ("header", "waits", "retry_after"),
    [("1", [1] * 5, 1), ("6", [6, 6], 6), ("86400", [], 60), ("soon", [], 0), ("-1", [], 0)],
)
def test_the_wait_is_bounded(api, header, waits, retry_after):
    api.script[PODS.path("ml", "a")] += [status(429, {"Retry-After": header})] * 9
    error, waited = call(api, lambda client: client.get(PODS, "ml", "a"))
    assert (error.status, error.retry_after, waited) == (429, retry_after, waits)


def test_the_429_of_an_eviction_is_a_refusal_with_its_causes(api):
    path = PODS.path("ml", "a", "eviction")
    details = {"causes": [{"reason": "DisruptionBudget"}, {"message": "no reason"}]}
    api.script[path].append(status(429, {"Retry-After": "1"}, details=details))
    error, waits = call(api, lambda client: client.request("POST", path, {}))
    assert (error.status, error.causes, waits) == (429, ("DisruptionBudget",), [])


@pytest.mark.parametrize(("retry_writes", "requests"), [(True, 2), (False, 1)])
def test_a_throttled_write_is_tried_again_unless_the_caller_must_decide_anew(api, retry_writes, requests):
    api.script[PODS.path("ml", "a")].append(THROTTLED)
    call(api, lambda client: client.delete(PODS, "ml", "a"), retry_writes=retry_writes)
    assert len(api.requests[PODS.path("ml", "a")]) == requests


@pytest.mark.parametrize(
    ("patch", "strategic", "kind"), [({}, False, "merge"), ({}, True, "strategic-merge"), ([], False, "json")]
)
def test_the_type_of_a_patch(api, patch, strategic, kind):
    call(api, lambda client: client.patch(PODS, "ml", "a", patch, strategic=strategic))
    assert api.requests[PODS.path("ml", "a")] == [{"type": f"application/{kind}-patch+json"}]


@pytest.mark.parametrize(
    ("seconds_apart", "headers", "expected"),
    [(0, {}, [10]), (60, {}, [5, 5]), (0, {"Connection": "close"}, [1] * 10)],
)
def test_a_connection_that_is_old_or_was_to_close_is_not_used_again_though_a_proxy_keeps_it_alive(
    api, seconds_apart, headers, expected
):
    requests_by_connection = []

    class Stepping(Clock):
        def monotonic(self):
            return seconds_apart * sum(map(len, requests_by_connection))

    async def proxy(reader, writer):
        requests_by_connection.append(requests := [])
        with contextlib.closing(writer), contextlib.suppress(asyncio.IncompleteReadError):
            while True:
                requests.append(await reader.readuntil(b"\r\n\r\n"))
                writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\n{}")

    async def work():
        credentials = Credentials(api.kubeconfig, None, clock=Stepping())
        await credentials.load()
        async with await asyncio.start_server(proxy, "127.0.0.1") as server, credentials.session() as session:
            url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/version"
            for _ in range(10):
                async with session.get(url, headers=headers) as response:
                    assert await response.read() == b"{}"

    asyncio.run(work())
    assert list(map(len, requests_by_connection)) == expected
