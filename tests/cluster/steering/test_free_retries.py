"""Free retries, against the real Job controller."""

import contextlib
import json
import signal

from sidestep.lab.faults import EXIT_CODE, FAULT, RUN_FOR
from tests.support import build
from tests.support.build import STEER
from tests.support.health import becomes, prefers
from tests.support.jobs import CHARGED, FREE, outcome, pods_of
from tests.support.kube import Refused, eventually
from tests.support.steering import LIKES_N0, steered_off
from tests.support.webhook import retry_answered
from tests.support.world import metric

DONE = {RUN_FOR: "0"}
ONCE = {"backoffLimit": 0}


def liking(node):
    return prefers("kubernetes.io/hostname", node)


def start(world, **policy):
    world.kube.annotate("Namespace", world.namespace, STEER)
    if policy:
        world.set_policy(**policy)
    return world.operator()


@contextlib.contextmanager
def no_scheduling(world):
    """Pods that are created meanwhile are admitted before any node is in doubt, and so go where they like."""
    scheduler = world.lab.processes._children["kube-scheduler"]
    scheduler.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        scheduler.send_signal(signal.SIGCONT)


def totals(world):
    return json.loads(world.cli("report", "-o", "json").stdout)["totals"]


def explained(world, job):
    return " ".join(world.cli("explain", f"job/{job}", "-n", world.namespace).stdout.split())


def all_complete(kube, timeout=120):
    eventually(lambda: all(outcome(job)[0] for job in kube.list("Job")), timeout)
    outcomes = {job["metadata"]["name"]: outcome(job) for job in kube.list("Job")}
    assert outcomes == dict.fromkeys(outcomes, ("Complete", 0))


def test_sixty_jobs_with_no_retry_all_complete(world, kube):
    world.nodes(10, n0="reject", n1="no-ip")
    operator = start(world, stuckAfter="2s")
    for number in range(60):
        # The first two are certain to meet the bad nodes, and the others may.
        liked = liking(f"n{1 - number}") if number < 2 else None
        kube.create(build.job(f"j{number}", job_spec=ONCE, pod_annotations=DONE, affinity=liked))
    all_complete(kube)

    failed = kube.pods(phase="Failed")
    assert len(kube.pods(phase="Succeeded")) == 60
    assert {(p["spec"]["nodeName"], p["metadata"]["annotations"][FREE]) for p in failed} == {
        ("n0", "UnexpectedAdmissionError"),
        ("n1", "FailedCreatePodSandBox"),
    }
    saved = {pod["metadata"]["labels"]["app"] for pod in failed}
    eventually(lambda: len(kube.events("FreeRetry")) == len(failed))
    assert {event["involvedObject"]["name"] for event in kube.events("FreeRetry")} == saved
    assert metric(operator, "sidestep_free_retries_total") == len(failed)
    eventually(lambda: totals(world)["freeRetries"] == len(failed))
    assert totals(world)["jobsSaved"] == len(saved)
    assert "on n1 was free: FailedCreatePodSandBox." in explained(world, "j0")


def test_every_kind_of_job_leaves_a_node_that_refuses_only_it(world, kube):
    """Probes pass on these nodes. Each Job likes one of them: n0 rejects it, and on n1 it is stuck."""
    world.nodes(5, n0="sysctl", n1="attach")
    # Under OnFailure a StartError is not free, so only one Job may go there.
    world.lab.add_node("n9", fault="runtime", taints=[{"key": "own", "effect": "NoSchedule"}])
    start(world, stuckAfter="1s", eviction={"maxPerMinute": 100})
    indexed = {"completions": 2, "parallelism": 2, "completionMode": "Indexed"}
    fail_job = {"action": "FailJob", "onExitCodes": {"operator": "In", "values": [42]}}
    kinds = {
        "on-failure": {"job_spec": ONCE, "restartPolicy": "OnFailure"},
        "indexed": {"job_spec": ONCE | indexed},
        "per-index": {"job_spec": indexed | {"backoffLimitPerIndex": 0}},
        "fail-job": {"job_spec": ONCE | {"podFailurePolicy": {"rules": [fail_job]}}},
        "six": {"job_spec": ONCE | {"completions": 6, "parallelism": 6}},
    }

    def likes(node, **more):
        return {"affinity": liking(node), "pod_annotations": DONE, **more}

    with no_scheduling(world):
        for node in ("n0", "n1"):
            for kind, spec in kinds.items():
                kube.create(build.job(f"{kind}-{node}", **likes(node, **spec)))
            cron = kube.create(build.cron_job(f"cron-{node}", **likes(node, job_spec=ONCE)))
            owner = {key: cron["metadata"][key] for key in ("name", "uid")}
            owner |= {"apiVersion": "batch/v1", "kind": "CronJob", "controller": True}
            meta = {"name": f"cron-{node}", "ownerReferences": [owner]}
            kube.create({"kind": "Job", "metadata": meta, "spec": cron["spec"]["jobTemplate"]["spec"]})
        kube.create(
            build.job(
                "start-error-n9",
                **likes("n9", job_spec=ONCE, tolerations=[{"key": "own", "operator": "Exists"}]),
            )
        )
        eventually(lambda: len(kube.pods()) == 2 * 13 + 1)
    all_complete(kube)

    for job in kube.list("Job"):
        name, wanted = job["metadata"]["name"], job["spec"].get("completions", 1)
        failed = kube.pods(name, "Failed")
        assert name[-2:] in {pod["spec"]["nodeName"] for pod in failed}, name
        assert all(FREE in pod["metadata"]["annotations"] for pod in failed)
        assert len(kube.pods(name, "Succeeded")) == wanted
        if wanted == 1:  # No pod went back to a node that had failed the one before it.
            assert len({pod["spec"]["nodeName"] for pod in failed}) == len(failed), name


