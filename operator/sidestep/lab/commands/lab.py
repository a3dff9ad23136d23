"""`sidestep lab`"""

import shlex
import sys
import time
from pathlib import Path

import click

from sidestep.cli import options
from sidestep.cli.output import say
from sidestep.kube.client import Client
from sidestep.kube.discovery import find_object
from sidestep.kube.resources import NODES
from sidestep.lab import faults
from sidestep.lab.binaries import DEFAULT_VERSION
from sidestep.lab.cluster import start_lab, webhook_flag
from sidestep.lab.commands import leaked_gpu
from sidestep.model.errors import SidestepError

_GUIDE = """\
The lab is running, with {nodes} nodes. In another terminal:

  export KUBECONFIG={kubeconfig} PATH={path}:$PATH
  sidestep lab break node-0
  kubectl annotate namespace default sidestep.dev/steering=enforce
  kubectl create deployment web --image=app --replicas=30
  sidestep status
  sidestep lab mend node-0

Logs are in {folder}. Ctrl-C stops the lab and removes all of it."""


@click.group("lab", invoke_without_command=True)
@click.option("--nodes", type=click.IntRange(0, 5000), default=10, help="How many simulated nodes.")
@click.option(
    "--kubernetes",
    type=click.Choice([DEFAULT_VERSION, "1.33.4", "1.32.3"]),
    default=DEFAULT_VERSION,
    help="Its version.",
)
@click.option("--operator/--no-operator", default=True, help="Whether to run Sidestep in it.")
@click.pass_context
def command(ctx: click.Context, *, nodes: int, kubernetes: str, operator: bool) -> None:
    """Run a local cluster to play with: a real control plane, and simulated nodes."""
    if ctx.invoked_subcommand:
        return
    with start_lab(version=kubernetes) as lab:
        for number in range(nodes):
            lab.add_node(f"node-{number}")
        if operator:
            lab.start_operator(webhook_flag())
        path = shlex.quote(f"{lab.plane.binaries}:{Path(sys.executable).parent}")
        kubeconfig = shlex.quote(str(lab.kubeconfig))
        click.echo(_GUIDE.format(nodes=nodes, kubeconfig=kubeconfig, path=path, folder=lab.processes.folder))
        while True:
            lab.processes.check()
            time.sleep(1)


@command.command(
    "break",
    epilog="\b\nFaults:\n" + "\n".join(f"  {name:15} {f.summary}" for name, f in faults.FAULTS.items()),
)
@click.argument("node")
@click.option(
    "--fault", type=click.Choice(list(faults.FAULTS)), default="reject", metavar="FAULT", help="See below."
)
@options.with_client
async def break_node(client: Client, *, node: str, fault: str) -> None:
    """Give a node of the running lab a fault."""
    await _set_fault(client, node, fault)
    say(f"{node} {faults.FAULTS[fault].summary}.")


@command.command("mend")
@click.argument("node")
@options.with_client
async def mend_node(client: Client, *, node: str) -> None:
    """Take a node's fault away."""
    await _set_fault(client, node, faults.HEALTHY)
    say(f"{node} is healthy.")


command.add_command(leaked_gpu.command)


async def _set_fault(client: Client, node: str, fault: str) -> None:
    _, body = await find_object(client, NODES, "", node)
    if faults.APPLIED not in (body["metadata"].get("annotations") or {}):
        raise SidestepError(f"{node} is not a node of the lab; set KUBECONFIG as `sidestep lab` printed it")
    await client.patch(NODES, "", node, {"metadata": {"annotations": {faults.FAULT: fault}}})
