"""Nodes with known faults around the real Monitor, and a clock to move: for decisions, with no cluster."""

import hashlib
import itertools
import json
from typing import NamedTuple

from msgspec.structs import replace

from sidestep.model.base.quantity import ONE
from sidestep.model.cluster.node import Node
from sidestep.model.crds.nodehealth import BUILT_IN, Reason, Result, dump_node_health, parse_node_health
from sidestep.model.crds.policy import parse_policy
from sidestep.model.pods.containers import Trouble
from sidestep.model.pods.pod import Pod
from sidestep.model.store.store import Store
from sidestep.nodehealth.core.check_pods import read_message, summary
from sidestep.nodehealth.core.monitor import Monitor
from sidestep.nodehealth.core.observer import PodObserver
from sidestep.nodehealth.core.probes import Outcome
from sidestep.nodehealth.verdict.quarantine import quarantined_nodes

START = 1_800_000_000.0
GPU = "nvidia.com/gpu"
GPU_PROBE = f"resource:{GPU}"
ZONE = "topology.kubernetes.io/zone"
PASSED = Outcome(Result.PASSED, Reason.PROBE_PASSED)
FAILED = Outcome(Result.FAILED, "FailedCreatePodSandBox", "no IP")
NO_ROOM = Outcome(Result.INCONCLUSIVE, Reason.PROBE_UNSCHEDULABLE, "no room")
REFUSED = Outcome(Result.INCONCLUSIVE, Reason.PROBE_REFUSED, "forbidden")
TIMED_OUT = Outcome(Result.FAILED, Reason.PROBE_TIMED_OUT, "its sandbox was not up")
CHECK_FAILS = {"result": "Failed", "message": "no answer"}


class Slow(NamedTuple):
    """The answer of a node whose sandboxes take this long, with no error."""

    seconds: float


