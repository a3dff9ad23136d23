"""`sidestep uninstall` removes what deleting Sidestep's manifests would leave behind."""

from collections.abc import Awaitable

import click

from sidestep.admin import removal
from sidestep.cli import options
from sidestep.cli.output import say
from sidestep.kube import lease, pause, webhooks
from sidestep.kube.client import ApiError, Client
from sidestep.model.errors import SidestepError
from sidestep.model.names import STEER_GATE

# How long to wait before removing gates and marks, so that nothing adds them back. The operator reads the
# pause every second, and API servers stop calling a deleted webhook about as fast.
_SETTLE_SECONDS = 2


@click.command("uninstall")
@options.own_namespace()
@click.option("--dry-run", is_flag=True, help="Only list what would be removed.")
@options.with_client
async def command(client: Client, *, namespace: str, dry_run: bool) -> None:
    """Remove Sidestep's webhooks, gates and probe pods, and its marks on nodes.

    It also lists the templates that still carry a Sidestep gate: their new pods would wait for ever. An
    operator that still runs is paused, so that it adds nothing back. Delete its manifests afterwards.
    """
    configurations = await webhooks.configurations(client)
    # The operator that the webhooks point at must be paused, whatever --namespace says.
    namespace = webhooks.installed_in(configurations) or namespace
    running = await lease.leader(client, namespace)
    verb = "Would remove" if dry_run else "Removed"
    problems: list[str] = []
    if running and (dry_run or await _attempt(pause.pause(client, namespace, None), "pause", problems)):
        done = "would be" if dry_run else "is now"
        say(f"The operator in {namespace} still runs, and {done} paused until `sidestep resume`")
    for resource in configurations:
        name = removal.named(resource.kind, "", webhooks.NAME)
        if dry_run or await _attempt(client.delete(resource, "", webhooks.NAME), f"remove {name}", problems):
            say(f"{verb} {name}")
    if (running or configurations) and not dry_run:
        await client.clock.sleep(_SETTLE_SECONDS)
    traces, refused = (await removal.all_traces(client), []) if dry_run else await removal.sweep(client)
    problems += refused
    for trace in traces:
        say(f"{verb} {trace}")
    if not (configurations or traces or problems):
        say("No webhooks, gates or node labels to remove")
    problems += await _list_templates(client, traces)
    for problem in problems[1:]:
        say(problem, err=True)
    if problems:
        raise SidestepError(f"not finished: {problems[0]}")


async def _attempt(call: Awaitable[object], what: str, problems: list[str]) -> bool:
    """Await an API call, and return False and add to `problems` if it fails.

    The uninstall goes on after a failure, so that gated pods are still released.
    """
    try:
        await call
    except ApiError as error:
        problems.append(f"cannot {what}: {error}")
        return False
    return True


async def _list_templates(client: Client, traces: list[removal.Trace]) -> list[str]:
    """Print the objects whose pod templates carry a Sidestep gate, and return the searches that failed."""
    templates, problems = await removal.gated_templates(client)
    # The templates of other kinds are not searched, so such an owner is found through its gated pods.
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
