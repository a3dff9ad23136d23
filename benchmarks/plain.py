"""The baselines: `python -m benchmarks.plain watch|list KUBECONFIG` decodes pods, and does nothing else.

It uses the operator's event loop and HTTP client, and the standard library's JSON decoder.
"""

import gc
import json
import sys
import time

import aiohttp
import uvloop

from sidestep.kube.client import PAGE_SIZE, connect


async def watch(session, server):
    url = f"{server}/api/v1/pods?watch=true"
    async with session.get(url, timeout=aiohttp.ClientTimeout()) as response:
        print("watching", flush=True)
        async for line in response.content:
            json.loads(line)


async def listing(session, server):
    """Prints the number of pods, and the CPU seconds that listing them and the nodes took."""
    gc.set_threshold(50_000, 20, 100)  # As the operator does while it lists.
    started = time.process_time()
    for plural in ("nodes", "pods"):
        count, params = 0, {"limit": PAGE_SIZE, "continue": ""}
        while True:
            async with session.get(f"{server}/api/v1/{plural}", params=params) as response:
                page = json.loads(await response.read())
            count += len(page["items"])
            params["continue"] = page["metadata"].get("continue")
            if not params["continue"]:
                break
    print(count, time.process_time() - started)


async def main(what, kubeconfig):
    async with connect(kubeconfig) as client, client.credentials.session() as session:
        await {"watch": watch, "list": listing}[what](session, client.credentials.server)


if __name__ == "__main__":
    uvloop.run(main(*sys.argv[1:]))
