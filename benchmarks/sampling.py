"""Samples the operator with py-spy, and divides its CPU time among the steps of handling a pod event."""

import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from benchmarks.rig import Row

_TRANSPORT = "TLS, HTTP and the loop"
# A sample belongs to the step of its innermost frame that has one of these texts.
_STEPS = {
    "parse_pod (": "parsing",
    "sidestep/model/store/table.py": "the Store's indexes and listeners",
    "_store (": "trimming and decoding",
    "iter_chunked (": _TRANSPORT,
    "kopf/": "kopf",
    "asyncio/runners.py": _TRANSPORT,
}


def _step(stack):
    frames = stack.split(";")
    for depth, frame in reversed(list(enumerate(frames))):
        if text := next((text for text in _STEPS if text in frame), None):
            own_task = text == "asyncio/runners.py" and any("sidestep/" in inner for inner in frames[depth:])
            return "Sidestep's other tasks" if own_task else _STEPS[text]
    return _TRANSPORT


def shares(title, pid, seconds):
    """Returns rows for the next seconds. py-spy needs root, or a `kernel.yama.ptrace_scope` of 0."""
    with tempfile.NamedTemporaryFile("r") as output:
        # It pauses the process for each sample. With --nonblocking, many stacks lack their outer frames.
        options = f"record --pid={pid} --duration={seconds} --rate=100 --format=raw"
        command = [Path(sys.executable).with_name("py-spy"), *options.split(), f"--output={output.name}"]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode:
            return [Row(title, f"py-spy failed: {done.stderr.strip().splitlines()[0]}")]
        samples = Counter()
        for line in output:
            stack, _, count = line.rpartition(" ")
            if stack:
                samples[_step(stack)] += int(count)
    total = samples.total()
    steps = (Row(f"    {step}", f"{count / total:.0%}") for step, count in samples.most_common())
    return [Row(title, f"{total:,} samples"), *steps]
