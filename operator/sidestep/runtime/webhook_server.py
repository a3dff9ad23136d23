"""The HTTPS server for the admission webhooks, and the routing of each review.

A review goes to its feature unless its namespace is not watched, or it is the dry run with which a
command checks that the API server can reach the webhook.
"""

import asyncio
import contextlib
import logging
import ssl
import tempfile
from collections.abc import AsyncIterator
from functools import partial
from typing import Protocol
from urllib.parse import urlsplit

from sidestep.kube.client import ApiError
from sidestep.kube.resources import PODS, RETRY_LEDGERS
from sidestep.kube.tls.certificates import Certificates, NotIssued
from sidestep.kube.tls.x509 import KeyPair
from sidestep.kube.webhooks import PROBE, PROBE_ANSWER, PROBE_SCOPE, RETRY_PATH, RETRY_PROBE
from sidestep.model.base.record import Json
from sidestep.runtime.admission import ADMIT, Answer, Reviewer, admission_app
from sidestep.runtime.manager import HasClient, HasClock, HasOptions, HasSynced, HasWebhooks, supervised
from sidestep.runtime.metrics import CERTIFICATE_EXPIRY
from sidestep.runtime.options import Options
from sidestep.runtime.servers import listening

log = logging.getLogger(__name__)

SERVICE_PORT = 9443


class _Routes(HasOptions, HasWebhooks, Protocol):
    pass


class _Runtime(_Routes, HasClient, HasClock, HasSynced, Protocol):
    pass


class WebhookServer:
    """Serves the webhooks over TLS. A new certificate takes effect without closing any connection."""

    def __init__(self, runtime: _Runtime, *, stopping: asyncio.Event) -> None:
        self._runtime = runtime
        self._stopping = stopping
        self._options = runtime.options
        self._wanted = bool(self._options.webhook_url or self._options.webhook_service)
        self._pair: KeyPair | None = None
        self._context: ssl.SSLContext | None = None
        self._waiting_for = ""

    @property
    def ready(self) -> bool:
        return self._context is not None or not self._wanted

    @contextlib.asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        if not self._wanted:
            log.info("Serving no webhooks: only gated pods are steered, and quota is not checked")
            yield
            return
        runtime, options = self._runtime, self._options
        name, host, port = self._address()
        certificates = Certificates(
            runtime.client,
            options.namespace,
            [name],
            lifetime=options.certificate_lifetime,
            url=options.webhook_url,
        )
        await certificates.check_vacant()
        app = admission_app(reviewers_of(runtime), synced=runtime.synced, stopping=self._stopping)
        front = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        front.sni_callback = self._choose
        async with listening(app, host, port, "webhooks", front):
            await self._refresh(certificates)  # At the start, a missing right ends the process.
            keeper = asyncio.create_task(
                supervised("certificates", lambda: self._keep(certificates), clock=runtime.clock)
            )
            try:
                yield
            finally:
                keeper.cancel()

    def _address(self) -> tuple[str, str | None, int]:
        """Return the name that the API server calls, then the host and port to listen on."""
        options = self._options
        if options.webhook_url:
            url = urlsplit(options.webhook_url)
            return url.hostname or "", url.hostname, options.webhook_port or url.port or 443
        host = None if self._runtime.client.credentials.in_cluster else "127.0.0.1"
        return (
            f"{options.webhook_service}.{options.namespace}.svc",
            host,
            options.webhook_port or SERVICE_PORT,
        )

    def _choose(self, connection: ssl.SSLSocket | ssl.SSLObject, *_: object) -> int | None:
        if self._context is None:
            return ssl.ALERT_DESCRIPTION_HANDSHAKE_FAILURE
        connection.context = self._context
        return None

    async def _keep(self, certificates: Certificates) -> None:
        while True:
            await self._runtime.clock.sleep(certificates.interval if self.ready else 1)
            await self._refresh(certificates)

    async def _refresh(self, certificates: Certificates) -> None:
        step = certificates.read if self._options.external_certificate else certificates.keep
        while True:
            try:
                pair = await step()
                break
            except NotIssued as error:
                if str(error) != self._waiting_for:
                    log.warning("Webhooks: %s", error)
                self._waiting_for = str(error)
                return
            except ApiError as error:
                if error.status != 409:
                    raise
                await self._runtime.clock.sleep(0.1)  # Another replica was quicker; its result will do.
        self._waiting_for = ""
        if pair != self._pair:
            self._context, self._pair = _tls(pair), pair
            CERTIFICATE_EXPIRY.set(pair.expires_at)


def _tls(pair: KeyPair) -> ssl.SSLContext:
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    with tempfile.NamedTemporaryFile() as file:  # The ssl module loads from files only.
        file.write(pair.certificate + b"\n" + pair.key)
        file.flush()
        context.load_cert_chain(file.name)
    return context


def reviewers_of(runtime: _Routes) -> dict[str, Reviewer]:
    """Return the features' webhooks by path, wrapped to answer probes and skip unwatched namespaces."""
    return {
        path: partial(_review, runtime, RETRY_PROBE if path == RETRY_PATH else PROBE, reviewer)
        for path, reviewer in runtime.webhooks.items()
    }


async def _review(runtime: _Routes, probe: str, reviewer: Reviewer, request: Json) -> Answer:
    if _is_probe(request, probe):
        return _answer(runtime.options, probe)
    return await reviewer(request) if runtime.options.watches(request.get("namespace", "")) else ADMIT


def _is_probe(request: Json, probe: str) -> bool:
    # The quota webhook validates, and so may not answer with a patch.
    may_ask = request.get("dryRun") and request["kind"]["kind"] in (PODS.kind, RETRY_LEDGERS.kind)
    return bool(may_ask) and probe in (request["object"]["metadata"].get("annotations") or ())


def _answer(options: Options, probe: str) -> Answer:
    annotations = {probe: PROBE_ANSWER}
    if options.filtered:
        annotations[PROBE_SCOPE] = options.scope
    return Answer(
        patch=[
            {"op": "add", "path": "/metadata/annotations/" + key.replace("/", "~1"), "value": value}
            for key, value in annotations.items()
        ]
    )
