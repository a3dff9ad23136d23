"""What a pod event costs, and how the webhook answers during 2,000 of them a second."""

import asyncio
import base64
import gc
import json
import ssl
import time
from concurrent.futures import ThreadPoolExecutor

import aiohttp

from benchmarks import bodies, sampling
from benchmarks.rig import Row, cpu_seconds, idle_share, percentile, rig
from sidestep.kube.resources import PODS
from sidestep.lab.processes import free_port
from sidestep.model.crds.detour import Detour, NodeRecord, detour_name, dump_detour
from sidestep.model.workloads.workload import group_ref
from tests.support import build
from tests.support.kube import Kube, eventually
from tests.support.world import HOME, metric, token_of

RATE, SECONDS, RECORDED = 2000, 10, 100
# At this rate each event is read alone.
SLOW = 80
# More pods stay after a replay than a recording ever has, so only its last event gives that count.
STAY = RECORDED + 1


def record(world, name, wanted, **spec):
    """Returns the events of the first pods of a Deployment that are `wanted`, from its start to its end."""
    kube, events, uids, gone = world.kube, [], {}, set()

    def on_event(kind, pod, at):
        uid = pod["metadata"]["uid"]
        events.append({"type": kind, "object": pod})
        if wanted(pod) and len(uids) < RECORDED:
            uids[uid] = True
        if kind == "DELETED":
            gone.add(uid)

    body = build.deployment(name, RECORDED, **spec)
    body["spec"]["template"]["spec"]["containers"] = bodies.pod(0, "")["spec"]["containers"]
    with world.watching(PODS, on_event, world.namespace):
        kube.create(body)
        eventually(lambda: len(uids) == RECORDED)
        kube.patch("Deployment", name, {"spec": {"replicas": 0}})
        eventually(lambda: all(map(failed, kube.pods(name))))
        kube.call("DELETE", PODS.path(world.namespace))
        eventually(lambda: gone.issuperset(uids))
    return [event for event in events if event["object"]["metadata"]["uid"] in uids]


def failed(pod):
    return pod["status"]["phase"] == "Failed"


def recordings(world):
    """Returns the events to replay, by name. The failures are an opted-in workload's, on one node."""
    routine = record(world, "routine", lambda pod: pod["status"]["phase"] == "Running")
    gated = record(world, "gated", lambda pod: True, schedulingGates=[{"name": "example.com/queue"}])
    world.lab.break_node("n0", "reject")
    rejected = [e for e in record(world, "failed", failed, annotations=build.STEER) if failed(e["object"])]
    # Each life is spread evenly over the replay, so that every moment has the same share of failures.
    placed = [(n / len(part), event) for part in (routine, rejected) for n, event in enumerate(part)]
    mixed = [event for _, event in sorted(placed, key=lambda pair: pair[0])]
    return {"routine": routine, "gated": gated, "failed": rejected, "mixed": mixed}


def add_detour(world, node):
    now, workload = time.time(), group_ref("other")
    avoided = NodeRecord(
        name=node,
        node_uid=world.kube.get("Node", node)["metadata"]["uid"],
        reason="OutOfcpu",
        since=now,
        last_failure_at=now,
        expires_at=now + 3600,
    )
    place = {"namespace": world.namespace, "name": detour_name(workload)}
    world.kube.create(dump_detour(Detour(**place, workload=workload, mode="Enforce", nodes=(avoided,))))


def review_times(world, namespace, going):
    """Calls the steering webhook as the API server does, for as long as `going()`. Returns milliseconds."""
    target = world.kube.get("MutatingWebhookConfiguration", "sidestep")["webhooks"][0]["clientConfig"]
    tls = ssl.create_default_context(cadata=base64.b64decode(target["caBundle"]).decode())
    request = {"uid": "1", "operation": "CREATE", "namespace": namespace, "kind": {"kind": "Pod"}}
    # Sidestep stops steering where the pods that it has patched never appear, unless they are dry runs.
    review = json.dumps({"request": {**request, "dryRun": True, "object": bodies.pod(0, namespace)}})

    async def call():
        times = []
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(ssl=tls)) as session:
            while going():
                started = time.perf_counter()
                async with session.post(target["url"], data=review) as response:
                    answer = await response.read()
                times.append((time.perf_counter() - started) * 1000)
                assert b'"patch"' in answer, answer
                await asyncio.sleep(0.005)
        return times[1:]  # The first one connects.

    gc.collect()
    return asyncio.run(call())


def create_pods(world, namespace, going):
    """Creates pods as dry runs, for as long as `going()`. Returns whether each was steered."""
    steered = []
    while going():
        pod = world.kube.call("POST", PODS.path(namespace), bodies.pod(len(steered), namespace), dryRun="All")
        steered.append("affinity" in pod["spec"])
        time.sleep(0.01)
    return steered


