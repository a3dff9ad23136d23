"""Authenticates requests to the API server, and keeps the credentials fresh while sessions are open."""

import asyncio
import hashlib
import logging
import os
import ssl
import tempfile
import weakref
from pathlib import Path
from ssl import SSLContext
from typing import Any

import aiohttp
from aiohttp.client_reqrep import ConnectionKey
from aiohttp.connector import Connection
from yarl import URL

from sidestep.kube.clock import SYSTEM_CLOCK, Clock
from sidestep.kube.exec_plugin import PluginError
from sidestep.kube.impersonation import NO_IMPERSONATION, Impersonation
from sidestep.kube.kubeconfig import Login, read_kubeconfig, read_service_account
from sidestep.kube.proxy import SocksConnector, is_socks, proxy_error, proxy_for
from sidestep.model.base.errors import SidestepError

_REFRESH_SECONDS = 60
# A TLS connection keeps buffers as large as the most that it has carried, and aiohttp takes idle connections
# in turn. Without a limit on their age, every one of them would stay, and grow to the size of any burst.
_CONNECTION_SECONDS = 240
_first_used: weakref.WeakKeyDictionary[object, float] = weakref.WeakKeyDictionary()


class Credentials:
    """The server and credentials of a kubeconfig context or, in a pod without one, of its ServiceAccount.

    `impersonate` holds the `--as` flags, which override the kubeconfig's `as` fields.
    """

    def __init__(
        self,
        kubeconfig: str | None,
        context: str | None,
        *,
        impersonate: Impersonation = NO_IMPERSONATION,
        clock: Clock = SYSTEM_CLOCK,
    ) -> None:
        self._path = kubeconfig or os.environ.get("KUBECONFIG") or str(Path.home() / ".kube" / "config")
        self._context = context
        found = any(Path(part).expanduser().is_file() for part in self._path.split(os.pathsep) if part)
        self.in_cluster = not (found or kubeconfig or context) and "KUBERNETES_SERVICE_HOST" in os.environ
        if not (found or self.in_cluster):
            raise SidestepError(f"no kubeconfig at {self._path}; set --kubeconfig or KUBECONFIG")
        self.server = ""
        self.namespace = "default"
        self._impersonate = impersonate
        self._clock = clock
        self._config: Any = None
        self._impersonation_headers: list[tuple[str, str]] = []
        self._proxy: URL | None = None
        self._tls: SSLContext | None = None
        self._tls_digest = b""
        self._loaded_at = 0.0
        self._lock = asyncio.Lock()

    async def load(self) -> None:
        """Read the credentials, running the credential plugin if there is one. A failure changes nothing."""
        await self._load(same_server=False)

    async def _load(self, *, same_server: bool) -> None:
        try:
            login = (
                read_service_account()
                if self.in_cluster
                else await read_kubeconfig(self._path, self._context)
            )
            digest = _tls_digest(login)
            tls = self._tls if digest == self._tls_digest else _tls_context(login)
        except PluginError:
            raise
        except Exception as error:  # The loader raises whatever a malformed file happens to cause.
            where = "the pod's ServiceAccount" if self.in_cluster else f"the kubeconfig {self._path}"
            raise SidestepError(f"cannot use {where}: {' '.join(str(error).split())}") from None
        if same_server and login.config.host != self.server:
            # The other cluster's token must not be sent to this one.
            raise SidestepError(f"the context now names another cluster, {login.config.host}")
        if not same_server:  # The open sessions keep theirs.
            self._proxy = proxy_for(login.config.host, login.config.proxy, os.environ)
        self._impersonation_headers = login.impersonation.overridden_by(self._impersonate).headers()
        # A later `kubectl config use-context` must not change whom a renewal signs in as.
        self._context, self.namespace = login.context, login.namespace
        self._config, self.server, self._tls, self._tls_digest = login.config, login.config.host, tls, digest
        self._loaded_at = self._clock.monotonic()

    def session(
        self, response_class: type[aiohttp.ClientResponse] = aiohttp.ClientResponse
    ) -> aiohttp.ClientSession:
        """Return a new session. Each of its requests uses the credentials that are current at that time."""
        socks = SocksConnector(self._proxy) if self._proxy and is_socks(self._proxy) else None
        return aiohttp.ClientSession(
            connector=socks or aiohttp.TCPConnector(limit=0),
            middlewares=(self._sign,),
            request_class=_Request,
            response_class=response_class,
            proxy=None if socks else self._proxy,
            # Compression costs both ends more than it saves inside a cluster.
            headers={"User-Agent": "sidestep", "Accept-Encoding": "identity"},
        )

    async def _sign(
        self, request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
    ) -> aiohttp.ClientResponse:
        if self._stale():
            await self._refresh()
        if token := self._config.api_key.get("BearerToken"):
            request.headers["Authorization"] = token.strip()
        request.headers.extend(self._impersonation_headers)
        request.server_hostname = self._config.tls_server_name
        assert isinstance(request, _Request)
        request.tls, request.sent_at = self._tls, self._clock.monotonic()
        try:
            response = await send(request)
        except (aiohttp.ClientHttpProxyError, aiohttp.ClientProxyConnectionError) as error:
            assert self._proxy
            cause = error.strerror if isinstance(error, OSError) else f"{error.status} {error.message}"
            raise proxy_error(self._proxy, cause) from None
        if response.status == 401:
            self.refused()
        return response

    def refused(self) -> None:
        """Note a 401, so that the credentials are read again within a second."""
        self._loaded_at = min(self._loaded_at, self._clock.monotonic() - _REFRESH_SECONDS + 1)

    def _stale(self) -> bool:
        return self._clock.monotonic() - self._loaded_at > _REFRESH_SECONDS

    async def _refresh(self) -> None:
        async with self._lock:
            if self._stale():
                # Set first, so that other requests do not wait, and a failure is not retried by each of them.
                self._loaded_at = self._clock.monotonic()
                try:
                    await self._load(same_server=True)
                except SidestepError as error:
                    logging.getLogger(__name__).warning("Keeping the old credentials: %s", error)


