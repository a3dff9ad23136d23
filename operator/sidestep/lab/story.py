"""The scenario of `sidestep demo --deployment`: one Deployment on a cluster with one bad node."""

import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from sidestep.kube.resources import DEPLOYMENTS, DETOURS, NAMESPACES, PODS, RETRY_LEDGERS, Resource
from sidestep.kube.webhooks import PROBE, PROBE_ANSWER, RETRY_PROBE, retry_probe
from sidestep.lab.cluster import Lab
from sidestep.model.base import names
from sidestep.model.base.record import Json
from sidestep.model.base.times import format_duration
from sidestep.model.crds.detour import parse_detour

NODES = tuple(f"node-{number}" for number in range(10))
BAD_NODE = "node-3"
REPLICAS = 30
_PATIENCE = {False: 12.0, True: 25.0}


@dataclass
class Scene:
    """The numbers of running and failed pods on each node, some seconds into a run."""

    seconds: float = 0.0
    running: Counter[str] = field(default_factory=Counter)
    failed: Counter[str] = field(default_factory=Counter)

    @property
    def total_running(self) -> int:
        return self.running.total()

    @property
    def total_failed(self) -> int:
        return self.failed.total()

    @property
    def recovered(self) -> bool:
        return self.total_running >= REPLICAS


def deployment(
    namespace: str, annotations: dict[str, str], replicas: int = REPLICAS, name: str = "web"
) -> Json:
    labels = {"app": name}
    container = {"name": "app", "image": "app:1", "resources": {"requests": {"cpu": "2", "memory": "8Gi"}}}
    template = {"metadata": {"labels": labels}, "spec": {"containers": [container]}}
    return {
        "metadata": {"name": name, "namespace": namespace, "annotations": annotations},
        "spec": {"replicas": replicas, "selector": {"matchLabels": labels}, "template": template},
    }


def set_stage(lab: Lab, fault: str = "reject", *, gpus: int = 0) -> None:
    """Add the demo's nodes, and break one."""
    for name in NODES:
        lab.add_node(name, gpus=gpus)
    lab.break_node(BAD_NODE, fault)


def await_webhook(lab: Lab) -> None:
    """Wait until the operator leads and the API server calls its webhooks, which takes a moment."""
    operator, probe = lab.operators[-1], deployment("default", {})["spec"]["template"]
    probe["metadata"]["name"] = "probe"
    probe["metadata"]["annotations"] = {PROBE: "asked"}

    def answers(resource: Resource, body: Json, key: str) -> bool:
        admitted = lab.api.request("POST", resource.path("default") + "?dryRun=All", body)
        return bool(admitted["metadata"]["annotations"][key] == PROBE_ANSWER)

    def called() -> bool:
        answered = answers(PODS, probe, PROBE) and answers(RETRY_LEDGERS, retry_probe(), RETRY_PROBE)
        return answered and "sidestep_leader 1" in operator.fetch("/metrics")[1]

    lab.processes.wait_for(called, "the webhook")


def remembered(lab: Lab) -> list[str]:
    """Return one line for each node that a Detour avoids."""
    detours = map(parse_detour, lab.api.request("GET", DETOURS.path())["items"])
    return [
        f"{detour.workload} avoids {r.name} for {format_duration(r.expires_at - r.since)}: {r.reason}"
        for detour in detours
        for r in detour.nodes
    ]


class Act:
    """One run of the Deployment, in a namespace of its own.

    The run without Sidestep ends by scaling to zero, so that the next one finds the nodes empty.
    """

    def __init__(self, lab: Lab, *, opted_in: bool) -> None:
        self._lab = lab
        self._opted_in = opted_in
        self._namespace = "with" if opted_in else "without"
        self._pods = PODS.path(self._namespace)

    def play(self) -> Iterator[Scene]:
        api, wait_for = self._lab.api, self._lab.processes.wait_for
        api.create(NAMESPACES, {"metadata": {"name": self._namespace}})
        wait_for(
            lambda: api.answers(f"/api/v1/namespaces/{self._namespace}/serviceaccounts/default"),
            "the namespace",
        )
        started = time.monotonic()
        api.create(
            DEPLOYMENTS, deployment(self._namespace, {names.STEERING: "enforce"} if self._opted_in else {})
        )
        scene = Scene()
        while not scene.recovered and scene.seconds < _PATIENCE[self._opted_in]:
            time.sleep(0.1 if self._opted_in else 0.4)
            running = self._by_node("status.phase=Running")
            scene = Scene(time.monotonic() - started, running, self._by_node("status.phase=Failed"))
            yield scene
        if not self._opted_in:
            api.request("PATCH", DEPLOYMENTS.path(self._namespace, "web"), {"spec": {"replicas": 0}})
            wait_for(lambda: not self._by_node("status.phase!=Failed"), "the first Deployment to go")

    def _by_node(self, selector: str) -> Counter[str]:
        pods = self._lab.api.request("GET", f"{self._pods}?fieldSelector={selector}")["items"]
        return Counter(pod["spec"].get("nodeName", "") for pod in pods)
