"""`sidestep uninstall`"""

import asyncio

import click

from sidestep.cli import options
from sidestep.cli.output import say
from sidestep.cluster import lease, pause, removal, webhooks
from sidestep.cluster.client import ApiError, Client
from sidestep.model.errors import SidestepError
from sidestep.model.names import STEER_GATE
from sidestep.model.record import Json

# The operator reads the pause every second, and API servers drop a webhook about as fast.
_SETTLE_SECONDS = 2
_MAX_PASSES = 10


@click.command("uninstall")
@options.own_namespace()
@click.option("--dry-run", is_flag=True, help="Only list what would be removed.")
@options.with_client
async def command(client: Client, *, namespace: str, dry_run: bool) -> None:
    """Remove Sidestep's webhooks, gates and node labels.

    It also lists the templates that still carry a Sidestep gate: their new pods would wait for ever. An
    operator that still runs is paused, so that it adds nothing back. Delete its manifests afterwards.
    """
    configurations = await webhooks.configurations(client)
    namespace = _installed_in(list(configurations.values())) or namespace
    running = await lease.leader(client, namespace)
    verb = "Would remove" if dry_run else "Removed"
    if running and not dry_run:
        await pause.pause(client, namespace, None)
    if running:
        done = "would be" if dry_run else "is now"
        say(f"The operator in {namespace} still runs, and {done} paused until `sidestep resume`")
    for resource in configurations:
        if not dry_run:
            await client.delete(resource, "", webhooks.NAME)
        say(f"{verb} {removal.named(resource.kind, '', webhooks.NAME)}")
    if (running or configurations) and not dry_run:
        await asyncio.sleep(_SETTLE_SECONDS)
    traces, problems = (await _traces(client), []) if dry_run else await _sweep(client)
    for trace in traces:
        say(f"{verb} {trace}")
    if not (configurations or traces or problems):
        say("No webhooks, gates or node labels to remove")
    problems += await _list_templates(client, traces)
    for problem in problems[1:]:
        say(problem, err=True)
    if problems:
        raise SidestepError(f"not finished: {problems[0]}")


def _installed_in(configurations: list[Json]) -> str:
    """Where the webhooks point: that operator must be paused, whatever --namespace says."""
    hooks = (hook for body in configurations for hook in body.get("webhooks") or ())
    return next(
        (service["namespace"] for hook in hooks if (service := hook["clientConfig"].get("service"))), ""
    )


async def _traces(client: Client) -> list[removal.Trace]:
    return [*await removal.gated_pods(client), *await removal.labelled_nodes(client)]


async def _sweep(client: Client) -> tuple[list[removal.Trace], list[str]]:
    """What was removed, and what could not be. One refusal does not stop the rest."""
    removed: list[removal.Trace] = []
    refused: dict[str, str] = {}
    slots = asyncio.Semaphore(8)

    async def remove(trace: removal.Trace) -> None:
        try:
            async with slots:
                await client.patch(trace.resource, trace.namespace, trace.name, trace.patch)
            removed.append(trace)
        except ApiError as error:
            if error.status not in (404, 409):  # After a lost race, the next pass finds it again.
                refused[str(trace)] = f"cannot remove {trace}: {error}"

    for _ in range(_MAX_PASSES):
        if not (traces := [trace for trace in await _traces(client) if str(trace) not in refused]):
            return sorted(removed, key=str), list(refused.values())
        await asyncio.gather(*map(remove, traces))
    return removed, ["new gated pods keep coming; fix their templates and run this again", *refused.values()]


async def _list_templates(client: Client, traces: list[removal.Trace]) -> list[str]:
    templates, problems = await removal.gated_templates(client)
    # Other kinds cannot be searched, but their pods give them away.
    templates += sorted(
        {
            removal.named(trace.owner[0], trace.namespace, trace.owner[1])
            for trace in traces
            if trace.owner and trace.owner[0] not in removal.KINDS_SEARCHED and STEER_GATE in trace.what
        }
    )
    if templates:
        say("These still carry a Sidestep gate. Remove it, or their new pods will never start:")
    for template in templates:
        say(f"  {template}")
    return problems
