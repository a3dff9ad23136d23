"""Many submissions at once, to two replicas."""

from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest

from tests.support import build
from tests.support.kube import Kube, Refused, eventually
from tests.support.quota import await_quota_webhook, job, reservations, set_quota, spark
from tests.support.world import metric


def submit_together(world, bodies):
    """Returns the names that were admitted, and the refusals."""
    barrier = Barrier(len(bodies))

    def submit(body):
        kube = Kube(world.lab.kubeconfig, world.kube.namespace)
        kube.serves(body["kind"])
        barrier.wait()
        try:
            kube.create(body)
        except Refused as refusal:
            return refusal.message

    with ThreadPoolExecutor(len(bodies)) as pool:
        answers = list(pool.map(submit, bodies))
    admitted = [body["metadata"]["name"] for body, answer in zip(bodies, answers, strict=True) if not answer]
    return admitted, [answer for answer in answers if answer]


def judged(operator):
    return metric(operator, "sidestep_quota_verdicts_total")


def test_of_twenty_jobs_sent_to_two_replicas_exactly_the_three_that_fit_are_admitted(world, kube):
    replicas = world.replicas()
    await_quota_webhook(kube, replicas)
    # A quota with nothing to spare shows a pod that is counted twice; one with 11 shows room given twice.
    for hard in ("36", "47"):
        kube.namespace = world.add_namespace()
        set_quota(kube, {"requests.cpu": hard})

        admitted, refusals = submit_together(world, [job(f"train-{n}", 4, "3") for n in range(20)])

        assert sum(metric(replica, "sidestep_webhook_failures_total") for replica in replicas) == 0
        assert len(admitted) == 3
        assert all("needs 12 requests.cpu; quota team has" in refusal for refusal in refusals)
        eventually(lambda admitted=admitted: all(len(kube.pods(name)) == 4 for name in admitted))
        assert not kube.events("FailedCreate")
    assert all(judged(replica) for replica in replicas)
    eventually(lambda: kube.get("QuotaLedger", "quota") is None)


def test_of_ten_spark_applications_only_those_that_fit_whole_are_admitted(world, kube, spark_operator):
    """As in kubeflow/spark-operator#690, all ten drivers would fit, and then no application's executors."""
    set_quota(kube, {"requests.cpu": "10"})

    admitted, refusals = submit_together(
        world, [spark(f"etl-{n}", executor={"instances": 3}) for n in range(10)]
    )

    assert len(admitted) == 2
    assert all("has 2 available (10 hard, 0 used, 8 reserved)" in refusal for refusal in refusals)
    eventually(lambda: [entry["state"] for entry in reservations(kube)] == ["Confirmed"] * 2)


def test_a_pod_of_absurd_size_does_not_switch_the_check_off(kube, operator):
    set_quota(kube, {"requests.cpu": "4"})
    odd = build.pod("odd", requests={"cpu": "1"})
    odd["spec"]["containers"][0]["resources"]["limits"] = {"memory": "1e200"}
    kube.create(odd)

    with pytest.raises(Refused, match="quota team has 3 available"):
        kube.create(job("train", 50))
