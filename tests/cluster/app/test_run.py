import json
import signal
import socket

import pytest

from scripts.manifests import render
from sidestep.lab.cluster import webhook_flag
from sidestep.lab.processes import free_port
from tests.support.kube import eventually
from tests.support.webhook import answered, stored, webhook_port
from tests.support.world import HOME, metric


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--namespace=nowhere"], "namespace nowhere does not exist"),
        (["--webhook-service=a", "--webhook-url=https://127.0.0.1:1"], "not both"),
        (["--webhook-service=a/b"], "not the name of a Service"),
        (["--webhook-service=a", "--webhook-port={taken}"], "for webhooks: Address already in use"),
    ],
)
def test_a_bad_start_is_one_line(world, flags, cause):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        flags = [flag.format(taken=taken.getsockname()[1]) for flag in flags]
        result = world.cli("run", f"--status-port={free_port()}", *flags)
    (line,) = [line for line in result.stderr.splitlines() if " INFO " not in line]
    assert result.returncode and cause in line


def test_on_sigterm_the_lease_is_released_and_webhooks_are_answered_to_the_end(world, kube):
    operator = world.operator("--shutdown-delay=6s", "--log-format=json")
    operator.process.send_signal(signal.SIGTERM)
    eventually(lambda: kube.get("Lease", "sidestep", HOME)["spec"]["holderIdentity"] == "")
    assert operator.fetch("/readyz")[0] == 503
    assert answered(kube)
    assert operator.process.wait(60) == 0
    records = [json.loads(line) for line in operator.log.read_text().splitlines()]
    assert {record["level"] for record in records} == {"info"}
    assert records[-1]["message"] == "Stopping"


def test_a_stopping_replica_has_the_api_server_connect_to_another(world, kube):
    staying, stopping = world.replicas("--shutdown-delay=10m")
    world.service.backends = [webhook_port(stopping)]
    world.service.cut()
    eventually(lambda: answered(kube))

    stopping.process.send_signal(signal.SIGTERM)
    eventually(lambda: stopping.fetch("/readyz")[0] == 503)
    # As with a Service, this leaves the open connections alone.
    world.service.backends = [webhook_port(staying)]
    before = metric(staying, "sidestep_webhook_requests_total", webhook="steer")
    assert all(answered(kube) for _ in range(3))

    assert metric(staying, "sidestep_webhook_requests_total", webhook="steer") > before
    stopping.process.kill()


def test_an_outside_operator_leaves_the_webhooks_of_an_installed_one_alone(world, kube):
    installed = [kube.create(body) for source, body in render() if source == "webhooks.yaml"]
    operator = world.spawn(webhook_flag())
    eventually(lambda: operator.process.poll() or operator.fetch("/readyz")[0] == 200)
    assert [kube.get(body["kind"], "sidestep") for body in installed] == installed
    assert operator.process.poll() == 1 and not stored(kube)
    assert f"belong to the Sidestep that is installed in {HOME}" in operator.log.read_text()
