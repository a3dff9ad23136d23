"""What the webhook adds to creating a pod: with nothing to steer, and with 50 of 5,000 nodes quarantined."""

import asyncio
import base64
import random
import re
import statistics
import time
from collections import Counter

import msgspec

from benchmarks import bodies, seed
from benchmarks.rig import Row, rig
from sidestep.kube.owners import FRESH
from sidestep.kube.resources import MUTATING_WEBHOOKS, PODS
from sidestep.kube.webhooks import NAME_LABEL, STEER_PATH, definitions
from sidestep.lab.processes import free_port
from tests.support import build
from tests.support.kube import eventually
from tests.support.world import HOME, metric

PODS_EACH, NODES, QUARANTINED = 400, 5000, 50


def webhook_seconds(world, operator):
    """The time so far in Sidestep's handler, and in the API server's calls to it and to the baseline."""
    text = world.kube.text("/metrics")
    pattern = r'^apiserver_admission_webhook_admission_duration_seconds_sum\{name="%s\..* (\S+)$'
    called = (sum(map(float, re.findall(pattern % name, text, re.M))) for name in ("steer", "same"))
    return metric(operator, "sidestep_webhook_duration_seconds_sum", webhook="steer"), *called


def new_pod(number, namespace, owner, way):
    body = bodies.pod(number, namespace)
    meta = body["metadata"]
    meta.update(name=f"{meta['name']}-{way}", ownerReferences=[owner], labels={**meta["labels"], "way": way})
    return body


def start_canned_webhook(world, owner):
    """Has a webhook that decides nothing patch the pods of HOME."""
    kube, processes, port = world.kube, world.lab.processes, free_port()

    def dry_run(namespace, way):
        return kube.call(
            "POST", PODS.path(namespace), new_pod(PODS_EACH, namespace, owner, way), dryRun="All"
        )

    pod = dry_run(kube.namespace, "ours")
    affinity = {"op": "add", "path": "/spec/affinity", "value": pod["spec"]["affinity"]}
    annotations = {"op": "add", "path": "/metadata/annotations", "value": pod["metadata"]["annotations"]}
    (processes.folder / "patch.json").write_bytes(msgspec.json.encode([affinity, annotations]))
    world.python("canned", "benchmarks.canned", processes.folder, port)
    bundle = base64.b64encode(world.lab.plane.certificate.read_bytes()).decode()
    hook = {
        **definitions(HOME)[MUTATING_WEBHOOKS][STEER_PATH],
        "name": "same.example.com",
        "namespaceSelector": {"matchLabels": {NAME_LABEL: HOME}},
        "objectSelector": {"matchLabels": {"way": "same"}},
        "clientConfig": {"url": f"https://127.0.0.1:{port}/", "caBundle": bundle},
    }
    kube.create({"kind": "MutatingWebhookConfiguration", "metadata": {"name": "canned"}, "webhooks": [hook]})
    eventually(lambda: "affinity" in dry_run(HOME, "same")["spec"])


def measure(world, operator, title, owner, numbers, *, steered):
    # Sidestep's webhook sees neither kube-system nor HOME, so all can take turns under the same conditions.
    namespaces = {"ours": world.kube.namespace, "none": "kube-system"}
    if steered:
        start_canned_webhook(world, owner)
        namespaces["same"] = HOME
    times = {way: [] for way in namespaces}

    async def create(client):
        for number in numbers:
            # What follows a steered pod still has the watchers' work on it, so the order changes.
            for way in random.Random(number).sample(list(namespaces), len(namespaces)):
                body = new_pod(number, namespaces[way], owner, way)
                started = time.perf_counter()
                pod = await client.create(PODS, body)
                times[way].append(time.perf_counter() - started)
                assert ("affinity" in pod["spec"]) == (steered and way != "none")
                await asyncio.sleep(0.01)  # Lets the watchers finish with it.

    before, started = len(world.calls()), time.monotonic()
    spent = webhook_seconds(world, operator)
    world.run(create)
    own, called, canned = (
        (now - then) / PODS_EACH * 1000
        for now, then in zip(webhook_seconds(world, operator), spent, strict=True)
    )
    refreshes = 1 + int((time.monotonic() - started) / FRESH)
    # Writes are the leader's reports, such as a quarantine's count of steered pods. No review waits for them.
    made = world.calls()[before:]
    calls = [call for call in made if call[0] in ("get", "list")]
    writes = len(made) - len(calls)
    assert metric(operator, "sidestep_webhook_requests_total", webhook="steer") >= numbers.stop
    median = {way: statistics.median(taken) * 1000 for way, taken in times.items()}
    baseline, name, most = (
        (median["same"], "a webhook that decides nothing, with the same patch", 1.1)
        if steered
        else (median["none"], "no webhook", 1.4)
    )
    shown = {way: f"{taken:.2f} ms ({taken / baseline:.2f}x)" for way, taken in median.items()}
    met = median["ours"] <= most * baseline
    yield Row(title, shown["ours"], f"{name}: {baseline:.2f} ms", f"at most {most}x", met)
    if steered:
        yield Row("  no webhook", "", shown["none"])
    yield Row(
        "  mean time of the call, and in Sidestep's handler",
        f"{called:.2f} ms, {own:.2f} ms",
        f"the call to that webhook: {canned:.2f} ms" if steered else "",
    )
    # The owner is read once, and again whenever its cached copy is older than FRESH.
    allowed = refreshes if steered else 1
    met = len(calls) <= allowed and set(calls) <= {("get", "replicasets")}
    reads = ", ".join(f"{count} {verb} {what}" for (verb, what), count in Counter(calls).items()) or "0"
    yield Row(
        f"  API reads for {PODS_EACH} pods",
        reads,
        f"background writes: {writes}",
        f"{allowed}, to cache the owner",
        met,
    )


def run():
    with rig(api_flags=seed.UNTAINTED) as world:
        kube = world.kube
        kube.namespace = world.add_namespace(build.STEER)
        meta = kube.create(build.deployment("web", 0, kind="ReplicaSet"))["metadata"]
        owner = {
            "apiVersion": "apps/v1",
            "kind": "ReplicaSet",
            "name": "web",
            "uid": meta["uid"],
            "controller": True,
        }
        world.halt("kube-controller-manager", "kube-scheduler", "kubelets")
        seed.add_nodes(world, range(NODES))
        # No check pod could run, and their reads would be taken for the webhook's.
        world.set_policy(nodeHealth={"sweepEvery": "0s", "probeNewNodes": False})
        operator = world.operator()
        eventually(lambda: kube.get("ClusterCapacity", "cluster"))
        title = "Pod creation with nothing to steer, median"
        yield from measure(world, operator, title, owner, range(PODS_EACH), steered=False)
        world.quarantine(*(f"n{seed.FIRST_NODE + number}" for number in range(QUARANTINED)))
        eventually(lambda: all("status" in record for record in kube.list("NodeHealth")))
        before = None
        while before != (before := world.writes()):  # Until their events and history have been written.
            time.sleep(5)
        title = f"Pod creation with {QUARANTINED} of {NODES:,} nodes quarantined"
        yield from measure(world, operator, title, owner, range(PODS_EACH, 2 * PODS_EACH), steered=True)
