"""The last part of `sidestep demo`: two nodes join with the start-up taint, and one has no DNS."""

import time
from collections import Counter
from typing import NamedTuple

from sidestep.kube.resources import NODES, PODS
from sidestep.lab.cluster import Lab
from sidestep.lab.job_story import JobStream, await_state
from sidestep.lab.story import Scene
from sidestep.model.base import names
from sidestep.model.crds.nodehealth import State

GOOD_NODE, BAD_NODE = "new-0", "new-1"
JOBS = 6
_NAMESPACE = "new-nodes"
_LABELS = {"lab.sidestep.dev/new": "true"}


class Outcome(NamedTuple):
    # Why the bad node was quarantined, and how long after it had joined.
    reason: str
    seconds: float
    # The Jobs' pods that were bound to each node, whatever became of them.
    placed: Counter[str]
    scene: Scene


def play(lab: Lab) -> Outcome:
    """Add both nodes while Jobs wait for them. The Jobs have not opted in, since the taint needs no help."""
    jobs = JobStream(lab, _NAMESPACE, JOBS, opted_in=False, node_selector=_LABELS)
    jobs.submit()
    joined, taints = time.monotonic(), [{"key": names.UNPROVEN_TAINT, "effect": "NoSchedule"}]
    lab.add_node(BAD_NODE, labels=_LABELS, taints=taints, fault="dns")
    lab.add_node(GOOD_NODE, labels=_LABELS, taints=taints)
    status = await_state(lab, State.QUARANTINED, BAD_NODE)
    seconds = time.monotonic() - joined

    def swapped() -> bool:
        spec = lab.api.request("GET", NODES.path(name=BAD_NODE))["spec"]
        return all(taint["key"] != names.UNPROVEN_TAINT for taint in spec.get("taints", ()))

    # Until then, the start-up taint alone would explain why no pod has gone there.
    lab.processes.wait_for(swapped, f"{BAD_NODE} to lose the start-up taint")
    *_, scene = jobs.play()
    pods = lab.api.request("GET", PODS.path(_NAMESPACE))["items"]
    return Outcome(status.reason, seconds, Counter(pod["spec"].get("nodeName", "") for pod in pods), scene)
