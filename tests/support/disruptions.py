"""Disruptions of the operator's surroundings: a wrong clock, and an API server that is away."""

import contextlib

import pytest

from tests.support.world import installed_lab, with_fault


@pytest.fixture(scope="module")
def lab():
    """A lab of the module's own: after an outage the controllers back off for up to a minute."""
    with installed_lab() as lab:
        yield lab


def with_clock_from(path):
    """An `entry` whose system clock is ahead by the seconds in this file. Change the file at any time."""
    return with_fault(f"""
import pathlib, threading, time
true_time, path = time.time, pathlib.Path({str(path)!r})
skew = float(path.read_text())
def follow():
    global skew
    while not time.sleep(0.2):
        skew = float(path.read_text() or skew)
threading.Thread(target=follow, daemon=True).start()
time.time = lambda: true_time() + skew
""")


@contextlib.contextmanager
def api_server_away(lab):
    lab.processes.kill("kube-apiserver")
    try:
        yield
    finally:
        lab.plane.start_api_server()
