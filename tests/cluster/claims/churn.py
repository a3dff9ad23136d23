"""Pods come and go on shared claims while an operator with a stale Store repairs them."""

import contextlib
import json
import random
import threading
from pathlib import Path

import pykube

from tests.support import build
from tests.support.dra import QUEUE, using
from tests.support.kube import Refused, eventually
from tests.support.world import metric

SEED = 7
STEPS = 60
CLAIMS = ("a", "b", "c", "d")
# Names are reused, so that a reservation's UID matters.
PODS = [f"p{number}" for number in range(8)]
LAGGING = (str(Path(__file__).with_name("lagging_operator.py")),)


class History:
    """Every version of the namespace's pods and claims. One etcd gives them all one order."""

    def __init__(self, world):
        self._events = []
        self._world = world
        for kind in ("Pod", "ResourceClaim"):
            path = world.kube.path(kind)
            version = world.kube.call("GET", path)["metadata"]["resourceVersion"]
            threading.Thread(target=self._follow, args=(path, version), daemon=True).start()

    def _follow(self, path, version):
        http = pykube.HTTPClient(pykube.KubeConfig.from_file(self._world.lab.kubeconfig))
        http.session.trust_env = False
        params = {"watch": "true", "resourceVersion": version, "timeoutSeconds": 300}
        with http.session.get(http.url + path, params=params, stream=True, timeout=300) as response:
            for line in response.iter_lines(chunk_size=None):
                self._events.append(event := json.loads(line))
                if event["object"]["metadata"].get("name") == "end":
                    return

    def states(self):
        """After each change, the pods and the claims by name. Ends with objects named `end` of both kinds."""
        eventually(lambda: sum(e["object"]["metadata"].get("name") == "end" for e in self._events) == 2)
        state = {"Pod": {}, "ResourceClaim": {}}
        for event in sorted(self._events, key=lambda e: int(e["object"]["metadata"]["resourceVersion"])):
            body = event["object"]
            state[body["kind"]][body["metadata"]["name"]] = body
            if event["type"] == "DELETED":
                del state[body["kind"]][body["metadata"]["name"]]
            yield state["Pod"], state["ResourceClaim"]


def violations(pods, claims):
    for name, pod in pods.items():
        if pod["spec"].get("nodeName") and pod["status"]["phase"] not in ("Succeeded", "Failed"):
            status = claims[pod["spec"]["resourceClaims"][0]["resourceClaimName"]]["status"]
            if pod["metadata"]["uid"] not in [entry["uid"] for entry in status.get("reservedFor", ())]:
                yield f"{name} is bound without a reservation"
    devices = [
        (result["pool"], result["device"])
        for claim in claims.values()
        if "allocation" in claim.get("status", {})
        for result in claim["status"]["allocation"]["devices"]["results"]
    ]
    if len(devices) != len(set(devices)):
        yield f"a device is allocated twice: {devices}"


def churn(dra):
    """Checks the invariants on every state that the cluster went through."""
    world, kube, rng = dra.world, dra.kube, random.Random(SEED)
    # One device fewer than claims, so that each freed one is wanted at once.
    dra.nodes(3)
    dra.policy(after="100ms", release_idle=True)
    dra.opt_in()
    history = History(world)
    for name in CLAIMS:
        dra.claim(name)
    # Claim a is kept by a foreign consumer, so the controller manager repairs nothing on it.
    pod = dra.run("first", "a")
    dra.reserve("a", *dra.status("a")["reservedFor"], QUEUE)
    operator = dra.operator(entry=LAGGING)
    dra.vanish(pod["metadata"]["name"])

    def abandoned(cause):
        return metric(operator, "sidestep_claim_repairs_abandoned_total", cause=cause)

    def step():
        name, claim, grace = rng.choice(PODS), rng.choice(("a", *CLAIMS)), rng.choice((0, 30))
        if kube.get("Pod", name):
            kube.delete("Pod", name, gracePeriodSeconds=grace)
        else:
            with contextlib.suppress(Refused):
                kube.create(build.pod(name, **using(claim)))
        return next(steps) >= STEPS and abandoned("conflict") and abandoned("overturned")

    # It goes on until the staleness has bitten in both ways.
    steps = iter(range(10_000))
    eventually(step, timeout=150)

    for name in PODS:
        kube.delete("Pod", name)
    eventually(lambda: not kube.list("Pod"))
    eventually(lambda: dra.holders("a") == ["batch"] and not any(map(dra.allocated, CLAIMS[1:])))
    kube.create(build.pod("end", schedulingGates=[{"name": "example.com/wait"}]))
    dra.claim("end")

    bound, reserved = set(), set()
    for pods, claims in history.states():
        assert not list(violations(pods, claims))
        bound |= {pod["metadata"]["uid"] for pod in pods.values() if pod["spec"].get("nodeName")}
        for claim in claims.values():
            reserved |= {entry["uid"] for entry in claim.get("status", {}).get("reservedFor", ())}
    repairs = metric(operator, "sidestep_claim_repairs_total", reason="StaleReservation")
    print(f"{len(bound)=} {repairs=} {abandoned('conflict')=} {abandoned('overturned')=}")
    assert len(bound) >= 5
    # No loop: a pod's reservation is removed once at most, by us or by the controller manager.
    assert 0 < repairs <= len(reserved)
