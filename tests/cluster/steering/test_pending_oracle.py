"""In seeded random clusters, `explain` finds a node for a pod exactly when the real scheduler does.

Each pod is first made for a scheduler that does not exist, and explained. Then the real one gets its twin.
"""

import collections
import random

from sidestep.kube import sources
from sidestep.scheduling.causes import Cause
from sidestep.steering.commands.pending import diagnose_pods
from sidestep.steering.reader import WorkloadReader
from tests.cluster.steering.pending_cases import HOST, REQUIRED, ZONE, claim, container, volume
from tests.support import build
from tests.support.explaining import with_client
from tests.support.kube import eventually

SEEDS, PODS = range(3), 16
PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"
APPS = ("a", "b", "c")


def add_nodes(world, rng, pool):
    for number in range(rng.randint(3, 5)):
        name, effect = f"{pool}-{number}", rng.choice(["NoSchedule", "NoExecute", "PreferNoSchedule"])
        world.lab.add_node(
            name,
            zone=rng.choice([f"{pool}-x", f"{pool}-x", f"{pool}-y", f"{pool}-y", None]),
            labels={"pool": pool, "size": rng.choice(["1", "2", "3", None])},
            allocatable={"cpu": rng.choice(["1", "4", "4"]), "pods": rng.choice(["3", "20", "20"])},
            taints=[{"key": "team", "value": "ml", "effect": effect}] if rng.random() < 0.3 else [],
        )
        if rng.random() < 0.15:
            world.kube.patch("Node", name, {"spec": {"unschedulable": True}})


def selector(rng):
    some_apps = {"key": "app", "operator": rng.choice(["In", "NotIn"]), "values": rng.sample(APPS, 2)}
    one_app = {"matchLabels": {"app": rng.choice(APPS)}}
    return rng.choices([one_app, {"matchExpressions": [some_apps]}, {}, None], [8, 3, 1, 1])[0]


def by_version(rng, rule):
    return rule | ({"matchLabelKeys": ["version"]} if rule["labelSelector"] and rng.random() < 0.25 else {})


def term(rng, namespaces):
    team = {"matchLabels": {"oracle": namespaces[0]}}
    where = rng.choice(
        [{}, {}, {"namespaces": namespaces[:1]}, {"namespaceSelector": team}, {"namespaceSelector": {}}]
    )
    return by_version(rng, {"labelSelector": selector(rng), "topologyKey": rng.choice([HOST, ZONE]), **where})


def constraint(rng, key, app):
    rule = {
        "topologyKey": key,
        "labelSelector": rng.choice([{"matchLabels": {"app": app}}, selector(rng)]),
        "maxSkew": rng.choice([1, 1, 1, 2]),
        "whenUnsatisfiable": "DoNotSchedule",
        "minDomains": rng.choice([None, None, 3]),
        "nodeAffinityPolicy": rng.choice([None, None, "Ignore"]),
        "nodeTaintsPolicy": rng.choice([None, "Honor"]),
    }
    return by_version(rng, rule)


def random_pod(rng, name, pool, namespaces):
    def sometimes(chance, **fields):
        return fields if rng.random() < chance else {}

    def terms():
        return {REQUIRED: [term(rng, namespaces) for _ in range(rng.choice([1, 1, 1, 2]))]}

    app, cpu = rng.choice(APPS), {"requests": {"cpu": rng.choice(["100m", "100m", "100m", "1500m"])}}
    port = {"containerPort": 80, "hostPort": 80, "protocol": rng.choice(["TCP", "TCP", "UDP"])}
    port["hostIP"] = rng.choice(["", "", "127.0.0.1", "127.0.0.2"])
    size = {"key": "size", "operator": rng.choice(["In", "NotIn", "Gt", "Lt"]), "values": ["2"]}
    keys = rng.sample([HOST, ZONE], rng.choice([1, 1, 2]))
    init = container("init", resources=cpu, **sometimes(0.5, restartPolicy="Always"))
    body = build.pod(
        name,
        containers=[container(resources=cpu, **sometimes(0.35, ports=[port]))],
        nodeSelector={"pool": pool},
        affinity={
            **sometimes(0.2, nodeAffinity={REQUIRED: {"nodeSelectorTerms": [{"matchExpressions": [size]}]}}),
            **sometimes(0.25, podAffinity=terms()),
            **sometimes(0.25, podAntiAffinity=terms()),
        },
        **sometimes(0.15, initContainers=[init]),
        **sometimes(0.4, tolerations=[{"key": rng.choice(["team", ""]), "operator": "Exists"}]),
        **sometimes(0.4, topologySpreadConstraints=[constraint(rng, key, app) for key in keys]),
        **sometimes(0.15, volumes=[{"name": "v", "persistentVolumeClaim": {"claimName": pool}}]),
    )
    namespace = namespaces[0] if "volumes" in body["spec"] else rng.choice(namespaces)
    body["metadata"].update(namespace=namespace, labels={"app": app, "version": rng.choice("12")})
    return body


