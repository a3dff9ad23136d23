"""Spark applications. The tests make their pods, as the Spark operator and the driver would."""

import pytest

from tests.support import build
from tests.support.kube import Refused, eventually
from tests.support.quota import ENFORCE, reservations, set_quota, spark


def spark_pod(name, app):
    body = build.pod(name, requests={"cpu": "1", "memory": "1408Mi"})
    body["metadata"]["labels"] = {"sparkoperator.k8s.io/app-name": app}
    return body


def test_sizes_are_honoured_and_what_cannot_be_known_is_a_warning(kube, spark_operator):
    """The first is kubeflow/spark-operator#633: a quota on requests.cpu, and sizes only in sparkConf."""
    set_quota(kube, {"requests.cpu": "10", "requests.memory": "20Gi"})
    sizes = {"spark.driver.cores": "3", "spark.executor.cores": "2", "spark.executor.instances": "4"}
    with pytest.raises(Refused, match=r"needs 11 requests.cpu; quota team has 10 available"):
        kube.create(spark(sparkConf=sizes))

    kube.create(spark("typo", executor={"instances": 100, "memory": "1.5g"}))
    assert "spec.executor.memory: expected a Spark size such as 512m or 4g, found '1.5g'" in kube.warnings

    kube.create(spark("elastic", dynamicAllocation={"enabled": True, "minExecutors": 1, "maxExecutors": 12}))
    assert "may not fit at its maxExecutors of 12: it needs 13 requests.cpu" in kube.warnings

    schedule = {"schedule": "@daily", "template": spark(sparkConf=sizes)["spec"]}
    with pytest.raises(Refused, match="could never run"):
        kube.create(
            {
                "kind": "ScheduledSparkApplication",
                "metadata": {"name": "daily", "annotations": ENFORCE},
                "spec": schedule,
            }
        )
    assert [entry["name"] for entry in reservations(kube)] == ["elastic"]


def test_room_is_held_for_the_executors_until_they_come_or_the_application_ends(kube, spark_operator):
    def reserved():
        return {e["name"]: e["reserved"].get("team", {}).get("cpu") for e in reservations(kube)}

    set_quota(kube, {"cpu": "4"})
    kube.create(spark("first", executor={"instances": 3}))
    kube.create(spark_pod("first-driver", "first"))
    eventually(lambda: reserved() == {"first": "3"})
    with pytest.raises(Refused, match=r"has 0 available \(4 hard, 1 used, 3 reserved\)"):
        kube.create(spark("second", executor={"instances": 1}))

    kube.patch(
        "SparkApplication", "first", {"status": {"applicationState": {"state": "FAILED"}}}, sub="status"
    )
    kube.create(spark("second", executor={"instances": 1}))
    assert list(reserved()) == ["second"]

    kube.create(spark_pod("second-driver", "second"))
    kube.create(spark_pod("second-exec-1", "second"))
    eventually(lambda: not reservations(kube))
    # Changing a finished application runs it again.
    with pytest.raises(Refused, match="needs 4 more cpu"):
        kube.patch("SparkApplication", "first", {"spec": {"executor": {"instances": 4}}})
