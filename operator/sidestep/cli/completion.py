"""Completes the names of contexts, namespaces, nodes and workloads. Any failure gives no names, silently."""

import asyncio
import concurrent.futures
import contextlib
import importlib
import io
import logging
import os
import re
import socket
import sys
import threading
from collections.abc import Awaitable, Callable, Iterable
from pathlib import Path
from typing import Any

import click
import yaml
from click.shell_completion import get_completion_class

from sidestep.kube import resources
from sidestep.kube.client import Client, connect
from sidestep.kube.discovery import find_resource
from sidestep.kube.impersonation import Impersonation
from sidestep.model.crds.detour import GROUP_KIND, parse_detour

# The seconds that a credential plugin and the API server have together.
PATIENCE = 2.0
_KINDS = ("cronjob", "daemonset", "deployment", "group", "job", "node", "pod", "replicaset", "statefulset")
_NAMES_ONLY = {"Accept": "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1,application/json"}
# Shells split and expand what they are given, and a group's name is any text.
_PLAIN = re.compile(r"[-\w.:/=@+]+", re.ASCII)


@click.command("completion")
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def command(ctx: click.Context, shell: str) -> None:
    """Print the script that makes a shell complete commands, flags and names.

    In bash or zsh, run `source <(sidestep completion SHELL)`. In fish, `sidestep completion fish | source`.
    `kubectl sidestep` needs only kubectl's own completion, which finds `kubectl_complete-sidestep` on PATH.
    """
    completion = get_completion_class(shell)
    assert completion
    click.echo(completion(ctx.find_root().command, {}, "sidestep", "_SIDESTEP_COMPLETE").source())


def contexts(ctx: click.Context, param: click.Parameter, typed: str) -> list[str]:
    paths = ctx.params.get("kubeconfig") or os.environ.get("KUBECONFIG") or "~/.kube/config"
    names: list[str] = []
    for path in paths.split(os.pathsep):
        with contextlib.suppress(OSError, yaml.YAMLError, LookupError, TypeError):
            names += [
                str(c["name"]) for c in yaml.safe_load(Path(path).expanduser().read_bytes())["contexts"]
            ]
    return _matching(names, typed)


def namespaces(ctx: click.Context, param: click.Parameter, typed: str) -> list[str]:
    return _matching(_ask(ctx, lambda client: _names(client, resources.NAMESPACES)), typed)


def nodes(ctx: click.Context, param: click.Parameter, typed: str) -> list[str]:
    return _matching(_ask(ctx, lambda client: _names(client, resources.NODES)), typed)


def targets(ctx: click.Context, param: click.Parameter, typed: str) -> list[str]:
    """Complete KIND/NAME or KIND NAME. Before the slash, offer the usual kinds, with no request."""
    earlier = ctx.params.get(param.name or "") or ()
    if len(earlier) > 1 or any("/" in word for word in earlier):
        return []
    if not earlier and "/" not in typed:
        kinds = _matching(_KINDS, typed)
        if len(kinds) != 1:
            return [f"{kind}/" for kind in kinds]
        typed = f"{kinds[0]}/"  # A shell would put a space after the only match.
    kind = earlier[0] if earlier else typed.partition("/")[0]

    async def names(client: Client) -> list[str]:
        namespace = ctx.params.get("namespace") or client.credentials.namespace
        if kind.lower() in ("group", "groups"):
            detours = map(parse_detour, await client.items(resources.DETOURS, namespace))
            return [detour.workload.name for detour in detours if detour.workload.kind == GROUP_KIND]
        return await _names(client, await find_resource(client, kind), namespace)

    return _matching((name if earlier else f"{kind}/{name}" for name in _ask(ctx, names)), typed)


def _matching(names: Iterable[str], typed: str) -> list[str]:
    return sorted({name for name in names if name.startswith(typed) and _PLAIN.fullmatch(name)})


async def _names(client: Client, resource: resources.Resource, namespace: str = "") -> list[str]:
    # The version 0 is answered from the API server's cache.
    params = {"resourceVersion": "0"}
    listing = await client.request("GET", resource.path(namespace), params=params, headers=_NAMES_ONLY)
    return [item["metadata"]["name"] for item in listing["items"] or ()]


class _ImpatientLoop(asyncio.SelectorEventLoop):
    """Looks up host names on daemon threads, so that a DNS server that is away cannot delay the exit."""

    async def getaddrinfo(self, host: Any, port: Any, **how: int) -> Any:
        found: concurrent.futures.Future[Any] = concurrent.futures.Future()

        def look_up() -> None:
            if found.set_running_or_notify_cancel():
                try:
                    found.set_result(socket.getaddrinfo(host, port, **how))
                except OSError as error:
                    found.set_exception(error)

        threading.Thread(target=look_up, daemon=True).start()
        return await asyncio.wrap_future(found)


def _ask(ctx: click.Context, question: Callable[[Client], Awaitable[list[str]]]) -> list[str]:
    """Ask the cluster that the flags typed so far select."""
    flags = ctx.params

    async def ask() -> list[str]:
        user, groups, uid = flags.get("as_user"), flags.get("as_group"), flags.get("as_uid")
        who = Impersonation(user=user or "", groups=groups or (), uid=uid or "")
        async with (
            asyncio.timeout(PATIENCE),
            connect(flags.get("kubeconfig"), flags.get("context"), impersonate=who) as client,
        ):
            return await question(client)

    importlib.import_module("kubernetes.aio.config")  # Slow, and not to be counted against the cluster.
    # Without a terminal, a credential plugin does not prompt.
    terminal, sys.stdin = sys.stdin, io.StringIO()
    logging.disable()
    try:
        with asyncio.Runner(loop_factory=_ImpatientLoop) as runner:
            return runner.run(ask())
    except Exception:  # Whatever was printed would land in the middle of the user's command line.
        return []
    finally:
        sys.stdin = terminal
        logging.disable(logging.NOTSET)
