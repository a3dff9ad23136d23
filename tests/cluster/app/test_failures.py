"""Each way of going wrong gets one line that names the cause."""

import json
import socket

import pytest

from sidestep.lab.processes import free_port
from tests.support.world import sidestep


def assert_one_line(result, text):
    assert result.returncode != 0
    assert result.stderr.count("\n") == 1, result.stderr
    assert result.stderr.startswith("sidestep: ")
    assert text in result.stderr


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        (["run", "--mode=loud"], "'loud' is not one of"),
        (["run", "--status-port=99999"], "--status-port"),
        (["run", "--webhook-url=http://127.0.0.1:1"], "https://HOST:PORT"),
        (["run", "--bogus"], "--bogus"),
        (["run", "--context=nope"], "nope"),
        (["pause", "--for=soon"], "not a duration"),
        (["explain", "web"], "KIND/NAME"),
        (["explain", "deploy/nope"], "there is no Deployment 'nope' in the namespace default"),
        (["explain", "pod/.."], "there is no Pod '..'"),
        (["capacity", "-n", "ML/x"], "'ML/x' is not the name of"),
        (["explain", "gadget/x"], "no kind 'gadget'"),
        (["status", "-n", "ML/x"], "'ML/x' is not the name of"),
        (["clear"], "KIND/NAME"),
        (["clear", "--node", "wroker-3"], "there is no Node 'wroker-3'"),
    ],
)
def test_bad_arguments(lab, arguments, text):
    assert_one_line(sidestep(*arguments, kubeconfig=lab.kubeconfig), text)


def test_a_flag_is_also_a_variable(lab):
    assert_one_line(sidestep("run", kubeconfig=lab.kubeconfig, env={"SIDESTEP_MODE": "loud"}), "'loud'")


def test_a_cluster_that_cannot_be_used(lab, tmp_path):
    assert_one_line(sidestep("run"), "no kubeconfig at /nonexistent")
    gone = lab.plane.write_kubeconfig("gone", "token", free_port())
    assert_one_line(sidestep("run", kubeconfig=gone), "cannot reach the cluster at https://127.0.0.1:")
    stranger = lab.plane.write_kubeconfig("stranger", "token")
    assert_one_line(sidestep("status", kubeconfig=stranger), "does not accept these credentials")

    config, path = json.loads(stranger.read_text()), tmp_path / "config"
    config["users"][0]["user"] = {
        "exec": {"apiVersion": "client.authentication.k8s.io/v1", "command": "/nonexistent"}
    }
    path.write_text(json.dumps(config))
    assert_one_line(sidestep("status", kubeconfig=path), "credential plugin failed")
    path.write_text("clusters: [")
    assert_one_line(sidestep("status", kubeconfig=path), "cannot use the kubeconfig")


def test_a_busy_port(world):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        for flags in (
            [f"--status-port={port}"],
            [f"--status-port={free_port()}", f"--webhook-url=https://127.0.0.1:{port}"],
        ):
            assert_one_line(world.cli("run", *flags), f"cannot listen on 127.0.0.1:{port}")
