"""A proxy for the lab's API server that answers watches of all pods with recorded events, at a set rate.

`python -m benchmarks.replay FOLDER API_PORT PORT`. The lab cannot make thousands of pod events a second.
"""

import asyncio
import itertools
import re
import ssl
import sys
import time
from pathlib import Path

import aiohttp
from aiohttp import web

_VERSION = re.compile(rb'(?<="resourceVersion":")\d+')
_UID = re.compile(rb'"uid":"(\w{8})')


class Replay:
    def __init__(self, folder, api_port):
        self._folder, self._api = Path(folder), f"https://127.0.0.1:{api_port}"
        self._watches = set()
        self._numbers = itertools.count(10**9)
        self._session = None

    async def serve(self, request):
        if request.path == "/replay":
            return await self._play(**request.query)
        response = web.StreamResponse()
        if request.path == "/api/v1/pods" and "watch" in request.query:
            await response.prepare(request)
            self._watches.add(response)
            try:
                await asyncio.Event().wait()
            finally:
                self._watches.discard(response)
        if self._session is None:
            tls = ssl.create_default_context(cafile=self._folder / "tls.crt")
            connector = aiohttp.TCPConnector(ssl=tls, limit=0)
            self._session = aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout())
        headers = {
            k: request.headers[k] for k in ("Authorization", "Accept", "Content-Type") if k in request.headers
        }
        url, body = self._api + request.path_qs, await request.read()
        async with self._session.request(request.method, url, headers=headers, data=body or None) as answer:
            response.set_status(answer.status)
            response.content_type = answer.content_type
            await response.prepare(request)
            async for chunk in answer.content.iter_any():
                await response.write(chunk)
        return response

    def _lines(self, recorded):
        """Yields the recording as of new pods, each event with a new resourceVersion."""
        prefix = b"%08x" % next(self._numbers)
        for uid, line in recorded:
            yield _VERSION.sub(b"%d" % next(self._numbers), line.replace(uid, prefix, 1), count=1)

    async def _play(self, name, rate, rounds, staying):
        """Sends the recording that many times, and then its first event for each of the pods that stay."""
        lines = (self._folder / name).read_bytes().splitlines(keepends=True)
        recorded = [(_UID.search(line)[1], line) for line in lines]
        events = [line for _ in range(int(rounds)) for line in self._lines(recorded)]
        for _ in range(int(staying)):
            last = next(self._lines(recorded))
            events.append(last.replace(b'"name":"', b'"name":"last%d-' % next(self._numbers), 1))
        started = time.monotonic()
        for count, line in enumerate(events):
            if (early := started + count / int(rate) - time.monotonic()) > 0:
                await asyncio.sleep(early)
            for watch in list(self._watches):
                await watch.write(line)
        return web.json_response({"events": len(events), "seconds": time.monotonic() - started})


def main(folder, api_port, port):
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    tls.load_cert_chain(Path(folder, "tls.crt"), Path(folder, "tls.key"))
    app = web.Application()
    app.router.add_route("*", "/{path:.*}", Replay(folder, api_port).serve)
    web.run_app(app, host="127.0.0.1", port=int(port), ssl_context=tls, handler_cancellation=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
