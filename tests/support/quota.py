"""Builders and waits that the quota tests share."""

import json
from pathlib import Path

from tests.support import build
from tests.support.kube import eventually
from tests.support.world import metric

ENFORCE = {"sidestep.dev/quota": "enforce"}
SPARK_SIZES = json.loads((Path(__file__).parents[1] / "data/spark-sizes.json").read_text())["cases"]


def quota(hard, name="team", **spec):
    return {"kind": "ResourceQuota", "metadata": {"name": name}, "spec": {"hard": hard, **spec}}


def job(name, pods, cpu="1", annotations=ENFORCE, **spec):
    job_spec = {"parallelism": pods, "completions": pods, **spec}
    return build.job(name, annotations, job_spec=job_spec, requests={"cpu": cpu})


def deployment(name, pods, cpu="1", annotations=ENFORCE, **spec):
    return build.deployment(name, pods, annotations, requests={"cpu": cpu}, **spec)


def spark(name="etl", annotations=ENFORCE, **spec):
    return {
        "kind": "SparkApplication",
        "metadata": {"name": name, "annotations": annotations},
        "spec": {"type": "Scala", "mode": "cluster", "driver": {}, "executor": {}, **spec},
    }


def set_quota(kube, hard, name="team", **spec):
    """The API server refuses pods until the quota controller has counted."""
    kube.create(quota(hard, name, **spec))
    eventually(lambda: kube.get("ResourceQuota", name)["status"].get("used", {}).keys() == hard.keys())


def await_quota_webhook(kube, operators):
    def called():
        kube.create(build.deployment("probe", 1), dryRun="All")
        return any(metric(o, "sidestep_webhook_requests_total", webhook="quota") for o in operators)

    eventually(called)


def start_operator(world, *flags):
    operator = world.operator(*flags)
    await_quota_webhook(world.kube, [operator])
    return operator


def reservations(kube):
    ledger = kube.get("QuotaLedger", "quota")
    return ledger["status"]["reservations"] if ledger else []