class Fleet:
    """`answers[node, probe]` is what a probe meets there, or a list of such in turn; by default it passes."""

    def __init__(self, nodes=6, zones=1, **policy):
        self.now = START
        self.store = Store()
        self.answers = {}
        # Every probe that has ended, as (request, result, time).
        self.probes = []
        # The same for check pods, which `probes` leaves out.
        self.check_pods = []
        self.check_seconds = 2.0
        self.gangs = []
        self.owners_of = lambda pod: ()
        self._running = []
        self._serial = itertools.count(1)
        self.policy(**policy)
        self.monitor = None
        for number in range(nodes):
            self.node(f"n{number}", zone=f"z{number % zones}")
        self.restart()
        self.store.nodes.listen(lambda old, new: new and self.monitor.node_changed(old, new, self.now))
        self.store.node_health.listen(lambda old, new: self.monitor.record_changed(old, new, self.now))
        self.store.pods.listen(lambda old, new: self.pods.pod_changed(old, new, self.now))

    def uid(self):
        return hashlib.md5(str(next(self._serial)).encode()).hexdigest()

    def restart(self):
        """A new leader takes over."""
        self._running = []
        self.monitor = Monitor(self.store, self.now, lambda pod: self.owners_of(pod))
        self.pods = PodObserver(self.store, self.monitor)
        self.pods.replay(self.now)

    def policy(self, **spec):
        self.store.policies.put(
            parse_policy({"metadata": {"name": "default", "uid": "policy"}, "spec": spec})
        )

    def node(self, name, zone="z0", **fields):
        labels = {"kubernetes.io/hostname": name, "kubernetes.io/os": "linux", ZONE: zone}
        allocatable = {"cpu": 64 * ONE, "pods": 110 * ONE, GPU: 4 * ONE}
        fresh = Node(name=name, uid=self.uid(), labels=labels, allocatable=allocatable)
        self.store.nodes.put(replace(self.store.nodes.named("", name) or fresh, **fields))

    def remove_node(self, name):
        self.store.nodes.remove(self.store.nodes.named("", name).uid)

    def set_spec(self, name, **spec):
        """An admin edits or creates a NodeHealth."""
        record = self.store.node_health.named("", name)
        record = record or parse_node_health({"metadata": {"name": name, "uid": self.uid()}})
        self.store.node_health.put(replace(record, spec=replace(record.spec, **spec)))

    def pod(self, node, namespace="ns", **fields):
        uid, now = self.uid(), int(self.now)
        pod = Pod(
            uid=uid,
            name=uid[:8],
            namespace=namespace,
            node=node,
            created_at=now,
            bound_at=now,
            kubelet_reported=True,
        )
        self.store.pods.put(pod := replace(pod, **fields))
        return pod

    def reject(self, node, **fields):
        return self.pod(node, phase="Failed", reason="OutOfcpu", message="Pod was rejected: no", **fields)

    def start(self, node, namespace="ns", **fields):
        return self.pod(
            node,
            namespace,
            **{"phase": "Running", "started_at": int(self.now), "ready_since": int(self.now), **fields},
        )

    def finish(self, pod, code=0, reason="Error"):
        troubles = (Trouble(reason, "", code, int(self.now)),) if code else ()
        self.store.pods.put(replace(pod, phase="Failed" if code else "Succeeded", troubles=troubles))

    def break_node(self, name, probe=BUILT_IN):
        self.answers[name, probe] = FAILED

    def mend(self, name):
        self.answers = {key: answer for key, answer in self.answers.items() if key[0] != name}

    def answer(self, request):
        name = request.node.name
        if request.probe.runs:
            return self._check_pod(name, request.probe)
        answer = self.answers.get((name, request.probe.name)) or self.answers.get((name, BUILT_IN), PASSED)
        return (answer.pop(0) if answer else PASSED) if isinstance(answer, list) else answer

    def _check_pod(self, node, probe):
        """`answers[node, "check:dns"]` is that check's entry in the message, or a function that gives it."""
        whole = self.answers.get((node, probe.pod_kind)) or self.answers.get((node, BUILT_IN))
        if isinstance(whole, Outcome):
            return whole
        message = {}
        for name, part in probe.parts().items():
            entry = self.answers.get((node, part.name), {"result": "Passed"})
            message[name] = entry() if callable(entry) else entry
        if message.get("containers") == CHECK_FAILS:
            return summary({"containers": Outcome(Result.FAILED, Reason.CONTAINERS_FAIL, "StartError")})
        return read_message(probe, json.dumps(message))

    def fail_checks(self, node, *checks, entry=CHECK_FAILS):
        self.answers.update({(node, f"check:{check}"): entry for check in checks})

    def crash(self, node, namespace="ns", **fields):
        self.finish(self.start(node, namespace, **fields), 1)

    def _begin(self, request):
        """Returns the request with its outcome, and when that is due."""
        if request.probe.runs:
            return request, self.answer(request), self.now + self.check_seconds
        if not isinstance(answer := self.answer(request), Slow):
            return request, answer, self.now
        limit = max(request.probe.timeout(self.store.defaults), request.patience)
        return (
            request,
            PASSED if answer.seconds <= limit else TIMED_OUT,
            self.now + min(answer.seconds, limit),
        )

    def step(self, seconds=0.1):
        """Each probe meets what its node is like when it begins, and takes one step unless that is Slow."""
        self.now += seconds
        ended = [(request, outcome) for request, outcome, at in self._running if at <= self.now]
        self._running = [entry for entry in self._running if entry[2] > self.now]
        for request, outcome in ended:
            (self.check_pods if request.probe.runs else self.probes).append(
                (request, outcome.result, self.now)
            )
            self.monitor.probe_ended(request, outcome, self.now)
        self.pods.tick(self.now)
        for name in list(self.monitor.cases):  # The write of an earlier status may end at any moment.
            self.monitor.forget_if_idle(name, self.now)
        step = self.monitor.step(self.now)
        self.gangs += step.gangs
        self._running += map(self._begin, step.probes)
        for case, _ in step.changes:
            stored = self.store.node_health.named("", case.name)
            if stored or case.worth_storing:
                spec = replace(case.spec, override=None, until=0.0) if case.stale_override else case.spec
                body = dump_node_health(case.name, spec, case.status)
                body["metadata"]["uid"] = stored.uid if stored else self.uid()
                self.store.node_health.put(parse_node_health(body))
            self.monitor.forget_if_idle(case.name, self.now)
        return step

    def run(self, seconds):
        end = self.now + seconds
        while self.now < end:
            until = min([end, *(at for _, _, at in self._running)])
            self.step(min(max(until - self.now, 0.1), 1 + seconds / 500))

    def status(self, name):
        record = self.store.node_health.named("", name)
        return record and record.status

    @property
    def quarantined(self):
        return sorted(quarantined_nodes(self.store, self.now))

    def probed(self, name):
        """The times at which the node's own probes ended, counted from the start."""
        return [round(at - START) for r, _, at in self.probes if r.node.name == name and not r.control]
