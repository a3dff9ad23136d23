"""Every restated start failure, side by side under one operator. Each has a namespace and four nodes."""

import contextlib
import time
from types import SimpleNamespace

import pytest

from sidestep.lab import faults, nodes
from tests.support import build
from tests.support.health import prefers
from tests.support.kube import eventually
from tests.support.scripted_kubelets import ScriptedKubelets
from tests.support.start_failures import (
    CASES,
    HEALTHY_FOR,
    POLICY,
    WATCHED_FOR,
    Fault,
    case_id,
    evictions_allowed,
    pod_template,
)
from tests.support.world import installed_lab, world_in

HOSTNAME = "kubernetes.io/hostname"
pytestmark = pytest.mark.timeout(600)


class Run:
    """One case in the cluster. Its bad node comes last in a run `before`, and is preferred otherwise."""

    def __init__(self, kube, case):
        self.kube, self.case, self.namespace = kube, case, case["id"]
        self.nodes = [f"{case['id']}-{number}" for number in range(4)]
        self.fault = Fault(case, self.nodes[0])
        self.before = case["shape"].get("before")
        self.workloads = [f"app{number}" for number in range(case["shape"].get("workloads", 1))]
        self.replicas = case["shape"]["replicas"]
        self.began, self.moved = None, False

    def create(self, kind, name, **fields):
        self.kube.create({"kind": kind, "metadata": {"name": name, "namespace": self.namespace}, **fields})

    def prepare(self):
        kube = self.kube
        kube.create({"kind": "Namespace", "metadata": {"name": self.namespace, "annotations": build.STEER}})
        for name in self.nodes:
            node = nodes.new_node(
                name, labels={"case": self.namespace}, allocatable={nodes.GPU: "8"}, fault=faults.HEALTHY
            )
            del node["metadata"]["annotations"][faults.APPLIED]
            kube.create({"kind": "Node", **node})
            closed = bool(self.before) and name == self.fault.bad_node
            kube.patch("Node", name, {"spec": {"taints": [], "unschedulable": closed}})
        self.create("Secret", "settings")
        self.create("ConfigMap", "settings")
        if "persistentVolumeClaim" in str(self.case["pod"]):
            size, both = {"storage": "1Gi"}, {"accessModes": ["ReadWriteMany"], "storageClassName": ""}
            volume = {"capacity": size, "csi": {"driver": "disk.csi.example", "volumeHandle": self.namespace}}
            volume["claimRef"] = {"namespace": self.namespace, "name": "data"}
            kube.create(
                {"kind": "PersistentVolume", "metadata": {"name": self.namespace}, "spec": both | volume}
            )
            claim = {"volumeName": self.namespace, "resources": {"requests": size}}
            self.create("PersistentVolumeClaim", "data", spec=both | claim)

    def template(self, name):
        spread = {
            "maxSkew": 1,
            "topologyKey": HOSTNAME,
            "whenUnsatisfiable": "DoNotSchedule",
            "labelSelector": {"matchLabels": {"app": name}},
        }
        return pod_template(
            self.case,
            name,
            nodeSelector={"case": self.namespace},
            affinity=prefers(HOSTNAME, self.fault.bad_node),
            topologySpreadConstraints=[spread] if self.replicas > 1 else [],
        )

    def deploy(self):
        for name in self.workloads:
            template = self.template(name)
            if self.before == "older-revision":
                template["spec"]["containers"][0]["image"] = "registry.example/shop/app:1"
            spec = build.deployment(name, self.replicas)["spec"] | {"template": template}
            self.create(self.case["shape"]["controller"], name, spec=spec)

    def begin(self):
        self.fault.active, self.began = True, time.monotonic()
        if self.before == "same-revision":
            self.kube.delete("Pod", namespace=self.namespace)
        elif self.before:
            for name in self.workloads:
                self.kube.patch(
                    "Deployment", name, {"spec": {"template": self.template(name)}}, self.namespace
                )
        else:
            self.deploy()

    def ready(self):
        """The pods that are Running and Ready off the bad node."""
        return [
            pod["metadata"]["name"]
            for pod in self.kube.pods(phase="Running", namespace=self.namespace)
            if pod["spec"]["nodeName"] != self.fault.bad_node
            and {"type": "Ready", "status": "True"}.items()
            <= next(c for c in pod["status"]["conditions"] if c["type"] == "Ready").items()
        ]

    def look(self, hit):
        if hit and not self.moved and len(self.ready()) == self.replicas * len(self.workloads):
            self.moved = True


