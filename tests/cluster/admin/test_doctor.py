import json

from sidestep.lab.processes import free_port
from tests.support import build
from tests.support.kube import eventually
from tests.support.world import HOME

MUTATING = "MutatingWebhookConfiguration"


def complaints(world):
    result = world.cli("doctor", "-o", "json")
    found = {
        c["name"]: f"{c['status']}: {c['detail']}"
        for c in json.loads(result.stdout)["checks"]
        if c["status"] != "ok"
    }
    assert result.returncode == any(text.startswith("error") for text in found.values())
    return found


def set_field(kube, path, value, hook=0):
    kube.patch(MUTATING, "sidestep", [{"op": "replace", "path": f"/webhooks/{hook}/{path}", "value": value}])


def test_a_healthy_installation_and_each_way_to_break_its_webhook(world, kube):
    # The probe goes to `default`, which this operator does not watch.
    operator = world.operator(f"--watch-namespace={world.namespace}")
    # As is left behind by cert-manager, once Sidestep keeps the certificate itself.
    kube.patch("Secret", "sidestep-webhook", {"stringData": {"ca.crt": "unused"}}, HOME)
    assert complaints(world) == {}
    table = world.cli("doctor").stdout
    assert "served as resource.k8s.io/v1" in table
    assert f"watches only {world.namespace}, and so publishes no ClusterCapacity" in table

    set_field(kube, "clientConfig/url", f"https://127.0.0.1:{free_port()}/steer")
    found = eventually(lambda: complaints(world))
    assert list(found) == ["admission"] and "firewall" in found["admission"]

    set_field(kube, "clientConfig/url", f"https://127.0.0.1:{free_port()}/retry", hook=1)
    assert "Jobs are charged" in eventually(lambda: complaints(world).get("retries"))
    set_field(kube, "matchConditions", [], hook=1)

    operator.process.terminate()
    operator.process.wait()
    kube.create(build.pod("waiting", schedulingGates=[{"name": "sidestep.dev/steer"}]))
    set_field(kube, "clientConfig/caBundle", "")
    set_field(kube, "failurePolicy", "Fail")
    found = complaints(world)
    assert "does not trust it" in found["certificate"]
    assert "every status write" in found["retries"]
    assert "failurePolicy Fail" in found["webhooks"]
    assert f"{world.namespace}/waiting" in found["gates"]
    assert found["leader"].startswith("error")

    set_field(kube, "rules/2/resources", ["detours"], hook=1)
    assert "has no rule for retryledgers; apply the manifests" in complaints(world)["retries"]


def test_the_mode_is_shown_with_what_sets_it(world, kube):
    assert "Enforce, for the workloads that opt in" in world.cli("doctor").stdout
    kube.create(build.policy(mode="Observe"))
    assert complaints(world)["mode"] == "warning: at most Observe, set by the policy default"
    kube.delete("SidestepPolicy", "default")
    world.operator("--mode=observe", webhook=False)
    assert complaints(world)["mode"] == "warning: at most Observe, set by --mode"


def test_a_pause_an_invalid_policy_and_karpenter(world, kube, karpenter):
    kube.create({"kind": "Lease", "metadata": {"name": "sidestep-pause", "namespace": HOME}})
    kube.create(
        build.policy("typo", rules=[{"name": "r", "match": {"message": "a{2,1}"}, "verdict": "Avoid"}])
    )
    kube.create(build.policy(nodeMatch="Hostname"))
    world.withdraw_right("nodes", name="sidestep-node-label")
    found = eventually(lambda: "rights" in (all_found := complaints(world)) and all_found)
    assert found["karpenter"].startswith("warning") and "nodeMatch: Auto" in found["karpenter"]
    assert found["rights"].startswith("warning") and "may not patch nodes" in found["rights"]
    assert "sidestep resume" in found["pause"]
    assert "typo is invalid" in found["policies"]
    assert found["webhooks"].startswith("warning: none")

    # The upgrade step for a stored policy: without the field, it gets the CRD's default.
    stored = kube.patch("SidestepPolicy", "default", {"spec": {"nodeMatch": None}})
    assert stored["spec"]["nodeMatch"] == "Auto" and "karpenter" not in complaints(world)
