"""`sidestep explain`: repeats the operator's decision for one object, and prints the reasons."""

import click

from sidestep.cli import options
from sidestep.cli.notes import operator_notes
from sidestep.cli.output import print_data, say_wrapped
from sidestep.kube import sources
from sidestep.kube.client import Client
from sidestep.kube.clock import Clock
from sidestep.kube.nodehealth import read_node_health
from sidestep.kube.owner_rights import unreadable_owner
from sidestep.model.owner import Chain
from sidestep.model.record import Ref, printable
from sidestep.steering.commands.targets import find_target, sample_of
from sidestep.steering.core.explain import Explanation, explain_node, explain_pod, explain_workload
from sidestep.steering.core.plan import decide
from sidestep.steering.reader import WorkloadReader


@click.command("explain")
@click.argument("target", nargs=-1, required=True, metavar="KIND/NAME")
@options.namespace
@options.output()
@options.own_namespace("--operator-namespace")
@options.with_client
async def command(
    client: Client, *, target: tuple[str, ...], namespace: str | None, output: str, operator_namespace: str
) -> None:
    """Say why a pod, workload or node was or was not acted on.

    For example: pod/web-0, deploy/web, cronjob/backup, group/ci, airflow/sales/load or node/worker-3.
    """
    namespace = options.scope(client, namespace)
    ref, reader = await find_target(client, target, namespace), WorkloadReader(client, namespace)
    is_node = ref.is_a("", "Node")
    notes = await operator_notes(client, operator_namespace, reader.store, "" if is_node else namespace)
    if why := await read_node_health(client, reader.store):
        notes.append(f"Quarantines are left out, because {why}.")
    if is_node:
        explanation = await _node(ref, reader, client.clock)
    else:
        explanation, chain = await _pod_or_workload(ref, reader, client.clock)
        if unread := await unreadable_owner(client, operator_namespace, namespace, chain):
            notes.append(f"{unread}.")
    if reader.unread:
        notes.append(f"You may not list {', '.join(reader.unread)}, so this may be incomplete.")
    if notes:
        explanation["Note"] = notes
    if not print_data(explanation, output):
        _print(explanation)


async def _node(ref: Ref, reader: WorkloadReader, clock: Clock) -> Explanation:
    await reader.read(sources.NODES, sources.DETOURS, sources.POLICIES)
    return explain_node(ref.name, reader.store, clock.now())


async def _pod_or_workload(ref: Ref, reader: WorkloadReader, clock: Clock) -> tuple[Explanation, Chain]:
    """Return the explanation, and the owners of the pod that it is about."""
    members = await reader.members()
    sample = await sample_of(ref, members, reader)
    workload = sample.subject.workload
    snapshot = await reader.snapshot(workload, [m.pod for m in members if m.subject.belongs_to(workload)])
    sample = next((m for m in snapshot.members if m.pod.uid == sample.pod.uid), sample)
    now = clock.now()
    explain = explain_pod if sample.pod.uid and ref.uid == sample.pod.uid else explain_workload
    return explain(sample, snapshot, decide(snapshot, now), now), sample.subject.chain


def _print(explanation: Explanation) -> None:
    for heading, lines in explanation.items():
        click.secho(printable(heading), bold=True)
        for line in lines:
            say_wrapped(line, indent="  ", hanging="  ")