@pytest.fixture(scope="module")
def batch():
    # No kubelet attaches volumes here, so the controller that waits for that would add events of its own.
    off = ["persistentvolume-attach-detach-controller"]
    with installed_lab(controllers_off=off) as lab, world_in(lab) as world:
        kube = world.kube
        # The cases share the operator, so they must not share the rate limit too.
        kube.create(build.policy(**POLICY, eviction={"maxPerMinute": 600}))
        kube.create({"kind": "RuntimeClass", "metadata": {"name": "special"}, "handler": "special"})
        runs = {case["id"]: Run(kube, case) for case in CASES}
        for run in runs.values():
            run.prepare()
        world.operator()
        served = {node: run.fault for run in runs.values() for node in run.nodes}
        with ScriptedKubelets(lab.kubeconfig, served) as kubelets:
            statuses = play(world, list(runs.values()), kubelets)
        told = told_at_fault(kube)
        explained = world.cli("explain", "deploy/app0", "-n", "nfs-path-missing").stdout
    return SimpleNamespace(runs=runs, kubelets=kubelets, statuses=statuses, told=told, explained=explained)


def told_at_fault(kube):
    return [event["metadata"]["namespace"] for event in kube.events("WorkloadAtFault", "")]


def play(world, runs, kubelets):
    """Runs all cases to their end. Returns what `sidestep status` printed half-way and at the end."""
    earlier = [run for run in runs if run.before]
    for run in earlier:
        run.deploy()
    for run in earlier:
        eventually(lambda run=run: len(run.ready()) == run.replicas)
        world.kube.patch("Node", run.fault.bad_node, {"spec": {"unschedulable": False}})
    time.sleep(HEALTHY_FOR)
    for run in runs:
        run.begin()
        time.sleep(0.2)
    statuses, moving = [], [run for run in runs if run.case["expect"] == "moves"]

    def all_moved():
        for run in moving:
            run.look(kubelets.hit[run.namespace])
        return all(run.moved for run in moving)

    def trials_decided():
        tried = {
            case["id"] for case in CASES if case["where"] == "everywhere" and kubelets.evicted[case["id"]]
        }
        return tried <= set(told_at_fault(world.kube))

    for share in (0.5, 1):
        while time.monotonic() < runs[-1].began + share * WATCHED_FOR:
            all_moved()
            time.sleep(1)
        status = world.cli("status", "-A")
        assert status.returncode == 0, status.stderr
        statuses += [*status.stdout.splitlines(), *status.stderr.splitlines()]
    # How soon they move, and trials end, is tested on a simulated clock. Here a busy machine may take longer.
    with contextlib.suppress(AssertionError):
        eventually(lambda: all_moved() and trials_decided(), WATCHED_FOR)
    return statuses


@pytest.mark.parametrize("case", CASES, ids=case_id)
def test_start_failure(batch, case):
    run, evicted = batch.runs[case["id"]], batch.kubelets.evicted[case["id"]]
    assert batch.kubelets.hit[case["id"]], "the fault hit no pod"
    assert evicted <= batch.kubelets.hit[case["id"]], "a healthy pod was evicted"
    if case["expect"] == "moves":
        assert run.moved
    else:
        assert len(evicted) <= evictions_allowed(case)
        blamed = [
            line for line in batch.statuses if "suspect" in line.lower() or "quarantined" in line.lower()
        ]
        assert not [line for line in blamed if any(node in line for node in run.nodes)]


def test_an_owner_whose_pod_was_moved_in_vain_is_told_once(batch):
    everywhere = {case["id"] for case in CASES if case["where"] == "everywhere"}
    assert len(batch.told) == len(set(batch.told))
    assert {name for name in everywhere if batch.kubelets.evicted[name]} <= set(batch.told) <= everywhere
    assert "The fault is the workload's own" in batch.explained
