"""`sidestep doctor` prints the findings of its checks, and fails if one is an error."""

import click
from rich.text import Text

from sidestep.admin.doctor.checks import examine
from sidestep.admin.doctor.finding import Site
from sidestep.cli import options
from sidestep.cli.exit_status import NegativeVerdict
from sidestep.cli.output import print_data, print_table
from sidestep.kube.client import Client

_COLOURS = {"ok": "green", "warning": "yellow", "error": "bold red"}


@click.command("doctor")
@options.own_namespace()
@click.option(
    "--probe-namespace",
    default="default",
    metavar="NAME",
    help="Where a dry-run pod shows whether the API server reaches the webhook.",
)
@options.output()
@options.with_client
async def command(client: Client, *, namespace: str, probe_namespace: str, output: str) -> None:
    """Check an installation. It changes nothing, and fails on an error but not on a warning."""
    findings = await examine(Site(client, namespace, probe_namespace))
    if not print_data({"checks": [{"name": name, **f._asdict()} for name, f in findings.items()]}, output):
        rows = [(name, Text(f.status, _COLOURS[f.status]), f.detail) for name, f in findings.items()]
        print_table(("CHECK", "STATUS", "DETAIL"), rows)
    if failed := [name for name, finding in findings.items() if finding.status == "error"]:
        raise NegativeVerdict(f"failed checks: {', '.join(failed)}")