def test_jobs_that_each_meet_one_of_four_bad_nodes_do_not_try_the_others(world, kube):
    """Probes pass on all four. They attract the Jobs as empty nodes would, and could use up every retry."""
    bad = ["n0", "n1", "n2", "n3"]
    world.nodes(6, **dict.fromkeys(bad, "sysctl"))
    start(world)

    def term(*nodes):
        requirement = {"key": "kubernetes.io/hostname", "operator": "In", "values": nodes}
        return {"weight": 50, "preference": {"matchExpressions": [requirement]}}

    with no_scheduling(world):
        for node in bad:
            liked = {"preferredDuringSchedulingIgnoredDuringExecution": [term(node), term(*bad)]}
            kube.create(
                build.job(node, job_spec=ONCE, pod_annotations=DONE, affinity={"nodeAffinity": liked})
            )
        eventually(lambda: len(kube.pods()) == len(bad))
    all_complete(kube)
    assert {pod["spec"]["nodeName"] for pod in kube.pods(phase="Failed")} == set(bad)


def test_the_cap_holds_across_replicas_and_a_restart(world, kube):
    """Each pod waits behind a gate, so that the test decides which replica sees it fail."""
    world.nodes(6)
    kube.annotate("Namespace", world.namespace, STEER)
    leader, follower = world.replicas()
    gate = {"schedulingGates": [{"name": "example.com/hold"}]}
    kube.create(build.job("doomed", job_spec=ONCE, pod_annotations={FAULT: "sysctl"}, **gate))

    def fail_next_pod(count):
        (pod,) = eventually(lambda: kube.pods("doomed", "Pending"))
        eventually(lambda: all(retry_answered(kube) for _ in range(4)))
        kube.patch("Pod", pod["metadata"]["name"], {"spec": {"schedulingGates": None}})
        eventually(lambda: len(kube.pods("doomed", "Failed")) == count)

    fail_next_pod(1)
    leader.process.send_signal(signal.SIGKILL)
    fail_next_pod(2)
    follower.process.send_signal(signal.SIGKILL)
    follower.process.wait()
    kube.delete("Lease", "sidestep", "sidestep-system")
    world.operator()
    fail_next_pod(3)
    fail_next_pod(4)

    eventually(lambda: outcome(kube.get("Job", "doomed")) == ("Failed", 1))
    assert [FREE in pod["metadata"]["annotations"] for pod in pods_of(kube, "doomed")] == [True] * 3 + [False]
    assert "was charged: its 3 free retries are used up." in explained(world, "doomed")
    eventually(lambda: (found := totals(world))["freeRetries"] == 3 and found["jobsSaved"] == 0)

    assert kube.list("RetryLedger")
    kube.delete("Job", "doomed", propagationPolicy="Orphan")
    eventually(lambda: not kube.list("RetryLedger"))


