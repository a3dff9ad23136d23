"""Only growth is checked, and only where someone asked for it."""

import json

import pytest

from tests.support import build
from tests.support.kube import Refused, eventually
from tests.support.quota import ENFORCE, deployment, job, reservations, set_quota
from tests.support.world import metric

CONTAINER = "/spec/template/spec/containers/0"


def replace(path, value):
    return [{"op": "replace", "path": path, "value": value}]


def lower(kube, cpu):
    kube.patch("ResourceQuota", "team", {"spec": {"hard": {"requests.cpu": cpu}}})


def resize(kube, pod, cpu):
    """The kubelet's report comes last, as it really does: only that makes the quota controller recount."""
    name, size = pod["metadata"]["name"], {"requests": {"cpu": cpu}}

    def report(resources):
        statuses = [{**pod["status"]["containerStatuses"][0], "resources": resources}]
        kube.patch("Pod", name, {"status": {"containerStatuses": statuses}}, sub="status")

    report(pod["spec"]["containers"][0]["resources"])
    kube.patch("Pod", name, replace("/spec/containers/0/resources", size), sub="resize")
    report(size)


def test_over_quota_everything_but_growth_passes_and_an_autoscaler_is_never_frozen(kube, operator):
    set_quota(kube, {"requests.cpu": "8"})
    body = deployment("web", 6)
    body["metadata"]["finalizers"] = ["example.com/hold"]
    kube.create(body)
    eventually(lambda: len(kube.pods("web")) == 6)
    lower(kube, "2")

    kube.patch("Deployment", "web", {"spec": {"replicas": 5}})
    kube.patch("Deployment", "web", replace(f"{CONTAINER}/image", "app:2"))
    kube.patch("Deployment", "web", {"metadata": {"labels": {"tier": "front"}}})
    kube.patch("Deployment", "web", replace(f"{CONTAINER}/resources/requests/cpu", "900m"))
    with pytest.raises(Refused, match=r"more requests\.cpu; quota team has"):
        kube.patch("Deployment", "web", {"spec": {"replicas": 20}})

    kube.patch("Deployment", "web", {"spec": {"replicas": 20}}, sub="scale")
    assert "more requests.cpu; quota team has" in kube.warnings  # How much depends on the rollout's progress.
    assert kube.get("Deployment", "web")["spec"]["replicas"] == 20
    assert all(part["count"] <= 6 for entry in reservations(kube) for part in entry["demand"])

    kube.delete("Deployment", "web")
    kube.patch("Deployment", "web", {"metadata": {"finalizers": None}})
    assert kube.get("Deployment", "web") is None


def test_a_controller_that_sets_replicas_directly_is_not_frozen_either(kube, operator):
    set_quota(kube, {"requests.cpu": "3"})
    owner = kube.create({"kind": "ConfigMap", "metadata": {"name": "revision"}})["metadata"]
    body = deployment("web", 2)
    body["metadata"]["ownerReferences"] = [
        {"apiVersion": "v1", "kind": "ConfigMap", "name": "revision", "uid": owner["uid"], "controller": True}
    ]
    kube.create(body)

    with pytest.raises(Refused, match=r"requests\.cpu"):
        kube.patch("Deployment", "web", replace(f"{CONTAINER}/resources/requests/cpu", "2"))
    kube.patch("Deployment", "web", {"spec": {"replicas": 12}})

    assert "quota team has" in kube.warnings
    eventually(lambda: len(kube.pods("web")) == 3)


def test_own_pods_are_not_counted_twice_and_a_stuck_rollout_is_a_warning(kube, operator):
    set_quota(kube, {"requests.cpu": "3"})
    kube.create(deployment("web", 2))
    kube.patch("Deployment", "web", {"spec": {"replicas": 3}})
    eventually(lambda: len(kube.pods("web")) == 3)

    with pytest.raises(
        Refused, match=r"needs 1 more requests.cpu; quota team has 0 available \(3 hard, 3 used"
    ):
        kube.patch("Deployment", "web", {"spec": {"replicas": 4}})
    kube.patch("Deployment", "web", replace(f"{CONTAINER}/image", "app:2"))
    assert "may not fit during its rollout" in kube.warnings
    eventually(lambda: kube.events("FailedCreate"))


def test_a_stateful_set_recreated_over_its_orphans_and_volumes_fits(kube, operator):
    set_quota(kube, {"requests.cpu": "2", "requests.storage": "2Gi"})
    body = build.stateful_set("db", 2, ENFORCE, requests={"cpu": "1"})
    claim = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
    body["spec"]["volumeClaimTemplates"] = [{"metadata": {"name": "data"}, "spec": claim}]
    kube.create(body)
    eventually(lambda: len(kube.pods("db")) == 2)
    kube.delete("StatefulSet", "db", propagationPolicy="Orphan")
    eventually(lambda: kube.get("StatefulSet", "db") is None)

    kube.create(body)

    assert not kube.warnings


