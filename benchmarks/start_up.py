"""Starting on a large cluster, and how that grows with its pods."""

import os
import re
import sys
import time
from pathlib import Path
from typing import NamedTuple

from benchmarks import seed
from benchmarks.rig import Row, cpu_seconds, megabytes, rig, stop

PROBED = str(Path(__file__).with_name("probed.py"))


class Cost(NamedTuple):
    cpu: float
    peak: float
    stall: float


def cost(process, log):
    time.sleep(4)  # What follows readiness belongs to starting too.
    stall = float(re.findall(r"stall (\S+)", log.read_text())[-1])
    return Cost(cpu_seconds(process.pid), megabytes(process.pid, "VmHWM"), stall)


def start_sidestep(world):
    operator = world.operator(entry=[PROBED])
    found = cost(operator.process, operator.log)
    stop(operator)
    return found


def start_stock(world, pods):
    processes = world.lab.processes
    environment = {**os.environ, "KUBECONFIG": str(world.lab.kubeconfig)}
    process = processes.start("stock", [sys.executable, PROBED, "stock", str(pods)], environment)
    processes.wait_for(
        lambda: "counted" in processes.log("stock").read_text(), "stock kopf", "stock", timeout=180
    )
    found = cost(process, processes.log("stock"))
    processes.kill("stock")
    return found


def growth(what, small, large, empty):
    return Row(
        f"  {what}",
        f"{large.cpu:.1f} s CPU, {large.peak:.0f} MB",
        f"a tenth: {small.cpu:.1f} s, {small.peak:.0f} MB; none: {empty.cpu:.1f} s, {empty.peak:.0f} MB",
        "at most 10x",
        large.cpu <= 10 * small.cpu and large.peak <= 10 * small.peak,
    )


def run():
    with rig(api_flags=seed.UNTAINTED) as world:
        pods = seed.RunningPods(world)
        seed.add_nodes(world, range(500))
        none = start_sidestep(world)
        pods.add(range(2000), 500)
        few = start_sidestep(world)
        pods.add(range(2000, 20_000), 500)
        size = pods.kilobytes
        ours, stock = start_sidestep(world), start_stock(world, 20_000)

    yield Row(
        f"Start-up, 20,000 pods of {size:.1f} kB: CPU",
        f"{ours.cpu:.1f} s (1/{stock.cpu / ours.cpu:.1f})",
        f"stock kopf: {stock.cpu:.1f} s",
        "a third",
        3 * ours.cpu <= stock.cpu,
    )
    peak = f"{ours.peak:.0f} MB (1/{stock.peak / ours.peak:.1f})"
    yield Row("  peak memory", peak, f"{stock.peak:.0f} MB", "a sixth", 6 * ours.peak <= stock.peak)
    stalls = (f"{found.stall * 1000:.0f} ms" for found in (ours, stock))
    yield Row("  longest event-loop stall", *stalls, "250 ms", ours.stall <= 0.25)
    yield growth("20,000 pods", few, ours, none)
    each = (ours.peak - few.peak) / 18
    yield Row("  memory per pod", f"{each:.2f} kB", "", "2 kB", each <= 2)
