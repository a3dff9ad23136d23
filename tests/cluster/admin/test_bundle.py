"""`sidestep doctor --bundle`. Logs need a kubelet, and are in tests/nodes/test_in_cluster.py."""

import base64
import json
import stat

import yaml

from sidestep.lab.faults import EXIT_CODE, EXIT_MESSAGE
from tests.support import build
from tests.support.bundles import Bundle
from tests.support.health import becomes
from tests.support.kube import eventually
from tests.support.world import HOME, ROOT, token_of

PLACES = ["secret", "pod", "operator", "flag", "probe", "argument", "applied", "output", "exec", "proxy"]
# Plain words, so that none is caught merely for looking like a token.
PLANTED = {place: f"planted-in-the-{place}" for place in PLACES}


def variable(place):
    return [{"name": "SETTING", "value": PLANTED[place]}]


def install_replica(kube):
    """Creates a pod and a Deployment like the shipped ones. No node will take them, so they have no log."""
    bodies = yaml.safe_load_all((ROOT / "manifests/base/operator.yaml").read_text())
    (body,) = (body for body in bodies if body and body["kind"] == "Deployment")
    template = body["spec"]["template"]
    template["spec"]["nodeSelector"] = {"no": "node"}
    (container,) = template["spec"]["containers"]
    container["env"] += variable("operator")
    container["args"] += [f"--webhook-url=https://me:{PLANTED['flag']}@127.0.0.1"]
    body["spec"]["replicas"] = 0
    body["metadata"]["annotations"] = {"kubectl.kubernetes.io/last-applied-configuration": json.dumps(body)}
    kube.create(body)
    metadata = {**template["metadata"], "name": "sidestep-0", "namespace": HOME}
    kube.create({**template, "kind": "Pod", "metadata": metadata})


def test_a_bundle_tells_of_a_quarantine_and_holds_no_planted_token(world, kube, tmp_path):
    world.nodes(3, n0="exit-1")
    template = build.template("own", pod_annotations={EXIT_CODE: "0", EXIT_MESSAGE: PLANTED["output"]})
    template["spec"]["containers"][0] |= {"env": variable("probe"), "args": [PLANTED["argument"]]}
    policy = build.policy(nodeHealth={"probes": [{"name": "own", "template": template}]})
    policy["metadata"]["annotations"] = {
        "kubectl.kubernetes.io/last-applied-configuration": PLANTED["applied"]
    }
    kube.create(policy)
    secret = {"kind": "Secret", "metadata": {"name": "sidestep-own", "namespace": HOME}}
    kube.create({**secret, "stringData": {"token": PLANTED["secret"]}})
    operator = world.operator()
    pod = build.pod("fails", nodeSelector={"kubernetes.io/hostname": "n0"}, restartPolicy="Never")
    pod["spec"]["containers"][0]["env"] = variable("pod")
    kube.create(pod)
    assert PLANTED["output"] in becomes(kube, "n0", "Quarantined")["message"]
    eventually(lambda: any(PLANTED["output"] in e["message"] for e in kube.events("NodeQuarantined", "")))
    eventually(lambda: kube.get("SidestepPolicy", "default").get("status", {}).get("lastGoodSpec"))
    operator.process.kill()
    operator.process.wait()

    config = yaml.safe_load(world.lab.kubeconfig.read_text())
    token = config["users"][0]["user"]["token"]
    config["users"].append({"name": "other", "user": {"exec": {"command": "x", "env": variable("exec")}}})
    proxied = {"server": "https://127.0.0.1", "proxy-url": f"http://me:{PLANTED['proxy']}@127.0.0.1"}
    config["clusters"].append({"name": "other", "cluster": proxied})
    (kubeconfig := tmp_path / "kubeconfig").write_text(yaml.safe_dump(config))
    quoted = [token, *(PLANTED[place] for place in ("operator", "flag", "probe", "exec", "proxy"))]
    note = " ".join([*quoted, base64.b64encode(PLANTED["probe"].encode()).decode()])
    kube.create({"kind": "NodeHealth", "metadata": {"name": "quotes"}, "spec": {"note": note}})

    install_replica(kube)
    try:
        result = world.cli(
            "doctor", "-o", "json", "--bundle", path := tmp_path / "b.tgz", kubeconfig=kubeconfig
        )
    finally:
        kube.delete("Deployment", "sidestep", HOME)
    assert result.returncode == 1 and f"Wrote {path}" in result.stderr, result.stderr
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    bundle = Bundle(path)
    key = base64.b64decode(kube.get("Secret", "sidestep-webhook", HOME)["data"]["tls.key"]).decode()
    for value in (*PLANTED.values(), token, key.splitlines()[1], "SETTING", "managedFields"):
        assert bundle.files_with(value) == [], value

    names = [check["name"] for check in json.loads(result.stdout)["checks"]]
    assert [check["name"] for check in bundle["doctor.json"]["checks"]] == names
    assert bundle["versions.json"]["kubernetes"]["gitVersion"].startswith("v1.")
    status = bundle["resources/nodehealths.json"][0]["status"]
    assert status["state"] == "Quarantined" and "probe:own fails there and passes on n" in status["message"]
    first = bundle["nodes.json"][0]
    assert (first["metadata"]["name"], first["status"]["conditions"][0]["type"]) == ("n0", "Ready")
    assert "NodeQuarantined" in [event["reason"] for event in bundle["events.json"]]
    (probe,) = bundle["resources/sidesteppolicies.json"][0]["status"]["lastGoodSpec"]["nodeHealth"]["probes"]
    assert probe["template"]["spec"]["containers"][0]["image"] == template["spec"]["containers"][0]["image"]
    (deployment,) = bundle["operator/deployment.json"]
    assert "--webhook-service=sidestep" in deployment["spec"]["template"]["spec"]["containers"][0]["args"]
    assert bundle.missing("forbidden") == {}
    assert bundle.missing("notRead") == {"logs/sidestep-0.log": "the pod is on no node yet"}


def test_a_user_without_rights_gets_a_bundle_that_says_so(world, kube, tmp_path):
    kubeconfig = world.lab.plane.write_kubeconfig("nobody.kubeconfig", token_of(kube, "default"))
    result = world.cli("doctor", "--bundle", path := tmp_path / "b.tgz", kubeconfig=kubeconfig)
    assert "no right to read" in result.stderr, result.stderr
    bundle = Bundle(path)
    assert bundle.texts.keys() == {"index.yaml", "doctor.json", "versions.json"}
    assert 'cannot list resource "nodes"' in bundle.missing("forbidden")["nodes.json"]