@pytest.mark.parametrize("resized", ["3", "500m"])
def test_a_scale_up_needs_its_missing_pods_whatever_size_the_others_have_now(world, kube, operator, resized):
    world.nodes(1)
    set_quota(kube, {"requests.cpu": "20"})
    kube.create(deployment("web", 2, "2"))
    eventually(lambda: kube.get("Deployment", "web")["status"].get("availableReplicas") == 2)
    for pod in kube.pods("web"):
        resize(kube, pod, resized)
    used = {"3": 6, "500m": 1}[resized]
    lower(kube, str(used + 3))
    status = {"hard": {"requests.cpu": str(used + 3)}, "used": {"requests.cpu": str(used)}}
    eventually(lambda: kube.get("ResourceQuota", "team")["status"] == status)

    for replicas, code in ((4, 1), (3, 0)):
        typed = json.dumps({"apiVersion": "apps/v1", **deployment("web", replicas, "2")})
        assert world.cli("quota", "-n", world.namespace, "-f", "-", stdin=typed).returncode == code
    with pytest.raises(Refused, match=r"needs 4 more requests.cpu; quota team has 3 available"):
        kube.patch("Deployment", "web", {"spec": {"replicas": 4}})
    kube.patch("Deployment", "web", {"spec": {"replicas": 3}})

    eventually(lambda: len(kube.pods("web")) == 3 and not reservations(kube))


def test_expanded_volumes_do_not_stand_in_for_missing_ones(kube, operator):
    def claim(name, size):
        spec = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": size}}}
        return {"metadata": {"name": name}, "spec": spec}

    # The claims come first, since a recount from the controller's cache can undo what admission has added.
    for number in range(2):
        kube.create({"kind": "PersistentVolumeClaim", **claim(f"data-db-{number}", "100Gi")})
    set_quota(kube, {"requests.storage": "210Gi"})
    eventually(lambda: kube.get("ResourceQuota", "team")["status"]["used"] == {"requests.storage": "200Gi"})
    body = build.stateful_set("db", 2, ENFORCE)
    body["spec"]["volumeClaimTemplates"] = [claim("data", "10Gi")]
    kube.create(body)

    with pytest.raises(Refused, match=r"needs 20Gi more requests.storage; quota team has 10Gi available"):
        kube.patch("StatefulSet", "db", {"spec": {"replicas": 4}})
    kube.patch("StatefulSet", "db", {"spec": {"replicas": 3}})

    eventually(lambda: len(kube.pods("db")) == 3)


def test_suspended_work_is_checked_when_resumed_and_a_schedule_by_its_runs(kube, operator):
    set_quota(kube, {"requests.cpu": "4"})
    kube.create(job("later", 5, suspend=True))
    with pytest.raises(Refused, match=r"needs 5 requests.cpu"):
        kube.patch("Job", "later", {"spec": {"suspend": False}})

    with pytest.raises(Refused, match=r"could never run: each run needs 5 requests.cpu"):
        kube.create(build.cron_job("huge", ENFORCE, requests={"cpu": "5"}))
    kube.create(build.pod("other", requests={"cpu": "2"}))
    owner = kube.create(build.cron_job("nightly", ENFORCE, requests={"cpu": "3"}))
    assert "could not run just now" in kube.warnings
    assert not reservations(kube)

    # A run has no annotation of its own, as the CronJob controller makes it.
    run = job("nightly-1", 1, "3", annotations=None)
    reference = {"apiVersion": "batch/v1", "kind": "CronJob", "name": "nightly", "controller": True}
    run["metadata"]["ownerReferences"] = [reference | {"uid": owner["metadata"]["uid"]}]
    with pytest.raises(Refused, match=r"needs 3 requests.cpu; quota team has 2 available"):
        kube.create(run)


def test_modes(world, kube, operator):
    def refused(body):
        try:
            kube.create(body, dryRun="All")
        except Refused:
            return True
        return False

    def asking(value, **more):
        return job("train", 5, annotations={"sidestep.dev/quota": value, **more})

    set_quota(kube, {"requests.cpu": "4"})
    assert not refused(job("train", 5, annotations=None)) and not kube.warnings
    assert not refused(asking("enforced")) and "'enforced', not enforce" in kube.warnings
    assert refused(asking(" True "))
    kube.create(asking("observe"))
    assert "needs 5 requests.cpu" in kube.warnings
    eventually(lambda: kube.events("ExceedsQuota"))
    assert metric(operator, "sidestep_quota_verdicts_total", kind="Job", verdict="warned") == 1
    kube.delete("Job", "train")

    kube.create(build.policy("lax", mode="Observe"))
    kube.annotate("Namespace", world.namespace, ENFORCE)
    eventually(lambda: refused(job("train", 5, annotations=None)))
    assert refused(asking("disabled"))
    assert refused(asking("enforce", **{"sidestep.dev/policy": "lax"}))
    queued = job("train", 5)
    queued["metadata"]["labels"] = {"kueue.x-k8s.io/queue-name": "main"}
    assert not refused(queued)

    kube.create(build.policy(mode="Observe"))
    eventually(lambda: not refused(asking("enforce")))
    assert "needs 5 requests.cpu" in kube.warnings


def test_a_workload_that_did_not_opt_in_costs_no_api_call(world, kube, operator):
    def reads():
        text = kube._http.session.get(f"{kube._http.url}/metrics").text
        lines = [line for line in text.splitlines() if line.startswith("apiserver_request_total{")]
        ours = [line for line in lines if 'resource="quotaledgers"' in line and 'verb="GET"' in line]
        return sum(float(line.split()[-1]) for line in ours)

    set_quota(kube, {"requests.cpu": "4"})
    before = reads()
    kube.create(deployment("web", 2, annotations=None))
    kube.patch("Deployment", "web", {"spec": {"replicas": 3}})
    kube.annotate("Deployment", "web", ENFORCE)
    kube.patch("Deployment", "web", {"spec": {"replicas": 1}})
    assert reads() == before

    kube.patch("Deployment", "web", {"spec": {"replicas": 2}})
    eventually(lambda: reads() > before)
