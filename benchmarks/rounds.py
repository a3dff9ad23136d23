"""What the storms share: quiet and broken rounds in turn, and an account of where a round's time went."""

import contextlib
import os
import statistics
import time
from collections import Counter
from dataclasses import dataclass, field

from benchmarks.rig import Row
from tests.support.kube import eventually

# The control plane counts as idle below this share of one core.
_IDLE = 0.3


@dataclass
class Round:
    seconds: float = 0.0
    # CPU seconds by process, and the operator's requests by "VERB RESOURCE".
    cpu: Counter = field(default_factory=Counter)
    calls: Counter = field(default_factory=Counter)
    # How often the API server went on without a webhook's answer.
    missed: int = 0
    failed_pods: int = 0

    def writes(self, resource):
        verbs = ("create", "patch", "update", "delete")
        return sum(self.calls[f"{verb} {resource}"] for verb in verbs)


def _cpu(world):
    """The CPU seconds so far of each of the lab's processes, and of the benchmark itself."""
    pids = {name: child.pid for name, child in world.lab.processes._children.items() if child.poll() is None}
    used = Counter(load=time.process_time())
    for name, pid in pids.items():
        with open(f"/proc/{pid}/stat") as stat:
            ticks = sum(map(int, stat.read().rpartition(")")[2].split()[11:13]))
        ours = any(operator.process.pid == pid for operator in world.operators)
        used["Sidestep" if ours else name.removeprefix("kube-")] += ticks / os.sysconf("SC_CLK_TCK")
    return used


def settle(world):
    """Waits until the lab is idle, since it goes on working after the last pod has come or gone."""

    def idle():
        before = _cpu(world).total()
        time.sleep(1)
        return _cpu(world).total() - before < _IDLE

    eventually(idle, 300)


@contextlib.contextmanager
def timed(world):
    """Times the block. The requests include those that follow it, until the lab is idle again."""
    settle(world)
    result, missed, calls = Round(), world.failed_open(), len(world.calls())
    cpu, started = _cpu(world), time.monotonic()
    yield result
    result.seconds, result.cpu = time.monotonic() - started, _cpu(world) - cpu
    settle(world)
    result.missed = world.failed_open() - missed
    result.calls.update(f"{verb} {resource}" for verb, resource in world.calls()[calls:])


@contextlib.contextmanager
def broken(world, turn, count, fault="reject"):
    """Breaks that many nodes for the block, and then deletes the records that would spare a later round.

    Each turn takes other nodes, since the operator also remembers a node's last probes.
    """
    numbers = range(turn * count, (turn + 1) * count)
    for number in numbers:
        world.lab.break_node(f"n{number}", fault)
    yield
    for number in numbers:
        world.lab.mend_node(f"n{number}")
    world.kube.delete("NodeHealth")
    world.kube.delete("Detour")


def _medians(counters):
    keys = {key for counter in counters for key in counter}
    return Counter({key: statistics.median(counter[key] for counter in counters) for key in keys})


def compare(title, stormy, quiet, target):
    """The rows for time and time-outs, and for the CPU time and the requests that account for that time."""
    ratios = [ours.seconds / theirs.seconds for ours, theirs in zip(stormy, quiet, strict=True)]
    ratio = statistics.median(ratios)
    ours, theirs = (statistics.median(r.seconds for r in rounds) for rounds in (stormy, quiet))
    yield Row(
        title, f"{ours:.1f} s ({ratio:.2f}x)", f"quiet: {theirs:.1f} s", f"at most {target}x", ratio <= target
    )
    yield Row(
        "  each round", ", ".join(f"{r:.2f}x" for r in ratios), ", ".join(f"{r.seconds:.1f} s" for r in quiet)
    )
    missed = sum(r.missed for r in (*stormy, *quiet))
    yield Row("  webhook time-outs and errors", str(missed), "", "none", not missed)
    ours, theirs = (_medians([r.cpu for r in rounds]) for rounds in (stormy, quiet))
    yield Row(
        "  CPU", f"{ours.total():.1f} s ({ours.total() / theirs.total():.2f}x)", f"{theirs.total():.1f} s"
    )
    for name, seconds in ours.most_common():
        yield Row(f"    {name}", f"{seconds:.1f} s, {seconds / ours.total():.0%}", f"{theirs[name]:.1f} s")
    ours, theirs = (_medians([r.calls for r in rounds]) for rounds in (stormy, quiet))
    yield Row("  Sidestep's requests", f"{ours.total():.0f}", f"{theirs.total():.0f}")
    for call, count in ours.most_common(7):
        yield Row(f"    {call}", f"{count:.0f}", f"{theirs[call]:.0f}")
