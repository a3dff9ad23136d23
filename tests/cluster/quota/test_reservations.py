"""No reservation outlives its use, and none is lost while it is needed."""

import json

import pytest

from tests.support import build
from tests.support.kube import Refused, consistently, eventually
from tests.support.quota import ENFORCE, job, reservations, set_quota, start_operator


def slow(name, pods, cpu="1"):
    """With no node to run on, an ordered StatefulSet stays at its first pod."""
    body = build.stateful_set(name, pods, ENFORCE, requests={"cpu": cpu})
    body["spec"]["podManagementPolicy"] = "OrderedReady"
    return body


def held(kube):
    return {
        e["name"]: (e["state"], e["reserved"].get("team", {}).get("requests.cpu")) for e in reservations(kube)
    }


def refusal(kube, body):
    with pytest.raises(Refused) as refused:
        kube.create(body)
    return refused.value


def test_a_refusal_names_the_quota_the_resource_and_the_amounts(world, kube, operator):
    set_quota(kube, {"requests.cpu": "20"})
    kube.create(build.pod("other", requests={"cpu": "8"}))
    kube.create(slow("db", 5))
    eventually(lambda: held(kube) == {"db": ("Confirmed", "4")})

    assert refusal(kube, job("train", 4, "3")).message.endswith(
        f"Job {world.namespace}/train needs 12 requests.cpu; "
        "quota team has 7 available (20 hard, 9 used, 4 reserved)"
    )

    table = world.cli("quota", "-n", world.namespace, "-o", "wide").stdout.splitlines()
    assert table[1].split() == ["team", "requests.cpu", "20", "9", "4", "7", "StatefulSet/db"]
    (item,) = json.loads(world.cli("quota", "-A", "-o", "json").stdout)["items"]
    assert item["reservations"] == [{"kind": "StatefulSet", "name": "db", "reserved": {"requests.cpu": "4"}}]
    # A quiet cluster gets no writes.
    version = kube.get("QuotaLedger", "quota")["metadata"]["resourceVersion"]
    consistently(lambda: kube.get("QuotaLedger", "quota")["metadata"]["resourceVersion"] == version, 2)


def test_dry_runs_duplicates_shrinking_and_deletion_leak_nothing(kube, operator):
    set_quota(kube, {"requests.cpu": "10"})
    kube.create(slow("db", 10), dryRun="All")
    assert kube.get("QuotaLedger", "quota") is None

    uid = kube.create(slow("db", 6))["metadata"]["uid"]
    for pods in (2, 9, 50):
        assert refusal(kube, slow("db", pods)).status == 409
    eventually(
        lambda: (
            [(e["uid"], e["reserved"]) for e in reservations(kube)]
            == [(uid, {"team": {"requests.cpu": "5"}})]
        )
    )

    kube.patch("StatefulSet", "db", {"spec": {"replicas": 3}}, sub="scale")
    kube.create(job("fills-the-rest", 7), dryRun="All")
    eventually(lambda: held(kube) == {"db": ("Confirmed", "2")})

    kube.delete("StatefulSet", "db")
    eventually(lambda: kube.get("QuotaLedger", "quota") is None)


def test_across_a_restart_a_failed_create_lapses_and_a_real_reservation_holds(world, kube, operator):
    # The API server's own quota check comes after the webhooks, and allows no Job here.
    set_quota(kube, {"requests.cpu": "10", "count/jobs.batch": "0"})
    kube.create(slow("db", 4))
    kube.create(slow("gone", 2))
    for _ in range(2):
        assert "exceeded quota" in refusal(kube, job("doomed", 3)).message
    eventually(
        lambda: (
            held(kube) == {"db": ("Confirmed", "3"), "gone": ("Confirmed", "1"), "doomed": ("Admitted", "3")}
        )
    )
    assert "has 1 available (10 hard, 2 used, 7 reserved)" in refusal(kube, slow("late", 2)).message

    operator.process.kill()
    kube.delete("StatefulSet", "gone")
    start_operator(world)

    eventually(lambda: held(kube) == {"db": ("Confirmed", "3")})
    assert "has 6 available (10 hard, 1 used, 3 reserved)" in refusal(kube, slow("late", 7)).message


def test_pods_that_status_used_has_lost_are_still_counted(kube, operator):
    set_quota(kube, {"requests.cpu": "10"})
    kube.create(slow("db", 2, "4"))
    eventually(lambda: kube.pods("db"))
    # The quota controller writes such a figure when its own view of the pods lags.
    kube.patch("ResourceQuota", "team", {"status": {"used": {"requests.cpu": "0"}}}, sub="status")

    assert "has 2 available (10 hard, 4 used, 4 reserved)" in refusal(kube, job("train", 3)).message


def test_a_namespace_too_large_to_list_gets_the_same_answer(world, kube):
    set_quota(kube, {"requests.cpu": "10"}, scopes=["NotBestEffort"])
    for number in range(1001):
        kube.create(build.pod(f"idle-{number}", requests={}, schedulingGates=[{"name": "example.com/wait"}]))
    kube.create(build.pod("other", requests={"cpu": "2"}))
    start_operator(world)
    kube.create(slow("db", 5))
    eventually(lambda: held(kube) == {"db": ("Confirmed", "4")})

    assert "has 3 available (10 hard, 3 used, 4 reserved)" in refusal(kube, job("train", 4)).message
    kube.patch("StatefulSet", "db", {"spec": {"replicas": 8}})
    with pytest.raises(Refused, match=r"needs 8 more requests.cpu; quota team has 7 available"):
        kube.patch("StatefulSet", "db", {"spec": {"replicas": 9}})
