"""Faults that depend on timing, put into a real operator at the worst moment."""

from tests.support.kube import eventually
from tests.support.world import HOME, metric, with_fault

FLAGS = ("--watch-timeout=1s", "--lease-duration=4s")


def sees_a_new_node(world, operator):
    world.nodes(1)
    eventually(lambda: metric(operator, "sidestep_store_objects", resource="nodes") == 1)
    eventually(lambda: operator.fetch("/healthz")[0] == 200)
    assert operator.process.poll() is None


# As when a token has expired for some API servers, and is still in the cache of others.
SOME_REFUSED = """
import aiohttp, itertools
send, watches = aiohttp.ClientRequest.send, itertools.count()
async def sometimes_expired(self, connection):
    if "watch" in self.url.query and next(watches) in range(20, 80, 5):
        self.headers["Authorization"] = "Bearer expired"
    return await send(self, connection)
aiohttp.ClientRequest.send = sometimes_expired
"""


def test_a_refused_watch_backs_off_and_leaves_the_others_open(world):
    operator = world.spawn(*FLAGS, entry=with_fault(SOME_REFUSED))
    eventually(lambda: operator.log.read_text().count("does not accept these credentials") == 12)
    sees_a_new_node(world, operator)
    assert "re-authenticate" not in operator.log.read_text()


# kopf closes the session of all watches after some TLS errors in one of them.
CLOSED_AS_HEADERS_ARRIVE = """
import aiohttp, itertools
start, watches = aiohttp.ClientResponse.start, itertools.count()
async def closed_meanwhile(self, connection):
    await start(self, connection)
    if "watch" in self.url.query and self.url.path.endswith("/nodes") and next(watches) == 1:
        await self._session.close()
    return self
aiohttp.ClientResponse.start = closed_meanwhile
"""


def test_a_watch_is_reopened_if_its_session_closes_as_the_headers_arrive(world):
    operator = world.spawn(*FLAGS, entry=with_fault(CLOSED_AS_HEADERS_ARRIVE))
    eventually(lambda: "re-authenticate" in operator.log.read_text())
    sees_a_new_node(world, operator)


# The other watches are then waiting for their headers, where kopf can swallow a cancellation.
ONE_BROKEN = """
import aiohttp, asyncio, prometheus_client
start = aiohttp.ClientResponse.start
async def broken(self, connection):
    if "watch" in self.url.query and prometheus_client.REGISTRY.get_sample_value("sidestep_leader"):
        await asyncio.sleep(2.5 if self.url.path.endswith("/nodes") else 600)
        raise ValueError("an answer that nobody expected")
    return await start(self, connection)
aiohttp.ClientResponse.start = broken
"""


def test_an_operator_whose_watches_die_gives_up_the_lease_and_exits(world, kube):
    world.expects_errors = True
    operator = world.spawn("--watch-timeout=2s", entry=with_fault(ONE_BROKEN))
    assert operator.process.wait(60) == 1
    assert "the watches have stopped: ValueError('an answer that nobody" in operator.log.read_text()
    assert "Exception in callback" not in operator.log.read_text()
    assert not kube.get("Lease", "sidestep", HOME)["spec"]["holderIdentity"]