def node_given(kube, body):
    """Creates the pod, and returns its node once the API server's cache has it, or else deletes it."""
    name, namespace = body["metadata"]["name"], body["metadata"]["namespace"]
    kube.create(body)

    def answered():
        pods = kube.list("Pod", namespace, fieldSelector=f"metadata.name={name}", resourceVersion="0")
        return next(
            (p for p in pods if p["spec"].get("nodeName") or "Unschedulable" in str(p["status"])), None
        )

    if not (node := eventually(answered)["spec"].get("nodeName")):
        kube.delete("Pod", name, namespace)
    return node


def preferring(body, ruled_out, open_nodes):
    """The pod, with a wish for the nodes that are said to be ruled out, and an order among the others."""
    weights = dict.fromkeys(ruled_out, 100) | {node: 1 + 5 * n for n, node in enumerate(open_nodes)}
    wishes = [
        {
            "weight": weight,
            "preference": {"matchExpressions": [{"key": HOST, "operator": "In", "values": [node]}]},
        }
        for node, weight in weights.items()
    ]
    body["spec"]["affinity"].setdefault("nodeAffinity", {})[PREFERRED] = wishes
    return body


def build_cluster(world, rng, pool):
    """Adds a pool of nodes and a claim of that name, and returns once the scheduler has seen them."""
    kube, disk = world.kube, f"{world.namespace}-{pool}"
    kube.create(volume(disk, ZONE, f"{pool}-x"))
    # A claim whose volume the controller has not seen yet is tried again only at its next resync.
    eventually(lambda: kube.get("PersistentVolume", disk)["status"]["phase"] == "Available", 180)
    kube.create(claim(volumeName=disk, storageClassName="") | {"metadata": {"name": pool}})
    eventually(lambda: kube.get("PersistentVolumeClaim", pool)["status"]["phase"] == "Bound")
    add_nodes(world, rng, pool)
    # Node events arrive in order, so the scheduler has seen them all once it uses the last.
    world.lab.add_node(f"{pool}-last", zone=f"{pool}-x", labels={"last": pool})
    mount = [{"name": "v", "persistentVolumeClaim": {"claimName": pool}}]
    kube.create(build.pod(pool, nodeSelector={"last": pool}, volumes=mount))
    eventually(lambda: kube.get("Pod", pool)["spec"].get("nodeName"))


def test_explain_finds_a_node_exactly_when_the_scheduler_does(world, kube):
    decisive, namespaces = collections.Counter(), [world.namespace, world.add_namespace()]
    kube.patch("Namespace", world.namespace, {"metadata": {"labels": {"oracle": world.namespace}}})

    async def diagnosis(client, body):
        name, namespace = f"held-{body['metadata']['name']}", body["metadata"]["namespace"]
        spec = {**body["spec"], "schedulerName": "nobody"}
        kube.create({**body, "metadata": {**body["metadata"], "name": name}, "spec": spec})
        reader = WorkloadReader(client, namespace)
        await reader.members()
        await reader.read(sources.NODES, *sources.STORAGE, namespace=namespace)
        found = await diagnose_pods(reader, [reader.store.pods.named(namespace, name)])
        kube.delete("Pod", name, namespace)
        return found[name]

    async def compare(client):
        for seed in SEEDS:
            rng, pool = random.Random(seed), f"pool-{seed}"
            build_cluster(world, rng, pool)
            for number in range(PODS):
                body = random_pod(rng, f"p{seed}-{number}", pool, namespaces)
                found = await diagnosis(client, body)
                open_nodes = found.having(Cause.OTHER)
                ruled_out = [m.node for m in found.misses if m.lacks and m.node.startswith(f"{pool}-")]
                node = node_given(kube, preferring(body, ruled_out, open_nodes))
                assert not found.unchecked
                assert node in open_nodes if node else not open_nodes, (seed, body, node, found)
                decisive[found.nearest.cause] += 1

    try:
        with_client(world.lab.kubeconfig, compare)
    finally:
        kube.delete("PersistentVolumeClaim")
        for seed in SEEDS:
            kube.delete("PersistentVolume", f"{world.namespace}-pool-{seed}")
    print(decisive)
    # Both answers are common, so neither passes by default.
    assert 5 < decisive[Cause.OTHER] < decisive.total() - 5
