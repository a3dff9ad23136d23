"""Words what is wrong with a node, and why pods keep off it, so that commands and pages say the same."""

import enum
import re
from typing import NamedTuple

from sidestep.model.base.modes import Mode, parse_mode
from sidestep.model.base.record import Json, some
from sidestep.model.base.times import format_duration, format_time
from sidestep.model.cluster.node import Node
from sidestep.model.crds.nodehealth import (
    CHECK_REASONS,
    CrashingWorkload,
    Experiment,
    NodeHealth,
    Reason,
    State,
)
from sidestep.model.pods.tools import display_name
from sidestep.model.store.store import Store
from sidestep.nodehealth.verdict.node_verdict import NodeVerdict, quarantine_mode, verdict_of
from sidestep.nodehealth.verdict.quarantine import quarantines
from sidestep.nodehealth.verdict.suspects import is_current

# What a failure of each check means for the pods on the node.
MEANINGS = {
    "containers": "containers cannot start",
    "disk": "pods cannot write to the disk",
    "fork": "pods cannot start processes",
    "peer": "pods cannot reach pods on other nodes",
    "service": "pods cannot reach Services",
    "dns": "pods cannot resolve names",
    "gpu": "the GPUs cannot compute",
}
_CHECKS: dict[str, str] = {reason: check for check, reason in CHECK_REASONS.items()}
_MOST_LINES = 5
# The state that is shown for a node that some pods keep off, though it is neither quarantined nor suspect.
AVOIDED = "Avoided"
# The kernel also says "no space left" when it is out of cgroups, watches or namespaces.
_FILE = r"(?<![\w/.-])/(?!sys/|proc/|dev/)[^\s:]{1,300}: "
_DISK_FAULTS = {
    Reason.DISK_FULL: re.compile(
        rf"(?i){_FILE}(no space left on device|disk quota exceeded)|\[DiskPressure\]"
    ),
    Reason.DISK_READ_ONLY: re.compile(
        r"(?i)(?<![\w/.-])/(var|mnt|data|home|opt)/[^\s:]{1,300}: read-only file system"
    ),
}
_DISK_MEANINGS: dict[str, str] = {
    Reason.DISK_FULL: "its disk is full",
    Reason.DISK_READ_ONLY: "its disk is read-only",
}


def plain_reason(reason: str, message: str) -> str:
    """Return DiskFull or DiskReadOnly if the kubelet's message shows that, and otherwise its own reason.

    A kubelet names the step that met the error, which for a full disk is FailedPrepareDynamicResources.
    """
    return next((plain for plain, pattern in _DISK_FAULTS.items() if pattern.search(message)), reason)


def check_for(reason: str) -> str:
    """Return the check whose failure has this reason; empty for any other reason."""
    return _CHECKS.get(reason, "")


def meaning(reason: str) -> str:
    """Return what a check's or a disk's reason means in plain words; empty for any other reason."""
    return MEANINGS.get(check_for(reason)) or _DISK_MEANINGS.get(reason, "")


def cause(reason: str) -> str:
    """Return the reason, followed by its meaning if it has one."""
    return f"{reason}: {words}" if (words := meaning(reason)) else reason


def pods(count: int) -> str:
    return {0: "no pods", 1: "1 pod"}.get(count, f"{count:,} pods")


def quarantine_summary(quarantine: NodeVerdict) -> str:
    """Return the node's name or the domain's label, with the cause and any narrower scope."""
    scope = "" if quarantine.scope.every_pod else f"for {quarantine.scope}"
    detail = ", ".join(filter(None, [scope, cause(quarantine.reason)]))
    return f"{quarantine.domain or quarantine.name}" + (f" ({detail})" if detail else "")


def clear_commands(node: Node, store: Store, now: float, *, own: bool) -> list[str]:
    """Return the commands that together open the node again. `own` is for a Suspect or Avoided one."""
    found = [q for q in quarantines(store, now) if q.covers(node)]
    names = [*(str(q.domain) for q in found if q.domain), *(q.name for q in found if not q.domain)]
    return [
        f"sidestep clear --node {name}" for name in dict.fromkeys([*names, *([node.name] if own else [])])
    ]


def detour_texts(store: Store, now: float) -> dict[str, str]:
    """Say, by node, which workloads avoid it. Without nodes in the Store, it is taken to exist."""
    found: dict[str, dict[bool, list[str]]] = {}
    for detour in sorted(store.detours, key=lambda detour: (detour.namespace, detour.name)):
        enforced = min(parse_mode(detour.mode) or Mode.OBSERVE, store.ceiling(now)[0]) is Mode.ENFORCE
        for record in detour.avoided(now):
            if not store.nodes or is_current(record, store):
                reason = plain_reason(record.reason, record.message)
                who = f"{detour.namespace}/{display_name(detour.workload)} ({reason})"
                found.setdefault(record.name, {}).setdefault(enforced, []).append(who)
    return {
        node: " ".join(
            f"{node} {'is' if enforced else 'would be'} avoided by {some(workloads, limit=3)}."
            for enforced, workloads in sorted(by_mode.items(), reverse=True)
        )
        for node, by_mode in sorted(found.items())
    }


