"""Upgrades the first release, with what it had stored, by the steps in CHANGELOG.md.

tests/data/chart-26ac01a is that release's chart, unchanged. Its operator is not run.
"""

import json
import re
import time

from scripts.manifests import CHART, helm
from sidestep.history.core.recorder import _key
from sidestep.lab.cluster import start_lab
from sidestep.model.base.record import Ref
from sidestep.model.base.times import format_time, parse_time
from sidestep.model.crds.detour import detour_name
from tests.cluster.project.test_install import tool
from tests.support import build
from tests.support.health import health, prefers
from tests.support.kube import Kube, eventually
from tests.support.stored import NEWER_DETOUR, NODE_HEALTH, STORED, lost
from tests.support.world import HOME, ROOT, WEBHOOK_KINDS, World, shows_failure, token_of

OLD_CHART = ROOT / "tests/data/chart-26ac01a"
STORED_AT = parse_time("2027-01-15T08:06:00Z")


def restore(kube):
    """Creates and returns the stored objects, as if this cluster had written them in the last minutes."""
    web = kube.create(build.deployment("web", 0, {"sidestep.dev/steering": "observe"}))
    # The Detour gets another hour, for a slow machine.
    text = json.dumps(STORED["26ac01a"]).replace("T08:11:56", "T09:11:56")
    uid = web["metadata"]["uid"]
    for old, new in (
        (NODE_HEALTH["status"]["nodeUID"], kube.get("Node", "n0")["metadata"]["uid"]),
        (NEWER_DETOUR["status"]["nodes"][0]["nodeUID"], kube.get("Node", "n1")["metadata"]["uid"]),
        (NEWER_DETOUR["spec"]["workload"]["uid"], uid),
        (NEWER_DETOUR["metadata"]["name"], detour_name(Ref("apps/v1", "Deployment", "web", uid))),
    ):
        text = text.replace(old, new)
    shift = (time.time() - STORED_AT) // 300 * 300  # The history counts in steps of 5 min.
    text = re.sub(r"2027-01-15T[\d:]{8}", lambda at: format_time(parse_time(f"{at[0]}Z") + shift)[:19], text)
    created = []
    for body in json.loads(text):
        body["metadata"] = {k: v for k, v in body["metadata"].items() if k in ("name", "ownerReferences")}
        created.append(kube.create(body, fieldValidation="Strict"))

    # The history knows what it has counted by digests of UIDs and times, which have changed above.
    (history,), (detour,) = ([b for b in created if b["kind"] == k] for k in ("IncidentHistory", "Detour"))
    since, checkpoint = parse_time(NODE_HEALTH["status"]["since"]), history["status"]["checkpoint"]
    for counted, old, new in (
        (checkpoint["failures"], (NEWER_DETOUR["metadata"]["uid"], "n1"), (detour["metadata"]["uid"], "n1")),
        (checkpoint["quarantines"], ("n0", since), ("n0", parse_time(created[0]["status"]["since"]))),
    ):
        counted[_key(*new)] = counted.pop(_key(*old))
    kube.call("PUT", kube.path("IncidentHistory", "cluster"), history)
    return created


def test_quarantines_detours_and_the_report_outlive_a_helm_upgrade():
    with start_lab(crds=False) as lab:

        def release(verb, chart, *flags):
            return tool(lab, helm(), verb, "sidestep", chart, f"--namespace={HOME}", *flags).stdout

        # The chart's own pod gets no node, so that it cannot be one of the pods that the bad node costs.
        release("install", OLD_CHART, "--create-namespace", "--set=replicas=1,nodeSelector.no=node")
        world, kube = World(lab), Kube(lab.kubeconfig)
        eventually(lambda: all(kube.serves(body["kind"]) for body in STORED["26ac01a"]))
        for number in range(10):
            lab.add_node(f"n{number}", zone="z1" if number == 9 else "z0", fault=None if number else "no-ip")
        stored = restore(kube)
        old = kube.create(build.policy(nodeHealth={}))["spec"]
        assert (old["nodeMatch"], old["nodeHealth"]["probeNewNodes"]) == ("Hostname", False)
        assert not kube.serves("RetryLedger")

        # Without --reuse-values, the new defaults need no step.
        assert "name: sidestep-node-label" in release("upgrade", CHART, "--dry-run=server")
        release("upgrade", CHART, "--reuse-values", "--set=rbac.labelNodes=true")
        assert kube.get("Deployment", "sidestep", HOME)["spec"]["replicas"] == 1
        hooks = kube.get("MutatingWebhookConfiguration", "sidestep")["webhooks"]
        assert "retry.sidestep.dev" in [hook["name"] for hook in hooks]
        for body in stored:
            assert not lost(body, kube.get(body["kind"], body["metadata"]["name"]))

        def takes_new_defaults():
            unset = {"spec": {"nodeMatch": None, "nodeHealth": {"probeNewNodes": None}}}
            spec = kube.patch("SidestepPolicy", "default", unset)["spec"]
            return (spec["nodeMatch"], spec["nodeHealth"]["probeNewNodes"]) == ("Auto", True)

        eventually(lambda: kube.serves("RetryLedger") and takes_new_defaults())

        def answer(*command):
            return json.loads(world.cli(*command, "-o", "json").stdout)

        lab.operator_kubeconfig = lab.plane.write_kubeconfig("operator", token_of(kube, "sidestep", HOME))
        for kind in WEBHOOK_KINDS:  # They name the Service, and this operator runs outside the cluster.
            kube.delete(kind, "sidestep")
        operator = world.operator()
        kube.create(build.pod("new", build.STEER, affinity=prefers("kubernetes.io/hostname", "n0", "n9")))
        (pod,) = eventually(lambda: kube.pods("new", "Running"))
        assert pod["spec"]["nodeName"] not in ("n0", "n9")

        def steered():
            counts = kube.get("IncidentHistory", "cluster")["status"]["counts"]
            return sum(count.get("podsSteered", 0) for count in counts)

        # That the new pod is counted shows that today's operator has rewritten the history.
        eventually(lambda: steered() > 2)
        report = answer("report")
        counts = {"incidents": 4, "podsLost": 6, "podsAvoidable": 2, "podsSteered": 3, "evictions": 1}
        assert {name: report["totals"][name] for name in counts} == counts
        assert [(row["node"], row["podsLost"], bool(row["until"])) for row in report["incidents"]] == [
            ("topology.kubernetes.io/zone=z1", 0, False),
            ("n1", 3, False),
            ("n0", 2, False),
            ("n0", 1, True),
        ]
        for body in stored[:2]:
            status = health(kube, body["metadata"]["name"])
            assert (status["state"], status["since"]) == ("Quarantined", body["status"]["since"])
        (detour,) = (body for body in stored if body["kind"] == "Detour")
        changed = lost(detour, kube.get("Detour", detour["metadata"]["name"]))
        assert [path for path in changed if path.startswith(("/spec/", "/status/nodes/"))] == []

        findings = {check["name"]: check["status"] for check in answer("doctor")["checks"]}
        assert [findings[name] for name in ("crds", "rights", "policies", "priority", "retries")] == [
            "ok"
        ] * 5
        log = operator.log.read_text()
        assert not shows_failure(log) and "is forbidden" not in log, log
