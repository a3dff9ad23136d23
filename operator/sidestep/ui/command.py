"""`sidestep ui`: serves the page until it is interrupted."""

import asyncio

import click

from sidestep.cli import completion, options
from sidestep.cli.output import say
from sidestep.kube.client import Client


@click.command("ui")
@click.option(
    "--port", type=click.IntRange(0, 65535), default=0, help="The port on 127.0.0.1; 0 is any free one."
)
@click.option(
    "-n",
    "--namespace",
    callback=options.dns_label,
    metavar="NAME",
    shell_complete=completion.namespaces,
    help="What to show if you may not see all namespaces, instead of the context's namespace.",
)
@options.own_namespace("--operator-namespace")
@options.with_client
async def command(client: Client, *, port: int, namespace: str | None, operator_namespace: str) -> None:
    """Serve a read-only page of nodes, incidents, workloads, capacity, quotas and claims.

    It listens on loopback, shows what your own kubeconfig may read, and prints its URL once it has loaded
    the cluster. Whoever has that URL and can reach this machine's loopback sees the same.
    """
    # Imported late, to keep `--help` fast.
    from sidestep.ui.cluster import LiveCluster
    from sidestep.ui.server import serving

    cluster = LiveCluster(client, options.scope(client, namespace), operator_namespace)
    async with serving(cluster, port) as url:
        await cluster.discover()
        async with asyncio.TaskGroup() as group:
            group.create_task(cluster.run())
            await cluster.loaded()
            say(url)
            say("Open that URL in a browser. Ctrl-C stops the page.", err=True)
