"""Reads the server, credentials and namespace from a kubeconfig or from the pod's ServiceAccount.

The kubernetes package does most of it. This module adds what kubectl does and that package does not.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from sidestep.kube.exec_plugin import ExecConfig, cluster_info, run_plugin
from sidestep.kube.impersonation import NO_IMPERSONATION, Impersonation

_POD_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")


@dataclass(frozen=True, kw_only=True)
class Login:
    """Everything that was read for one context."""

    # The kubernetes package's Configuration: the server, the token and the paths of the TLS files.
    config: Any
    namespace: str
    context: str | None = None
    impersonation: Impersonation = NO_IMPERSONATION
    # A client certificate and its key from a credential plugin, in PEM.
    plugin_certificate: str = ""


def read_service_account() -> Login:
    from kubernetes.aio import client, config  # Slow to import, and `--help` has no need of it.

    loaded = client.Configuration()
    config.load_incluster_config(loaded, try_refresh_token=False)
    return Login(config=loaded, namespace=_POD_NAMESPACE.read_text().strip())


async def read_kubeconfig(paths: str, context: str | None) -> Login:
    """Read a context, by default the current one, from files that are listed as in KUBECONFIG."""
    from kubernetes.aio import client  # Slow to import, and `--help` has no need of it.
    from kubernetes.aio.config.kube_config import KubeConfigLoader, KubeConfigMerger

    files = KubeConfigMerger(paths)
    # kubectl takes the current context from the first file that sets one, and the package from the last.
    current = (file.get("current-context") for file in files.config_files.values())
    loader = KubeConfigLoader(
        files.config, context or next(filter(None, current), None), config_base_path=None
    )
    chosen = loader.current_context["context"]
    entry = files.config["users"].get_with_name(chosen.get("user"), safe=True)
    user = entry["user"].value if entry else {}
    plugin = user.pop("exec", None)  # Hidden from the loader, which would run it in its own way.
    loaded, certificate = client.Configuration(), ""
    await loader.load_and_set(loaded)
    # As in kubectl, a token or certificate in the kubeconfig itself comes before the plugin.
    if plugin and not (loaded.api_key.get("BearerToken") or loaded.cert_file):
        cluster = files.config["clusters"].get_with_name(chosen["cluster"])["cluster"].value
        status = await run_plugin(
            msgspec.convert(plugin, ExecConfig),
            Path(entry.path).absolute().parent,
            cluster_info(cluster, loaded.ssl_ca_cert),
        )
        if status.token:
            loaded.api_key["BearerToken"] = f"Bearer {status.token}"
        if status.client_certificate_data:
            certificate = f"{status.client_certificate_data}\n{status.client_key_data}"
    return Login(
        config=loaded,
        namespace=chosen.get("namespace") or "default",
        context=loader.current_context["name"],
        impersonation=msgspec.convert({k: v for k, v in user.items() if v is not None}, Impersonation),
        plugin_certificate=certificate,
    )
