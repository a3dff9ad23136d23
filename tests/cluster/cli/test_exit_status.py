import json
import os
import subprocess
import sys

from sidestep.lab.processes import free_port
from tests.support import build
from tests.support.kube import eventually
from tests.support.world import sidestep, with_fault

FLAG = "--detailed-exit-code"


def test_no_is_told_from_no_answer_only_on_request(world, kube):
    kube.create({"kind": "ResourceQuota", "metadata": {"name": "q"}, "spec": {"hard": {"pods": "2"}}})
    eventually(lambda: kube.get("ResourceQuota", "q")["status"].get("used"))

    def fits(replicas, *flags, **options):
        manifest = json.dumps({"apiVersion": "apps/v1", **build.deployment("web", replicas)})
        return world.cli("quota", "-n", world.namespace, "-f-", *flags, stdin=manifest, **options).returncode

    gone = world.lab.plane.write_kubeconfig("unreachable", "token", free_port())
    assert [fits(3), fits(3, kubeconfig=gone)] == [1, 1]
    assert [fits(2, FLAG), fits(3, FLAG), fits(3, FLAG, kubeconfig=gone)] == [0, 1, 3]
    assert world.cli("doctor", FLAG).returncode == 1
    assert world.cli("doctor", FLAG, kubeconfig=gone).returncode == 3


def test_the_flag_in_each_place():
    assert sidestep("quota", "-f", "/nonexistent", FLAG).returncode == 3
    assert sidestep(FLAG, "run").returncode == 3
    assert sidestep("status", env={"SIDESTEP_DETAILED_EXIT_CODE": "true"}).returncode == 3
    assert sidestep(FLAG, "status", "--bogus").returncode == 2


def test_a_crash_and_a_closed_pipe_are_no_verdict(lab):
    arguments = ["doctor", FLAG, f"--kubeconfig={lab.kubeconfig}"]
    entry = with_fault("import sidestep.admin.doctor.command as c; c.examine = None")
    crashed = subprocess.run([sys.executable, *entry, *arguments], capture_output=True, text=True)
    assert (crashed.returncode, "Traceback" in crashed.stderr) == (3, True)
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer) as closed:
        assert subprocess.call([sys.executable, "-m", "sidestep", *arguments], stdout=closed) == 141
