"""Claims as `sidestep claims` prints them."""

from collections.abc import Sequence

import msgspec

from sidestep.claims import wording
from sidestep.claims.findings import diagnose
from sidestep.claims.situation import named_nodes, situation_of
from sidestep.cli.output import print_table, say
from sidestep.model.claim import Claim, Consumer
from sidestep.model.record import Json, some
from sidestep.model.store import Store


def describe(claim: Claim, store: Store, now: float, *, knows_nodes: bool) -> Json:
    situation = situation_of(claim, store)
    if not knows_nodes:
        situation = msgspec.structs.replace(situation, nodes=None)
    states = {"deleted": claim.deleting, "allocated": claim.allocated, "reserved": claim.consumers}
    entries = wording.entries(claim.name, diagnose(situation, now), {})
    return {
        "namespace": claim.namespace,
        "name": claim.name,
        "state": ",".join(state for state, holds in states.items() if holds) or "pending",
        "devices": [{"driver": d.driver, "pool": d.pool, "device": d.device} for d in claim.devices],
        "everyNode": claim.allocated and claim.reach is None,
        "nodes": named_nodes(claim) or sorted(situation.nodes or ()),
        "holders": msgspec.to_builtins(list(claim.consumers)),
        "waiting": [pod.name for pod in situation.wanting if not pod.node],
        "findings": [{"reason": entry.reason, "message": entry.message} for entry in entries],
    }


def print_claims(items: Sequence[Json], *, wide: bool, with_namespace: bool) -> None:
    headers = ["NAMESPACE", "NAME", "STATE", "DEVICES", "NODE", "HOLDERS", "FINDINGS", "WAITING"]
    columns = slice(0 if with_namespace else 1, None if wide else -1)
    print_table(headers[columns], [_row(item, wide)[columns] for item in items])
    notes = [(item, finding) for item in items for finding in item["findings"]]
    if notes:
        say("")
    for item, finding in notes:
        name = f"{item['namespace']}/{item['name']}" if with_namespace else item["name"]
        say(f"{name}: {finding['reason']}: {finding['message']}")


def _row(item: Json, wide: bool) -> list[str]:
    def cell(values: Sequence[object]) -> str:
        return some(values, limit=len(values) if wide else 2) or "<none>"

    return [
        item["namespace"],
        item["name"],
        item["state"],
        cell(["/".join(device.values()) if wide else device["device"] for device in item["devices"]]),
        "<any>" if item["everyNode"] else cell(item["nodes"]),
        cell(msgspec.convert(item["holders"], list[Consumer])),
        ",".join(finding["reason"] for finding in item["findings"]) or "<none>",
        cell(item["waiting"]),
    ]
