"""`sidestep claims`"""

import time

import click

from sidestep.cli import options
from sidestep.cli.claim_views import describe, print_claims
from sidestep.cli.output import print_data, say
from sidestep.cluster.claims import read_claims
from sidestep.cluster.client import Client
from sidestep.cluster.sources import dra_sources
from sidestep.model.errors import SidestepError
from sidestep.model.store import Store


@click.command("claims")
@click.argument("name", required=False)
@options.namespace
@options.all_namespaces
@click.option("-l", "--selector", default="", metavar="LABELS", help="Only claims with these labels.")
@click.option("--findings", "only_findings", is_flag=True, help="Only claims with a finding.")
@options.output()
@options.with_client
async def command(
    client: Client,
    *,
    name: str | None,
    namespace: str | None,
    all_namespaces: bool,
    selector: str,
    only_findings: bool,
    output: str,
) -> None:
    """List DRA ResourceClaims with their devices, nodes, holders and findings.

    It needs no operator, and shows a finding at once, even one that Kubernetes is about to put right.
    """
    scope, store, knows_nodes = options.scope(client, namespace, all_namespaces), Store(), True
    where = f"in the namespace {scope}" if scope else "in any namespace"
    if served := await dra_sources(client):
        knows_nodes = await read_claims(client, store, served[0], scope, labels=selector)
    else:
        where = "because the cluster does not serve DRA (resource.k8s.io)"
    claims = sorted(
        (claim for claim in store.claims if name in (None, claim.name)),
        key=lambda claim: (claim.namespace, claim.name),
    )
    if name is not None and not claims:
        raise SidestepError(f"there is no ResourceClaim {name!r} {where}")
    if not knows_nodes:
        say("You may not list nodes, so findings that depend on them are left out.", err=True)
    now = time.time()
    items = [describe(claim, store, now, knows_nodes=knows_nodes) for claim in claims]
    items = [item for item in items if item["findings"] or not only_findings]
    if not items:
        say(f"No ResourceClaims {'with findings' if only_findings else 'found'} {where}.", err=True)
    if not print_data({"items": items}, output) and items:
        print_claims(items, wide=output == "wide", with_namespace=not scope)
