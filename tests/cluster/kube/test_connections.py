import asyncio

import aiohttp

from sidestep.kube.client import Client
from sidestep.kube.credentials import Credentials


def test_the_connections_of_a_burst_close_under_steady_traffic_and_the_last_is_reused(world):
    transports = set()

    class Response(aiohttp.ClientResponse):
        async def start(self, connection):
            transports.add(connection.transport)
            return await super().start(connection)

    def still_open():
        return sum(not transport.is_closing() for transport in transports)

    async def run():
        credentials = Credentials(str(world.lab.kubeconfig), None)
        await credentials.load()
        async with credentials.session(Response) as session:
            client = Client(credentials, session)
            await asyncio.gather(*(client.request("GET", "/version") for _ in range(5)))
            after_burst = still_open()
            for _ in range(550):
                await client.request("GET", "/version")
            return after_burst, still_open(), len(transports)

    assert asyncio.run(run()) == (5, 1, 6)
