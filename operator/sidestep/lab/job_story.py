"""The scenario of `sidestep demo`: one-pod Jobs on a cluster with one bad node, which is then repaired."""

import time
from collections import Counter
from collections.abc import Iterator, Mapping

from sidestep.kube.resources import NAMESPACES, NODE_HEALTHS, PODS
from sidestep.lab.cluster import Lab
from sidestep.lab.nodes import GPU
from sidestep.lab.story import BAD_NODE, Scene, deployment
from sidestep.model.base import names
from sidestep.model.crds.nodehealth import State, Status, parse_node_health

NEVER_STARTS = ("reject", "runtime")
FAULTS = (*NEVER_STARTS, "dns", "network", "disk", "gpu-compute")
JOBS = 30
JOBS_PER_SECOND = 2
JOBS_AFTER_REPAIR = 4
_PATIENCE = 30.0


class JobStream:
    """Jobs that have one pod and no retry, in a namespace of their own. Those that start keep running."""

    def __init__(
        self,
        lab: Lab,
        namespace: str,
        count: int,
        *,
        opted_in: bool,
        gpus: int = 0,
        node_selector: Mapping[str, str] | None = None,
    ) -> None:
        self._gpus = gpus
        self._node_selector = node_selector
        self._lab = lab
        self._namespace = namespace
        self._count = count
        self._created = 0
        self._jobs = f"/apis/batch/v1/namespaces/{namespace}/jobs"
        annotations = {names.STEERING: "enforce"} if opted_in else {}
        lab.api.create(NAMESPACES, {"metadata": {"name": namespace, "annotations": annotations}})
        account = f"/api/v1/namespaces/{namespace}/serviceaccounts/default"
        lab.processes.wait_for(lambda: lab.api.answers(account), "the namespace")

    def submit(self) -> None:
        """Create all the Jobs at once, and wait until each has its pod."""
        while self._created < self._count:
            self._create()
        api, pods = self._lab.api, PODS.path(self._namespace)
        self._lab.processes.wait_for(
            lambda: len(api.request("GET", pods)["items"]) >= self._count, "the pods"
        )

    def play(self) -> Iterator[Scene]:
        """Create the remaining Jobs at a steady rate, and yield counts until every pod runs or has failed."""
        started, scene = time.monotonic(), Scene()
        limit = self._count / JOBS_PER_SECOND + _PATIENCE
        while scene.total_running + scene.total_failed < self._count and scene.seconds < limit:
            if self._created < self._count:
                self._create()
            time.sleep(1 / JOBS_PER_SECOND)
            scene = Scene(time.monotonic() - started, self._by_node("Running"), self._by_node("Failed"))
            yield scene

    def remove(self) -> None:
        """Delete the Jobs and their pods, so that the next run finds empty nodes and no evidence."""
        api, pods = self._lab.api, PODS.path(self._namespace)
        api.request("DELETE", self._jobs, {"propagationPolicy": "Background"})
        api.request("DELETE", pods, {"gracePeriodSeconds": 0})
        self._lab.processes.wait_for(lambda: not api.request("GET", pods)["items"], "the first Jobs to go")

    def _create(self) -> None:
        name = f"job-{self._created}"
        self._created += 1
        template = deployment(self._namespace, {}, name=name)["spec"]["template"]
        template["spec"] |= {"restartPolicy": "Never", "nodeSelector": self._node_selector}
        if self._gpus:
            template["spec"]["containers"][0]["resources"]["limits"] = {GPU: str(self._gpus)}
        job = {"metadata": {"name": name}, "spec": {"backoffLimit": 0, "template": template}}
        self._lab.api.request("POST", self._jobs, job)

    def _by_node(self, phase: str) -> Counter[str]:
        """Count the pods in this phase by node, apart from those that were replaced for free."""
        path = f"{PODS.path(self._namespace)}?fieldSelector=status.phase={phase}"
        pods = self._lab.api.request("GET", path)["items"]
        counted = (pod for pod in pods if names.FREE_RETRY not in pod["metadata"].get("annotations", ()))
        return Counter(pod["spec"]["nodeName"] for pod in counted)

    def free_retries(self) -> int:
        """Return the number of failed pods that their Jobs were not charged for."""
        pods = self._lab.api.request("GET", PODS.path(self._namespace))["items"]
        return sum(names.FREE_RETRY in pod["metadata"].get("annotations", ()) for pod in pods)


def await_state(lab: Lab, state: State, node: str = BAD_NODE) -> Status:
    """Wait until the node's NodeHealth is in this state, and return its status."""
    path = NODE_HEALTHS.path(name=node)

    def status() -> Status:
        return parse_node_health(lab.api.request("GET", path)).status

    lab.processes.wait_for(lambda: lab.api.answers(path) and status().state is state, f"{node} to be {state}")
    return status()


def repair(lab: Lab) -> float:
    """Mend and reboot the bad node. Return the seconds that Sidestep then took to release it."""
    lab.mend_node(BAD_NODE)
    lab.reboot_node(BAD_NODE)
    repaired = time.monotonic()
    await_state(lab, State.HEALTHY)
    return time.monotonic() - repaired
