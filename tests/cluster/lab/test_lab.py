import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import build
from tests.support.kube import Kube, eventually
from tests.support.world import sidestep


def processes_in(folder):
    found = []
    for entry in Path("/proc").glob("[0-9]*"):
        try:
            if os.readlink(entry / "cwd").startswith(str(folder)):
                found.append(entry.name)
        except OSError:
            continue
    return found


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_the_lab_can_be_played_with_and_leaves_nothing_behind(tmp_path, ending):
    mine = tmp_path / "kubeconfig"
    mine.write_text("mine")
    command = [sys.executable, "-m", "sidestep", "lab", "--nodes=1", "--gpus=2", "--no-operator"]
    with subprocess.Popen(
        command,
        env={**os.environ, "KUBECONFIG": str(mine)},
        stdout=subprocess.PIPE,
        text=True,
        # A shell ignores SIGINT in the jobs that it runs in the background.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as lab:
        try:
            kubeconfig = Path(
                next(m[1] for line in lab.stdout if (m := re.search(r"KUBECONFIG=(\S+)", line)))
            )
            assert len(processes_in(kubeconfig.parent)) == 5
            if ending == signal.SIGINT:
                play_with(kubeconfig)
        finally:
            lab.send_signal(ending)
        lab.stdout.read()
    eventually(lambda: not processes_in(kubeconfig.parent) and not kubeconfig.parent.exists())
    assert mine.read_text() == "mine"


def play_with(kubeconfig):
    kube = Kube(kubeconfig)
    first = kube.get("Node", "node-0")
    assert first["metadata"]["labels"]["topology.kubernetes.io/zone"] == "zone-a"
    assert first["status"]["allocatable"]["nvidia.com/gpu"] == "2"
    assert (
        "out of pod IPs" in sidestep("lab", "break", "node-0", "--fault=no-ip", kubeconfig=kubeconfig).stdout
    )
    kube.create(build.deployment("web", 2))
    eventually(lambda: len(kube.events("FailedCreatePodSandBox")) == 2)
    assert not kube.pods("web", "Running")
    sidestep("lab", "mend", "node-0", kubeconfig=kubeconfig)
    eventually(lambda: len(kube.pods("web", "Running")) == 2)

    kube.delete("CustomResourceDefinition", "detours.sidestep.dev")
    eventually(lambda: "detours" not in str(kube.call("GET", "/apis/sidestep.dev/v1alpha1")))
    for command in ("run", "status"):
        failed = sidestep(command, kubeconfig=kubeconfig)
        assert failed.returncode == 1
        assert re.fullmatch(r"sidestep: missing CRDs: detours.sidestep.dev; .*\n", failed.stderr)


def test_a_folder_without_the_binaries_is_named(tmp_path):
    failed = sidestep("demo", env={"SIDESTEP_LAB_BIN": str(tmp_path)})
    assert failed.returncode == 1
    assert failed.stderr.startswith(f"sidestep: SIDESTEP_LAB_BIN={tmp_path} lacks etcd, kube-apiserver")
