"""`sidestep doctor` prints the findings of its checks, and fails if one is an error."""

from pathlib import Path

import click
from rich.text import Text

from sidestep.admin.bundle import archive, reader
from sidestep.admin.bundle.contents import INDEX
from sidestep.admin.bundle.redaction import Redactor
from sidestep.admin.doctor.checks import examine, locate
from sidestep.admin.doctor.finding import Site
from sidestep.cli import options
from sidestep.cli.exit_status import NegativeVerdict
from sidestep.cli.output import print_data, print_table, say
from sidestep.kube.client import Client
from sidestep.model.base.record import Json

_COLOURS = {"ok": "green", "warning": "yellow", "error": "bold red"}


@click.command("doctor")
@options.own_namespace()
@click.option(
    "--probe-namespace",
    default="default",
    metavar="NAME",
    help="Where dry runs show whether the API server reaches the webhooks.",
)
@click.option(
    "--bundle",
    type=click.Path(readable=False),
    callback=lambda ctx, param, name: None if name is None else archive.check_path(name),
    metavar="FILE",
    help="Also write a new .tar.gz for a bug report, with no Secret, token or pod environment.",
)
@options.output()
@options.with_client
async def command(
    client: Client, *, namespace: str, probe_namespace: str, bundle: Path | None, output: str
) -> None:
    """Check an installation. It changes nothing, and fails on an error but not on a warning."""
    site = await locate(Site(client, namespace, probe_namespace))
    findings = await examine(site)
    data = {"checks": [{"name": name, **f._asdict()} for name, f in findings.items()]}
    if not print_data(data, output):
        rows = [(name, Text(f.status, _COLOURS[f.status]), f.detail) for name, f in findings.items()]
        print_table(("CHECK", "STATUS", "DETAIL"), rows)
    if bundle:
        await _write_bundle(site, data, bundle)
    if failed := [name for name, finding in findings.items() if finding.status == "error"]:
        raise NegativeVerdict(f"failed checks: {', '.join(failed)}")


async def _write_bundle(site: Site, findings: Json, path: Path) -> None:
    redactor = Redactor(public=site.namespace)
    redactor.learn_kubeconfig(click.get_current_context().params["kubeconfig"])
    contents = await reader.read(site.client, site.namespace, redactor)
    contents.add("doctor.json", "The findings of `sidestep doctor`", findings)
    now = site.client.clock.now()
    archive.write(path, files := contents.render(redactor, now), now)
    missing = (("no right to read", contents.forbidden), ("could not read", contents.unread))
    gaps = "".join(f"; {words}: {len(found)}" for words, found in missing if found)
    say(
        f"Wrote {path} ({len(files)} files{gaps}). Its {INDEX} lists them. Read it before you share it.",
        err=True,
    )
