"""Which connections the Client keeps open. Each holds buffers as large as the most that it has carried."""

import asyncio

import aiohttp
import pytest

from sidestep.kube import credentials
from sidestep.kube.client import connect
from sidestep.kube.resources import PODS


@pytest.fixture
def used(monkeypatch):
    """The connection of each request, in order."""
    transports, start = [], aiohttp.ClientResponse.start

    async def recording(response, connection):
        transports.append(connection.transport)
        return await start(response, connection)

    monkeypatch.setattr(aiohttp.ClientResponse, "start", recording)
    return transports


def test_the_connections_of_a_burst_close_when_they_are_old_and_a_new_one_is_reused(world, used, monkeypatch):
    def still_open():
        return sum(not transport.is_closing() for transport in set(used))

    async def run():
        async with connect(str(world.lab.kubeconfig)) as client:

            async def open_after(requests):
                for _ in range(requests):
                    await client.request("GET", "/version")
                return still_open()

            used.clear()
            await asyncio.gather(*(client.request("GET", "/version") for _ in range(5)))
            young = await open_after(20)
            with monkeypatch.context() as patch:
                patch.setattr(credentials, "_CONNECTION_SECONDS", 0)
                old = await open_after(5)
            return young, old, await open_after(20), len(set(used))

    assert asyncio.run(run()) == (5, 0, 1, 6)


def test_watches_reuse_their_own_connections_and_not_those_of_listings(world, used):
    async def run():
        async with connect(str(world.lab.kubeconfig)) as client:
            used.clear()
            for _ in range(2):
                await client.items(PODS, world.namespace)
                async with client.watch(PODS, world.namespace, "", timeout=1) as events:
                    assert all([event["type"] != "ERROR" async for event in events])

    asyncio.run(run())
    listing, watch, next_listing, next_watch = used
    assert listing is next_listing and watch is next_watch and listing is not watch