def test_other_jobs_are_charged_as_without_sidestep(world, kube):
    world.nodes(8, n0="sysctl")
    operator = world.operator()

    def charged(name, annotations, pod_annotations=DONE, affinity=LIKES_N0, **spec):
        """Runs a Job with no retry, which must fail by its only pod. Returns our annotations on that."""
        job_spec = ONCE | spec
        kube.create(
            build.job(
                name, annotations, job_spec=job_spec, pod_annotations=pod_annotations, affinity=affinity
            )
        )
        eventually(lambda: outcome(kube.get("Job", name)) == ("Failed", 1))
        (pod,) = pods_of(kube, name)
        return {key: value for key, value in pod["metadata"]["annotations"].items() if key in (FREE, CHARGED)}

    def reviews():
        return metric(operator, "sidestep_webhook_requests_total", webhook="retry")

    # Of all these status writes, only the one that fails a Job's pod reaches the webhook.
    elsewhere = {"nodeSelector": {"kubernetes.io/hostname": "n1"}}
    kube.create(build.pod("bare", {EXIT_CODE: "1"}, restartPolicy="Never", **elsewhere))
    kube.create(build.job("good", STEER, pod_annotations={RUN_FOR: "0.2"}, **elsewhere))
    kube.create(build.job("exits", STEER, job_spec=ONCE, pod_annotations={EXIT_CODE: "1"}, **elsewhere))
    eventually(lambda: kube.pods("bare", "Failed") and all(outcome(job)[0] for job in kube.list("Job")))
    assert (outcome(kube.get("Job", "exits")), len(kube.pods("exits")), reviews()) == (("Failed", 1), 1, 1)
    assert "was charged: a program in it had started." in explained(world, "exits")

    assert charged("not-opted-in", {}) == {}
    assert charged("observed", {"sidestep.dev/steering": "observe"}) == {}
    # The Job controller applies a FailJob rule to an uncounted pod too, so a free retry would not help.
    fail_job = {"rules": [{"action": "FailJob", "onExitCodes": {"operator": "NotIn", "values": [42]}}]}
    assert (
        "FailJob"
        in charged("fatal", STEER, {FAULT: "runtime"}, liking("n2"), podFailurePolicy=fail_job)[CHARGED]
    )
    assert world.cli("pause").returncode == 0
    eventually(lambda: metric(operator, "sidestep_paused"))
    assert charged("paused", STEER) == {}
    eventually(lambda: totals(world)["jobsSavedObserved"] == 2)
    assert (totals(world)["jobsSaved"], totals(world)["freeRetries"]) == (2, 0)

    assert world.cli("resume").returncode == 0
    eventually(lambda: not metric(operator, "sidestep_paused"))
    operator.process.send_signal(signal.SIGSTOP)  # It takes the call, and never answers.
    assert charged("down", STEER) == {}


def test_a_policy_that_refuses_our_patch_does_not_keep_a_kubelet_from_reporting(world, kube):
    world.nodes(3, n0="sysctl")
    start(world)
    rule = {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["UPDATE"], "resources": ["pods/status"]}
    keeps = f"!has(object.metadata.annotations) || !('{FREE}' in object.metadata.annotations)"
    spec = {"matchConstraints": {"resourceRules": [rule]}, "validations": [{"expression": keeps}]}
    binding = {"policyName": "strict", "validationActions": ["Deny"]}
    kinds = {"ValidatingAdmissionPolicy": spec, "ValidatingAdmissionPolicyBinding": binding}
    kube.create(build.pod("canary", schedulingGates=[{"name": "example.com/hold"}]))

    def refused():
        try:
            kube.patch(
                "Pod", "canary", {"metadata": {"annotations": {FREE: "x"}}}, sub="status", dryRun="All"
            )
        except Refused:
            return True
        return False

    try:
        for kind, body in kinds.items():
            kube.create({"kind": kind, "metadata": {"name": "strict"}, "spec": body})
        eventually(refused)
        kube.create(build.job("job", job_spec=ONCE, affinity=LIKES_N0))
        eventually(lambda: outcome(kube.get("Job", "job")) == ("Failed", 1))
        assert not kube.events("FreeRetry")
    finally:
        for kind in kinds:
            kube.delete(kind, "strict")
        eventually(lambda: not refused())


def test_with_consent_a_pod_that_has_run_on_a_quarantined_node_is_retried(world, kube):
    world.nodes(4)
    start(world)
    for name, annotations in (("consents", {"sidestep.dev/rerun": "true"}), ("does-not", {})):
        kube.create(build.job(name, annotations, job_spec=ONCE, affinity=LIKES_N0))
    eventually(lambda: [pod["spec"]["nodeName"] for pod in kube.pods(phase="Running")] == ["n0", "n0"])
    world.lab.break_node("n0", "dns")
    kube.create(build.pod("accuser", affinity=LIKES_N0, restartPolicy="Never"))
    becomes(kube, "n0", "Quarantined", "DNSFails")
    # The operator's own write has reached its Store once it steers by it.
    eventually(lambda: steered_off(kube.create(build.pod("next"), dryRun="All")) == "n0")
    for name in ("consents", "does-not"):
        kube.annotate("Pod", kube.pods(name)[0]["metadata"]["name"], {RUN_FOR: "0", EXIT_CODE: "1"})

    eventually(lambda: outcome(kube.get("Job", "does-not")) == ("Failed", 1))
    eventually(lambda: kube.pods("consents", "Failed") and kube.pods("consents", "Running"))
    assert kube.pods("consents", "Running")[0]["spec"]["nodeName"] != "n0"
    assert outcome(kube.get("Job", "consents")) == ("", 0)
