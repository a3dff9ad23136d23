import asyncio
import json
from pathlib import Path

import pytest

from sidestep.kube.exec_plugin import ExecConfig, PluginError, run_plugin

V1 = "client.authentication.k8s.io/v1"


def answering(status, version=V1):
    return f"echo '{json.dumps({'apiVersion': version, 'kind': 'ExecCredential', 'status': status})}'"


def run(script, command="sh", **fields):
    config = ExecConfig(api_version=V1, command=command, args=["-c", script], **fields)
    return run_plugin(config, Path("/nonexistent"), {})


def test_a_bare_command_is_found_in_the_path():
    assert asyncio.run(run(answering({"token": "t"}))).token == "t"


@pytest.mark.parametrize(
    ("script", "fields", "cause"),
    [
        ("echo log in >&2; echo first >&2; exit 7", {}, r"sh exited with 7\. log in first$"),
        ("echo hello", {}, "not an ExecCredential"),
        (answering({}), {}, "neither a token nor"),
        (answering({"clientKeyData": "k"}), {}, "only one of"),
        (answering({"token": "t"}, V1 + "beta1"), {}, "answered in .*v1beta1"),
        ("", {"interactive_mode": "Always"}, "not a terminal"),
        ("", {"command": "./login", "install_hint": "Get it."}, "cannot run /nonexistent/login: .* Get it"),
    ],
)
def test_a_failure_names_its_cause(script, fields, cause):
    with pytest.raises(PluginError, match=cause):
        asyncio.run(run(script, **fields))
