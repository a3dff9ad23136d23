"""`sidestep resume` ends a pause."""

import click

from sidestep.cli import options
from sidestep.cli.output import say
from sidestep.kube.client import Client
from sidestep.kube.pause import resume


@click.command("resume")
@options.own_namespace()
@options.with_client
async def command(client: Client, *, namespace: str) -> None:
    """End a pause."""
    say(
        "Resumed."
        if await resume(client, namespace)
        else f"Sidestep was not paused in the namespace {namespace}."
    )
