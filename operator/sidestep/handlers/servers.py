"""The two listeners: status over HTTP, and the webhooks over TLS."""

import contextlib
import os
import ssl
import tempfile
from collections.abc import AsyncIterator, Callable
from urllib.parse import urlsplit

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from sidestep.cluster import webhooks
from sidestep.cluster.certificates import shared_certificate
from sidestep.cluster.x509 import KeyPair
from sidestep.handlers.admission import admission_app
from sidestep.handlers.runtime import Runtime
from sidestep.model.errors import SidestepError


@contextlib.asynccontextmanager
async def listening(
    app: web.Application, host: str | None, port: int, purpose: str, tls: ssl.SSLContext | None = None
) -> AsyncIterator[None]:
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=2)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, host, port, ssl_context=tls).start()
        except OSError as error:
            cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
            raise SidestepError(f"cannot listen on {host or '*'}:{port} for {purpose}: {cause}") from None
        yield
    finally:
        await runner.cleanup()


def status_app(*, stalled: Callable[[], list[str]], ready: Callable[[], bool]) -> web.Application:
    async def healthz(_: web.Request) -> web.Response:
        if names := stalled():
            return web.Response(status=503, text=f"stalled watches: {', '.join(names)}\n")
        return web.Response(text="ok\n")

    async def readyz(_: web.Request) -> web.Response:
        return web.Response(text="ok\n") if ready() else web.Response(status=503, text="not ready\n")

    async def metrics(_: web.Request) -> web.Response:
        return web.Response(body=generate_latest(), headers={"Content-Type": CONTENT_TYPE_LATEST})

    app = web.Application()
    app.add_routes([web.get("/healthz", healthz), web.get("/readyz", readyz), web.get("/metrics", metrics)])
    return app


@contextlib.asynccontextmanager
async def serving_webhooks(runtime: Runtime) -> AsyncIterator[None]:
    options = runtime.options
    if not options.webhook_url:
        yield
        return
    url = urlsplit(options.webhook_url)
    pair = await shared_certificate(runtime.client, options.namespace, [url.hostname or ""])
    app = admission_app(runtime.webhooks, runtime.synced)
    async with listening(app, url.hostname, options.webhook_port or url.port or 443, "webhooks", _tls(pair)):
        await webhooks.register(runtime.client, options.namespace, options.webhook_url, pair.certificate)
        yield


def _tls(pair: KeyPair) -> ssl.SSLContext:
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    with tempfile.NamedTemporaryFile() as file:
        file.write(pair.certificate + pair.key)
        file.flush()
        context.load_cert_chain(file.name)
    return context
