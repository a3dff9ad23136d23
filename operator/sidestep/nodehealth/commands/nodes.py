"""`sidestep nodes`: lists the nodes and domains that have a NodeHealth."""

import click

from sidestep.cli import options
from sidestep.cli.output import fits, print_data, print_table, say, say_wrapped
from sidestep.kube import resources, sources
from sidestep.kube.client import ApiError, Client
from sidestep.model.node import Node
from sidestep.model.store import Store
from sidestep.model.times import format_duration
from sidestep.nodehealth.commands.notes import effect_notes
from sidestep.nodehealth.core.listing import Row, health_rows

_HEADERS = ("NODE", "STATE", "SCOPE", "SINCE", "CAUSE", "PODS LOST", "NEXT PROBE")
_WIDE_HEADERS = (*_HEADERS, "BASIS", "INCIDENTS", "OVERRIDE", "MESSAGE")
_SHORT_HEADERS = (*_HEADERS[:-2], "LOST", "NEXT")
_NONE = "-"


@click.command("nodes")
@click.option("--deleted", is_flag=True, help="Also list deleted nodes whose history is still kept.")
@options.output()
@options.own_namespace("--operator-namespace")
@options.with_client
async def command(client: Client, *, deleted: bool, output: str, operator_namespace: str) -> None:
    """List the nodes, zones and pools that are quarantined or suspect, or lately were.

    PODS LOST is what the present quarantine has counted, or the last one if the node is Healthy again.
    """
    await client.require(resources.NODE_HEALTHS)
    store = Store()
    await sources.fill(client, store, [sources.NODE_HEALTH])
    notes = await effect_notes(client, operator_namespace, store)
    if len(store.node_health):
        notes += await _read_nodes(client, store)
    now = client.clock.now()
    rows = health_rows(store, now, deleted=deleted)
    if not print_data({"items": [row.item(now) for row in rows]}, output):
        print_rows(rows, now, wide=output == "wide")
    for note in notes:
        say_wrapped(note, hanging="  ", err=True)


async def _read_nodes(client: Client, store: Store) -> list[str]:
    try:
        await sources.fill(client, store, [sources.NODES])
    except ApiError as error:
        if error.status != 403:
            raise
        for record in store.node_health:
            store.nodes.put(Node(name=record.name, uid=record.status.node_uid or record.uid))
        return ["You may not list nodes, so some of these may have been deleted or re-created."]
    return []


def print_rows(rows: list[Row], now: float, *, wide: bool) -> None:
    if not rows:
        say("No node is quarantined or suspect. `sidestep probe --all` tests them now.")
        return
    cells = [_cells(row, now) for row in rows]
    for headers in [_WIDE_HEADERS] if wide else [_HEADERS, _SHORT_HEADERS]:
        if fits(headers, table := [line[: len(headers)] for line in cells]):
            print_table(headers, table)
            return
    # A table that is too wide would break names that users need to copy.
    for name, state, scope, since, cause, lost, next_probe, _, _, override, message in cells:
        say_wrapped(f"{name}: {state}" + (f" for {scope}" if scope != _NONE else ""), hanging="    ")
        facts = {"{}": cause, "for the last {}": since, "pods lost: {}": lost, "next probe: {}": next_probe}
        facts["override: {}"] = override
        say_wrapped(", ".join(f.format(v) for f, v in facts.items() if v != _NONE), indent="  ", hanging="  ")
        if wide:
            say_wrapped(message, indent="  ", hanging="  ")


def _cells(row: Row, now: float) -> list[str]:
    spec, status = row.record.spec, row.status
    left = status.next_probe_at - now
    override = str(spec.override_at(now) or "")
    return [
        row.record.subject,
        status.state,
        _NONE if row.healthy else str(status.scope),
        format_duration(now - status.since) if status.since else _NONE,
        status.reason or _NONE,
        str(row.pods_lost),
        _NONE if not status.next_probe_at else format_duration(left) if left >= 1 else "now",
        _NONE if row.healthy else status.basis,
        str(len(status.incidents)),
        f"{override}, {format_duration(spec.until - now)} left"
        if override and spec.until
        else override or _NONE,
        status.message,
    ]