def run():
    with rig() as world, ThreadPoolExecutor(1) as pool:
        lab, processes = world.lab, world.lab.processes
        world.nodes(10)
        recorded, sizes = recordings(world), {}
        for name, events in recorded.items():
            text = "".join(json.dumps(event, separators=(",", ":")) + "\n" for event in events)
            (processes.folder / name).write_text(text)
            sizes[name] = len(text) / len(events) / 1000
        steered, port = world.add_namespace(build.STEER), free_port()
        world.quarantine("n0")
        world.halt("kube-controller-manager", "kube-scheduler", "kubelets")
        world.python("replay", "benchmarks.replay", processes.folder, lab.plane.port, port)
        processes.wait_for(lambda: "Running on" in processes.log("replay").read_text(), "the proxy", "replay")
        kubeconfig = lab.plane.write_kubeconfig("replayed", token_of(world.kube, "sidestep", HOME), port)
        operator = world.operator("--watch-timeout=1h", kubeconfig=kubeconfig)
        pid = operator.process.pid

        def send(name, rate):
            rounds = max(1, rate * SECONDS // len(recorded[name]))
            sent = Kube(kubeconfig).call("GET", "/replay", name=name, rate=rate, rounds=rounds, staying=STAY)
            return sent["events"], time.monotonic() - sent["seconds"]

        def play(name, meanwhile=lambda going: None, rate=RATE):
            """Returns the number of events, how many the operator took a second, and what `meanwhile` gave.

            That runs only while events are sent: polling the metrics afterwards would delay its calls.
            """
            held = metric(operator, "sidestep_store_objects", resource="pods")
            sending = pool.submit(send, name, rate)
            result = meanwhile(lambda: not sending.done())
            events, started = sending.result()
            eventually(lambda: metric(operator, "sidestep_store_objects", resource="pods") == held + STAY)
            return events, events / (time.monotonic() - started), result

        plain = world.python("plain", "benchmarks.plain", "watch", kubeconfig)
        processes.wait_for(lambda: "watching" in processes.log("plain").read_text(), "the watch", "plain")

        def cost(name, title, target=None, rate=RATE):
            idle = idle_share(pid, 2)
            before = cpu_seconds(pid), cpu_seconds(plain.pid)
            events, held_rate, _ = play(name, rate=rate)
            ours = ((cpu_seconds(pid) - before[0]) / events - idle / held_rate) * 1e6
            theirs = (cpu_seconds(plain.pid) - before[1]) / events * 1e6
            return Row(
                f"{title}, {sizes[name]:.1f} kB",
                f"{ours:.0f} us ({ours / theirs:.2f}x)",
                f"a plain watch: {theirs:.0f} us",
                *((f"at most {target}x", ours <= target * theirs) if target else ()),
            )

        yield cost("routine", "CPU for a routine pod event", 1.5)
        yield cost("gated", "  of a gated pod during a quarantine", 4)
        yield cost("failed", "  of a failed pod", 4)
        yield cost("routine", f"  routine, at only {SLOW} a second", rate=SLOW)
        yield cost("failed", f"  failed, at only {SLOW} a second", rate=SLOW)
        # The rest runs as in a storm, with another workload of the namespace avoiding a node.
        add_detour(world, "n1")
        eventually(lambda: metric(operator, "sidestep_store_objects", resource="detours"))
        yield cost("routine", "  routine, beside another workload's Detour", 1.5)
        processes.kill("plain")
        # Sampling slows the operator, so it has replays of its own.
        for name in ("routine", "failed"):
            title = f"  where the time of {name} pods' events goes"
            yield from play(name, lambda _, title=title: sampling.shares(title, pid, SECONDS))[2]

        until = time.monotonic() + SECONDS
        quiet = percentile(review_times(world, steered, lambda: time.monotonic() < until), 0.99)
        for name, title, target in (
            ("routine", "Webhook p99", 2),
            ("mixed", f"  with {len(recorded['failed']) / len(recorded['mixed']):.0%} failures", 2),
            ("failed", "  with failures only", None),
        ):
            _, rate, times = play(name, lambda going: review_times(world, steered, going))
            busy = percentile(times, 0.99)
            met = target and busy <= target * quiet and rate >= 0.95 * RATE
            yield Row(
                f"{title}, at {rate:,.0f} pod events a second",
                f"{busy:.2f} ms ({busy / quiet:.2f}x)",
                f"quiet: {quiet:.2f} ms",
                *((f"at most {target}x, at {RATE:,}", met) if target else ()),
            )

        before = world.failed_open()
        _, rate, patched = play("mixed", lambda going: create_pods(world, steered, going))
        missed = max(world.failed_open() - before, patched.count(False))
        assert world.kube.list("Detour")
        title = f"  time-outs, creating {len(patched)} pods during the mix, at {rate:,.0f} a second"
        yield Row(title, str(missed), "", f"none, at {RATE:,}", not missed and rate >= 0.95 * RATE)
