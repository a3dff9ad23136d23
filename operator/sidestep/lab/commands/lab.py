"""`sidestep lab` runs a local cluster, and its subcommands change the nodes of one that is running."""

import shlex
import string
import sys
import time
from pathlib import Path

import click

from sidestep.cli import options
from sidestep.cli.output import say
from sidestep.kube.client import ApiError, Client
from sidestep.kube.discovery import find_object
from sidestep.kube.resources import NODES
from sidestep.lab import faults
from sidestep.lab import nodes as lab_nodes
from sidestep.lab.binaries import DEFAULT_VERSION
from sidestep.lab.cluster import start_lab, webhook_flag
from sidestep.lab.commands import leaked_gpu
from sidestep.model.base.errors import SidestepError
from sidestep.model.base.record import Json

_GUIDE = """\
The lab is running, with {nodes} nodes. In another terminal:

  export KUBECONFIG={kubeconfig} PATH={path}:$PATH
  sidestep lab break node-0
  kubectl annotate namespace default sidestep.dev/steering=enforce
  kubectl create deployment web --image=app --replicas=30
  sidestep status
  sidestep lab mend node-0

To watch it in a browser, run `sidestep ui` there too, and open the URL that it prints.
Logs are in {folder}. Ctrl-C stops the lab and removes all of it."""
_FAULT_LIST = "\b\nFaults:\n" + "\n".join(f"  {name:15} {f.summary}" for name, f in faults.FAULTS.items())
_USE_THE_LAB = "set KUBECONFIG as `sidestep lab` printed it"
_FAULT_NAME = click.Choice(list(faults.FAULTS))
_gpus = click.option(
    "--gpus", type=click.IntRange(0, 1024), default=0, help=f"How many {lab_nodes.GPU} a node has."
)


@click.group("lab", invoke_without_command=True)
@click.option("--nodes", type=click.IntRange(0, 5000), default=10, help="How many simulated nodes.")
@click.option(
    "--zones",
    type=click.IntRange(1, 26),
    default=3,
    help="How many zones the nodes are spread over: zone-a, zone-b and so on.",
)
@_gpus
@click.option(
    "--kubernetes",
    type=click.Choice([DEFAULT_VERSION, "1.33.4", "1.32.3"]),
    default=DEFAULT_VERSION,
    help="Its version.",
)
@click.option("--operator/--no-operator", default=True, help="Whether to run Sidestep in it.")
@click.pass_context
def command(
    ctx: click.Context, *, nodes: int, zones: int, gpus: int, kubernetes: str, operator: bool
) -> None:
    """Run a local cluster to play with: a real control plane, and simulated nodes."""
    if ctx.invoked_subcommand:
        return
    with start_lab(version=kubernetes) as lab:
        for number in range(nodes):
            lab.add_node(f"node-{number}", zone=f"zone-{string.ascii_lowercase[number % zones]}", gpus=gpus)
        if operator:
            lab.start_operator(webhook_flag())
        path = shlex.quote(f"{lab.plane.binaries}:{Path(sys.executable).parent}")
        kubeconfig = shlex.quote(str(lab.kubeconfig))
        click.echo(_GUIDE.format(nodes=nodes, kubeconfig=kubeconfig, path=path, folder=lab.processes.folder))
        while True:
            lab.processes.check()
            time.sleep(1)


@command.command("break", epilog=_FAULT_LIST)
@click.argument("node", required=False)
@click.option(
    "--zone", metavar="NAME", help="Instead of NODE: all nodes of this zone, and those added later."
)
@click.option("--fault", type=_FAULT_NAME, default="reject", metavar="FAULT", help="--help lists the faults.")
@options.with_client
async def break_node(client: Client, *, node: str | None, zone: str | None, fault: str) -> None:
    """Give a node or a zone of the running lab a fault."""
    say(f"{await _set_fault(client, node, zone, fault)} {faults.FAULTS[fault].summary}.")


@command.command("mend")
@click.argument("node", required=False)
@click.option("--zone", metavar="NAME", help="Instead of NODE: all nodes of this zone.")
@options.with_client
async def mend_node(client: Client, *, node: str | None, zone: str | None) -> None:
    """Take the fault of a node or a zone away."""
    say(f"{await _set_fault(client, node, zone, faults.HEALTHY)} is healthy.")


@command.command("add", epilog=_FAULT_LIST)
@click.argument("node")
@click.option("--zone", default="zone-a", metavar="NAME", help="Its zone.")
@_gpus
@click.option(
    "--fault",
    type=_FAULT_NAME,
    metavar="FAULT",
    help="Instead of its zone's fault, one of those that --help lists.",
)
@options.with_client
async def add_node(client: Client, *, node: str, zone: str, gpus: int, fault: str | None) -> None:
    """Add a node to the running lab."""
    zone_faults = await _zone_faults(client)
    fault = fault or lab_nodes.zone_fault(zone_faults, zone)
    allocatable = {lab_nodes.GPU: str(gpus)} if gpus else {}
    labels = {lab_nodes.ZONE_LABEL: zone}
    await client.create(NODES, lab_nodes.new_node(node, labels=labels, allocatable=allocatable, fault=fault))
    # Admission has added a not-ready taint, and the controller that would remove it is off.
    await client.patch(NODES, "", node, {"spec": {"taints": []}})
    state = faults.FAULTS[fault].summary if fault in faults.FAULTS else "is healthy"
    say(f"{node} has joined {zone}, and {state}.")


@command.command("reboot")
@click.argument("node")
@options.with_client
async def reboot_node(client: Client, *, node: str) -> None:
    """Give a node a new boot ID. Its fault and its pods stay."""
    await _require_simulated(client, node)
    await client.patch(NODES, "", node, lab_nodes.reboot_patch(), "status")
    say(f"{node} has rebooted.")


command.add_command(leaked_gpu.command)


async def _set_fault(client: Client, node: str | None, zone: str | None, fault: str) -> str:
    """Set the fault on the node or the zone, and return the subject of a sentence about it."""
    if node and not zone:
        await _require_simulated(client, node)
        await client.patch(NODES, "", node, lab_nodes.fault_patch(fault))
        return node
    if node or not zone:
        raise click.UsageError("give either NODE or --zone")
    broken = lab_nodes.zone_fault(await _zone_faults(client), zone) != faults.HEALTHY
    members = [
        body["metadata"]["name"]
        for body in await client.items(NODES)
        if lab_nodes.is_simulated(body)
        and body["metadata"].get("labels", {}).get(lab_nodes.ZONE_LABEL) == zone
    ]
    if not (members or broken):
        raise SidestepError(f"no node of the lab is in the zone {zone[:80]!r}")
    merge = {"Content-Type": "application/merge-patch+json"}
    await client.request("PATCH", lab_nodes.ZONE_FAULTS, lab_nodes.zone_patch(zone, fault), headers=merge)
    for member in members:
        await client.patch(NODES, "", member, lab_nodes.fault_patch(fault))
    return f"Every node in {zone}"


async def _require_simulated(client: Client, node: str) -> None:
    _, body = await find_object(client, NODES, "", node)
    if not lab_nodes.is_simulated(body):
        raise SidestepError(f"{node} is not a node of the lab; {_USE_THE_LAB}")


async def _zone_faults(client: Client) -> Json:
    """Return the ConfigMap of zone faults. A cluster without it is not a lab, and must not be changed."""
    try:
        return await client.request("GET", lab_nodes.ZONE_FAULTS)
    except ApiError as error:
        if error.status == 404:
            raise SidestepError(f"this cluster is not a lab; {_USE_THE_LAB}") from None
        raise