class _Request(aiohttp.ClientRequest):
    """A request whose TLS context is chosen just before it is sent, not when its session is opened."""

    tls: SSLContext | None = None
    sent_at = 0.0

    @property
    def ssl(self) -> SSLContext | bool:
        return self.tls or True

    @property
    def connection_key(self) -> ConnectionKey:
        """Key the connection pool by TLS context, so that no connection with an old certificate is reused."""
        return super().connection_key._replace(ssl=self.ssl)

    async def send(self, conn: Connection) -> aiohttp.ClientResponse:
        """Do not reuse an old connection, or one after `Connection: close`, whatever the answer says."""
        if (protocol := conn.protocol) is not None:
            age = self.sent_at - _first_used.setdefault(protocol, self.sent_at)
            if age >= _CONNECTION_SECONDS or self.headers.get("Connection") == "close":
                protocol.force_close()
        return await super().send(conn)


def _tls_digest(login: Login) -> bytes:
    """Return a hash of all that goes into the TLS context, which is replaced only when this changes."""
    config = login.config
    files = [
        Path(p).read_bytes() if p else None for p in (config.ssl_ca_cert, config.cert_file, config.key_file)
    ]
    return hashlib.sha256(repr((files, login.plugin_certificate, config.verify_ssl)).encode()).digest()


def _tls_context(login: Login) -> SSLContext:
    config = login.config
    context = ssl.create_default_context(cafile=config.ssl_ca_cert)
    # Python 3.13 checks strictly by default, which the certificates of many clusters do not pass.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    if config.cert_file:
        context.load_cert_chain(config.cert_file, config.key_file)
    elif login.plugin_certificate:
        # The ssl module loads keys only from files. No other user can read this folder.
        with tempfile.TemporaryDirectory() as folder:
            (pem := Path(folder, "client.pem")).write_text(login.plugin_certificate)
            context.load_cert_chain(pem)
    if not config.verify_ssl:
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
    return context
