"""`sidestep explain`: repeats the operator's decision for one object, and prints the reasons."""

import gc

import click

from sidestep.cli import completion, options
from sidestep.cli.notes import operator_notes
from sidestep.cli.output import print_data, say_wrapped
from sidestep.kube import sources
from sidestep.kube.client import Client
from sidestep.kube.clock import Clock
from sidestep.kube.node_pods import MOST_PODS
from sidestep.kube.nodehealth import read_node_health
from sidestep.kube.owner_rights import unreadable_owner
from sidestep.model.base.record import Json, Ref, printable, some
from sidestep.model.pods.owner import Chain
from sidestep.model.pods.pod import Pod
from sidestep.steering.commands.missing import missing_sections
from sidestep.steering.commands.pending import diagnose_pods
from sidestep.steering.commands.targets import find_target, sample_of
from sidestep.steering.core.explain import Explanation, explain_node, explain_pod, explain_workload
from sidestep.steering.core.explain_fields import node_fields, pod_fields, workload_fields
from sidestep.steering.core.explain_pending import pending_lines
from sidestep.steering.core.explain_retries import retry_fields
from sidestep.steering.core.faults import weigh
from sidestep.steering.core.pending_notes import awaits_node
from sidestep.steering.core.plan import decide
from sidestep.steering.reader import WorkloadReader

_MOST_DIAGNOSES = 5


@click.command("explain")
@click.argument("target", nargs=-1, required=True, metavar="KIND/NAME", shell_complete=completion.targets)
@options.namespace
@options.output()
@click.option(
    "--all-pods", is_flag=True, help=f"If free room matters, list all pods, even past {MOST_PODS:,}."
)
@options.own_namespace("--operator-namespace")
@options.with_client
async def command(
    client: Client,
    *,
    target: tuple[str, ...],
    namespace: str | None,
    output: str,
    operator_namespace: str,
    all_pods: bool = False,
) -> None:
    """Say why a pod, workload or node was or was not acted on, and why pods are Pending or missing.

    For example: pod/web-0, deploy/web, cronjob/backup, group/ci, airflow/sales/load or node/worker-3.
    """
    # Listings make millions of objects and no cycles. Looking for those would take a quarter of the time.
    gc.set_threshold(100_000)
    namespace = options.scope(client, namespace)
    ref = await find_target(client, target, namespace)
    reader = WorkloadReader(client, namespace, all_pods=all_pods)
    is_node = ref.is_a("", "Node")
    notes = await operator_notes(client, operator_namespace, reader.store, "" if is_node else namespace)
    if why := await read_node_health(client, reader.store):
        notes.append(f"Quarantines are left out, because {why}.")
    fields: Json = {}
    if is_node:
        explanation = await _node(ref, reader, client.clock, fields)
    else:
        explanation, chain = await explain_pod_or_workload(ref, reader, client.clock, fields=fields)
        if unread := await unreadable_owner(client, operator_namespace, namespace, chain):
            notes.append(f"{unread}.")
    if reader.unread:
        notes.append(f"You may not list {', '.join(reader.unread)}, so this may be incomplete.")
    if reader.too_many_pods:
        notes.append(
            f"The cluster has over {MOST_PODS:,} unfinished pods, and only some were read. What this says "
            "of free room and of preemption may differ from the operator's view; --all-pods reads them all."
        )
    if notes:
        explanation["Note"] = notes
    if not print_data({**explanation, **fields, "unread": reader.unread}, output):
        _print(explanation)


async def _node(ref: Ref, reader: WorkloadReader, clock: Clock, fields: Json) -> Explanation:
    await reader.read(sources.NODES, sources.DETOURS, sources.POLICIES)
    fields["node"] = node_fields(ref.name, reader.store, clock.now())
    return explain_node(ref.name, reader.store, clock.now())


async def explain_pod_or_workload(
    ref: Ref, reader: WorkloadReader, clock: Clock, *, fields: Json | None = None
) -> tuple[Explanation, Chain]:
    """Return the explanation, and the owners of the pod that it is about. Fill `fields` for scripts."""
    members = await reader.members()
    sample = await sample_of(ref, members, reader)
    workload = sample.workload.ref
    snapshot = await reader.snapshot(workload, [m.pod for m in members if m.workload.belongs_to(workload)])
    sample = next((m for m in snapshot.members if m.pod.uid == sample.pod.uid), sample)
    now = clock.now()
    is_pod = bool(sample.pod.uid) and ref.uid == sample.pod.uid
    explain = explain_pod if is_pod else explain_workload
    await reader.read_room([sample.pod], lambda: explain(sample, snapshot, decide(snapshot, now), now))
    plan = decide(snapshot, now)
    explanation = explain(sample, snapshot, plan, now)

    weighed = {m.pod.uid: m for m in weigh(snapshot, now).members}
    if is_pod:
        about = [weighed.get(sample.pod.uid, sample)]
    else:
        about = sorted((m for m in weighed.values() if m.pod.live), key=lambda m: m.pod.name)
    kinds = _by_kind([m.pod for m in about if awaits_node(m.pod)])
    diagnoses = await diagnose_pods(reader, [pods[0] for pods in kinds[:_MOST_DIAGNOSES]])
    sections: Explanation = {}
    for pod, *alike in kinds[:_MOST_DIAGNOSES]:
        lines = sections[f"Why {pod.name} is Pending"] = pending_lines(
            diagnoses[pod.name], is_gated=bool(pod.gates)
        )
        if alike:
            lines.append(
                f"{len(alike)} more pod(s) like it wait too: {some((p.name for p in alike), limit=3)}."
            )
    if rest := [pod.name for pods in kinds[_MOST_DIAGNOSES:] for pod in pods]:
        sections["Other Pending pods"] = [
            f"{len(rest)} more are not explained here. Ask about each: {some(rest)}."
        ]
    owners = [] if is_pod else [ref, *(owner.ref for owner in sample.workload.chain)]
    missing, missing_fields = await missing_sections(reader, sample.pod.namespace, owners)
    sections |= missing
    if fields is not None:
        fields["workload"] = workload_fields(sample, snapshot, now)
        fields["pods"] = [pod_fields(m, plan, diagnoses.get(m.pod.name)) for m in about]
        fields |= missing_fields
        fields["retries"] = retry_fields(sample, [sample] if is_pod else snapshot.members, snapshot)
    # These answer the question, so they come straight after the first section.
    first = next(iter(explanation))
    return {first: explanation[first], **sections, **explanation}, sample.workload.chain


def _by_kind(pods: list[Pod]) -> list[list[Pod]]:
    """Group the pods by what they ask of a node, since replicas share one answer."""
    kinds: dict[object, list[Pod]] = {}
    for pod in pods:
        asks = (
            pod.revision,
            pod.gates,
            pod.placement,
            tuple(pod.requests.items()),
            pod.exclusions.required_by,
            pod.volume_claims,
            pod.name if pod.ephemeral_classes else "",
            tuple(claim.template or claim.name for claim in pod.claims),
        )
        kinds.setdefault(asks, []).append(pod)
    return list(kinds.values())


def _print(explanation: Explanation) -> None:
    for heading, lines in explanation.items():
        click.secho(printable(heading), bold=True)
        for line in lines:
            say_wrapped(line, indent="  ", hanging="  ")
