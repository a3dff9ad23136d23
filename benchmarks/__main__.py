"""`python -m benchmarks [--long | NAME ...]`: each figure beside a baseline from the same run."""

import contextlib
import os
import platform
import sys
import time

from benchmarks import (
    blame,
    churn,
    creation,
    decision,
    differential,
    events,
    finished,
    in_force,
    job_storm,
    limit,
    page,
    recovery,
    retries,
    start_up,
    storm,
    sweeps,
)
from sidestep.cli.output import print_table

USUAL = (
    storm,
    job_storm,
    events,
    creation,
    finished,
    recovery,
    retries,
    in_force,
    start_up,
    sweeps,
    decision,
    page,
    blame,
    differential,
)
# These run only when named, or with --long.
LONG = (limit, churn)
ALL = {module.__name__.rpartition(".")[2]: module for module in (*USUAL, *LONG)}


def main(names):
    if names in ([], ["--long"]):
        names = [name for name, module in ALL.items() if names or module in USUAL]
    if unknown := [name for name in names if name not in ALL]:
        sys.exit(f"no benchmark {', '.join(unknown)}; there are {', '.join(ALL)}")
    rows = []
    for name in names:
        started = time.monotonic()
        with contextlib.redirect_stdout(sys.stderr):
            for row in ALL[name].run():
                print(" ", *row[:4], sep=" | ", flush=True)
                rows.append(row)
        print(f"{name} took {time.monotonic() - started:.0f} s", file=sys.stderr)
    print(f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}")
    print_table(
        ["WORK", "SIDESTEP", "BASELINE", "TARGET", "MET"],
        [[*row[:4], {True: "yes", False: "NO", None: ""}[row.met]] for row in rows],
    )


main(sys.argv[1:])