def unproven_texts(store: Store) -> dict[str, str]:
    """Say, by node, that Sidestep's start-up taint keeps pods off it."""
    names = sorted(node.name for node in store.nodes if node.unproven)
    return {
        name: f"{name} is new, and Sidestep's start-up taint keeps pods off until it is checked."
        for name in names
    }


class Grounds(enum.StrEnum):
    # A probe has failed, and the verdict is still to come.
    DOUBT = "Doubt"
    # A program keeps failing there, and its next pods will show whether it does so elsewhere too.
    EXPERIMENT = "Experiment"
    # They have succeeded elsewhere.
    FAILS_ONLY_THERE = "FailsOnlyThere"


class Preference(NamedTuple):
    """Why some pods prefer other nodes to one that is not quarantined for them."""

    node: str
    grounds: Grounds
    until: float
    # For users to read. It begins with the node's name.
    text: str
    # Both are empty for doubt, which concerns every namespace.
    namespace: str = ""
    program: str = ""
    # How many of the program's pods failed there in a row, if that is known.
    pods_failed: int | None = None

    def fields(self) -> Json:
        """Return it as `-o json` prints it."""
        return {
            "node": self.node,
            "grounds": self.grounds.value,
            "namespace": self.namespace or None,
            "program": self.program or None,
            "podsFailed": self.pods_failed,
            "until": format_time(self.until),
            "message": self.text,
        }


def preferences_of(record: NodeHealth, store: Store, now: float) -> list[Preference]:
    """Return the node's doubt, and then its programs. Without nodes in the Store, it is taken to exist."""
    status, name, mode = record.status, record.name, quarantine_mode(store, now)
    if not (status.doubt or status.avoided_by) or mode is Mode.DISABLED:
        return []
    gone = bool(store.nodes) and not verdict_of(record, store, now).known
    if gone or record.spec.override_at(now) or record.spec.clears(status):
        return []
    if status.state is State.QUARANTINED and status.scope.every_pod:
        return []
    prefer = "prefer other nodes" if mode is Mode.ENFORCE else "would prefer other nodes"
    found = []
    if (doubt := status.doubt) and now < doubt.until:
        who = "new pods" if doubt.scope.every_pod else f"new pods that use {doubt.scope}"
        left = format_duration(doubt.until - now)
        text = f"{name} has failed a probe, so {who} {prefer} until the verdict, for {left} at most."
        if status.reason == Reason.CONTROLS_FAILED and not status.faults and status.state is State.HEALTHY:
            text = (
                f"{name} fails a check that has never passed in its pool, so {who} {prefer} until it does. "
                f"If the pool differs on purpose, run `sidestep trust {name}`."
            )
        found.append(Preference(name, Grounds.DOUBT, doubt.until, text))
    programs = (entry for entry in status.avoided_by if now < entry.expires_at)
    return found + [
        _of_program(name, e, prefer if e.experiment else _by_points(prefer, store), now) for e in programs
    ]


def _by_points(prefer: str, store: Store) -> str:
    """Say what pods do about an entry that rests on points, which `crashes: Enforce` makes a requirement."""
    must = "would have to avoid it" if prefer.startswith("would") else "must avoid it"
    if store.defaults.crashes is Mode.ENFORCE:
        return must
    strict = sorted(policy.name for policy in store.policies if policy.settings.crashes is Mode.ENFORCE)
    return f"{prefer} (under the policy {some(strict)} they {must})" if strict else prefer


def _of_program(node: str, entry: CrashingWorkload, prefer: str, now: float) -> Preference:
    count = f"{pods(entry.pods)} in a row" if entry.pods else "pods"
    text = f"{node} has failed {count} of {entry.program} in the namespace {entry.namespace}"
    if entry.experiment is Experiment.RUNNING:
        grounds = Grounds.EXPERIMENT
        text += f", so the next ones {prefer}, to show whose fault that is."
    else:
        grounds, left = Grounds.FAILS_ONLY_THERE, format_duration(entry.expires_at - now)
        text += f". They succeed elsewhere, so they {prefer} for another {left}."
    return Preference(node, grounds, entry.expires_at, text, entry.namespace, entry.program, entry.pods)


def preferences(store: Store, now: float, namespace: str = "") -> list[Preference]:
    """Return those of all nodes, by name. With a namespace, other namespaces' programs are left out."""
    found = (p for record in store.node_health for p in preferences_of(record, store, now))
    return sorted((p for p in found if not namespace or p.namespace in ("", namespace)), key=lambda p: p.node)


def preference_lines(found: list[Preference]) -> list[str]:
    return first_lines([preference.text for preference in found])


def first_lines(texts: list[str]) -> list[str]:
    """Return the first few of these sentences on nodes, and how to see the others."""
    more = f"And {len(texts) - _MOST_LINES} more such, which `sidestep nodes -o json` lists."
    return [*texts[:_MOST_LINES], *([more] if texts[_MOST_LINES:] else [])]
