"""Finds the cluster and signs requests, from a kubeconfig or the pod's ServiceAccount."""

import asyncio
import logging
import os
import ssl
import time
from pathlib import Path
from typing import Any

import aiohttp

from sidestep.model.errors import SidestepError

_REFRESH_SECONDS = 60
_POD_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")


class Credentials:
    def __init__(self, kubeconfig: str | None, context: str | None) -> None:
        self._path = kubeconfig or os.environ.get("KUBECONFIG") or str(Path.home() / ".kube" / "config")
        self._context = context
        found = any(Path(part).expanduser().is_file() for part in self._path.split(os.pathsep) if part)
        self.in_cluster = not (found or kubeconfig or context) and "KUBERNETES_SERVICE_HOST" in os.environ
        if not (found or self.in_cluster):
            raise SidestepError(f"no kubeconfig at {self._path}; set --kubeconfig or KUBECONFIG")
        self.server = ""
        self.namespace = "default"
        self._config: Any = None
        self._tls: ssl.SSLContext | None = None
        self._loaded_at = 0.0
        self._lock = asyncio.Lock()

    async def load(self) -> None:
        """Reads everything anew, which also renews a token file or an exec plugin's token."""
        from kubernetes.aio import client, config  # Slow to import, and `--help` has no need of it.

        loaded = client.Configuration()
        complaints = _Complaints()
        try:
            if self.in_cluster:
                config.load_incluster_config(loaded, try_refresh_token=False)
                self.namespace = _POD_NAMESPACE.read_text().strip()
            else:
                with complaints:
                    loader = await config.load_kube_config(
                        self._path, self._context, loaded, persist_config=False
                    )
                # A later `kubectl config use-context` must not change whom a renewal signs in as.
                self._context = loader.current_context["name"]
                self.namespace = loader.current_context["context"].get("namespace") or "default"
            self._tls = _tls_context(loaded)
        except Exception as error:  # The loader raises whatever a malformed file happens to cause.
            where = "the pod's ServiceAccount" if self.in_cluster else f"the kubeconfig {self._path}"
            raise SidestepError(f"cannot use {where}: {' '.join(str(error).split())}") from None
        if complaints.errors:
            raise SidestepError(f"the kubeconfig's credential plugin failed: {complaints.errors[0]}")
        self._config, self.server, self._loaded_at = loaded, loaded.host, time.monotonic()

    def session(
        self, response_class: type[aiohttp.ClientResponse] = aiohttp.ClientResponse
    ) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(ssl=self._tls or True, limit=0),
            middlewares=(self._sign,),
            response_class=response_class,
            proxy=self._config.proxy,
            # Compression costs both ends more than it saves inside a cluster.
            headers={"User-Agent": "sidestep", "Accept-Encoding": "identity"},
        )

    async def _sign(
        self, request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
    ) -> aiohttp.ClientResponse:
        if time.monotonic() - self._loaded_at > _REFRESH_SECONDS:
            await self._refresh()
        if token := self._config.api_key.get("BearerToken"):
            request.headers["Authorization"] = token.strip()
        request.server_hostname = self._config.tls_server_name
        response = await send(request)
        if response.status == 401:
            self.refused()
        return response

    def refused(self) -> None:
        """After a 401, requests read the token again within a second."""
        self._loaded_at = min(self._loaded_at, time.monotonic() - _REFRESH_SECONDS + 1)

    async def _refresh(self) -> None:
        async with self._lock:
            if time.monotonic() - self._loaded_at > _REFRESH_SECONDS:
                server, self._loaded_at = self.server, time.monotonic()
                previous = self._config, self._tls
                try:
                    await self.load()
                except SidestepError as error:
                    logging.getLogger(__name__).warning("Keeping the old credentials: %s", error)
                if self.server != server:  # The context now names another cluster, whose token is not for us.
                    (self._config, self._tls), self.server = previous, server


def _tls_context(config: Any) -> ssl.SSLContext:
    context = ssl.create_default_context(cafile=config.ssl_ca_cert)
    # Python 3.13 checks strictly by default, which the certificates of many clusters do not pass.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    if config.cert_file:
        context.load_cert_chain(config.cert_file, config.key_file)
    if not config.verify_ssl:
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
    return context


class _Complaints(logging.Handler):
    """Catches a failed exec plugin, which the loader only logs before it goes on anonymously."""

    def __init__(self) -> None:
        super().__init__(logging.ERROR)
        self.errors: list[str] = []
        self._logger = logging.getLogger("kubernetes.aio.config.kube_config")

    def __enter__(self) -> None:
        self._logger.addHandler(self)
        self._logger.propagate = False

    def __exit__(self, *_: object) -> None:
        self._logger.removeHandler(self)

    def emit(self, record: logging.LogRecord) -> None:
        self.errors.append(record.getMessage())
