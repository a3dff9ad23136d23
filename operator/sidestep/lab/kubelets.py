"""Runs all of the lab's simulated kubelets in one process: `python -m sidestep.lab.kubelets KUBECONFIG`."""

import asyncio
import contextlib
import itertools
import secrets
import sys
from collections.abc import Callable

import aiohttp
import msgspec

from sidestep.kube.client import ApiError, Client, connect
from sidestep.kube.resources import EVENTS, NODES, PODS, Resource
from sidestep.lab import checks, faults, nodes, outcomes
from sidestep.model.base.names import JOB_FINALIZER
from sidestep.model.base.record import Json
from sidestep.model.base.times import format_time, parse_time

# A real kubelet tries a stuck pod again after 10 s or more.
_TRIES_EVERY = 5.0


class Kubelets:
    """Watches nodes and bound pods, and writes the status and events that each node's kubelet would."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._faults: dict[str, str] = {}
        self._checks: dict[str, checks.CheckSettings] = {}
        # By UID: the pods that their kubelet may still act on, and the outcome last reported for each.
        self._pods: dict[str, Json] = {}
        self._shown: dict[str, faults.Fault] = {}
        # The pods that a fault keeps crashing or unready, and that work again when it is gone.
        self._recovering: set[str] = set()
        # By UID: the timers of slow pulls, and None for those that are over.
        self._pulls: dict[str, asyncio.TimerHandle | None] = {}
        # By UID: the timers of check pods and of pods with `run-for`, and the exits that are now due.
        self._timers: dict[str, asyncio.TimerHandle] = {}
        self._exits: dict[str, faults.Fault] = {}
        # By UID: the timers of deadlines, and the tasks that report a failure again and again.
        self._deadlines: dict[str, asyncio.TimerHandle] = {}
        self._repeats: dict[str, asyncio.Task[None]] = {}
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._slots = asyncio.Semaphore(16)

    async def run(self) -> None:
        await asyncio.gather(
            self._follow(NODES, "", self._on_node), self._follow(PODS, "spec.nodeName!=", self._on_pod)
        )

    async def _follow(self, resource: Resource, fields: str, handle: Callable[[str, Json], None]) -> None:
        credentials = self._client.credentials
        params = {"watch": "true", "fieldSelector": fields}
        async with credentials.session() as session:
            while True:
                with contextlib.suppress(aiohttp.ClientError, msgspec.DecodeError):
                    url, forever = credentials.server + resource.path(), aiohttp.ClientTimeout()
                    async with session.get(
                        url, params=params, timeout=forever, read_bufsize=1 << 22
                    ) as response:
                        async for line in response.content:
                            event = msgspec.json.decode(line)
                            if event.get("type") in ("ADDED", "MODIFIED", "DELETED"):
                                handle(event["type"], event["object"])
                await asyncio.sleep(0.3)

    def _on_node(self, kind: str, node: Json) -> None:
        name, annotations = node["metadata"]["name"], node["metadata"].get("annotations") or {}
        if kind == "DELETED" or not nodes.is_simulated(node):
            self._faults.pop(name, None)
            self._checks.pop(name, None)
            return
        previous = self._faults.get(name), self._checks.get(name)
        settings = self._checks[name] = checks.settings_of(annotations)
        fault = self._faults[name] = annotations.get(faults.FAULT, faults.HEALTHY)
        seen = {faults.APPLIED: fault, faults.CHANGE_SEEN: annotations.get(faults.CHANGE)}
        if any(annotations.get(key) != value for key, value in seen.items()):
            self._tasks[name] = asyncio.create_task(self._acknowledge(name, seen))
        if (fault, settings) != previous:
            for uid, pod in self._pods.items():
                if pod["spec"]["nodeName"] == name:
                    self._wake(uid)

    async def _acknowledge(self, node: str, annotations: Json) -> None:
        with contextlib.suppress(ApiError):
            await self._client.patch(NODES, "", node, {"metadata": {"annotations": annotations}})

    def _on_pod(self, kind: str, pod: Json) -> None:
        meta = pod["metadata"]
        uid = meta["uid"]
        starts_or_stops = pod["status"]["phase"] == "Pending" or "deletionTimestamp" in meta
        if timer := self._deadlines.pop(uid, None):
            timer.cancel()
        if kind != "DELETED" and (left := self._seconds_left(pod)) is not None:
            self._deadlines[uid] = self._client.clock.call_later(max(left, 0) + 0.05, lambda: self._wake(uid))
        if kind != "DELETED" and (
            starts_or_stops or self._schedule_exit(pod) or self._follows_faults(pod) or uid in self._deadlines
        ):
            self._pods[uid] = pod
            self._wake(uid)
        else:
            self._pods.pop(uid, None)
            self._shown.pop(uid, None)
            self._exits.pop(uid, None)
            self._recovering.discard(uid)
            for timer in (self._timers.pop(uid, None), self._pulls.pop(uid, None)):
                if timer:
                    timer.cancel()

    def _seconds_left(self, pod: Json) -> float | None:
        """Return the time until an unfinished pod's deadline, if it has one."""
        seconds, status = pod["spec"].get("activeDeadlineSeconds"), pod["status"]
        if not (seconds and status.get("startTime")) or status["phase"] in ("Succeeded", "Failed"):
            return None
        return parse_time(status["startTime"]) + float(seconds) - self._client.clock.now()

    def _follows_faults(self, pod: Json) -> bool:
        """Check whether a pod that has started may still change when its node is broken or mended."""
        followed = pod["metadata"]["uid"] in self._recovering or outcomes.has_readiness_probe(pod)
        return followed and bool(pod["status"]["phase"] == "Running")

    def _schedule_exit(self, pod: Json) -> bool:
        """Start the timer of a running check pod, or pod with `run-for`. Return False for other pods."""
        uid, node = pod["metadata"]["uid"], pod["spec"]["nodeName"]
        settings = self._checks.get(node) if checks.is_check_pod(pod) else None
        try:
            seconds = settings.seconds if settings else outcomes.run_seconds(pod)
            if seconds is None or not faults.running_since(pod):
                return False
            outcome = outcomes.exit_outcome(pod)
        except ValueError:  # The annotation was spoiled after the pod had started, so the pod runs on.
            return False

        def due() -> None:
            fault = self._faults.get(node, faults.HEALTHY)
            self._exits[uid] = outcomes.check_outcome(pod, fault, settings) if settings else outcome
            self._wake(uid)

        if uid not in self._timers:
            self._timers[uid] = self._client.clock.call_later(seconds, due)
        return True

    def _wake(self, uid: str) -> None:
        if uid not in self._tasks:
            self._tasks[uid] = asyncio.create_task(self._work(uid))

    async def _work(self, uid: str) -> None:
        """Sync one pod until neither it nor its outcome has changed in the meantime."""
        while uid in self._pods:
            try:
                async with self._slots:
                    if (pod := self._pods.get(uid)) is None:
                        break
                    outcome = self._outcome(pod)
                    await self._sync(pod, outcome)
            except ApiError as error:
                # After a conflict, the watch brings the newer pod.
                if not error.overtaken:
                    print(error, flush=True)
                    await asyncio.sleep(0.5)
                    continue
            if pod is None or (self._pods.get(uid) is pod and self._outcome(pod) == outcome):
                break
        del self._tasks[uid]

    def _outcome(self, pod: Json) -> faults.Fault | None:
        """Return what the kubelet should report for the pod, or None if it reports nothing."""
        uid, node_fault = pod["metadata"]["uid"], self._faults.get(pod["spec"]["nodeName"])
        if node_fault is None or (outcome := outcomes.start_outcome(pod, node_fault)).shape == "silent":
            return None
        if (left := self._seconds_left(pod)) is not None and left <= 0:
            return outcomes.EXPIRES
        if faults.running_since(pod):
            return self._exits.get(uid) or outcomes.running_outcome(pod, node_fault)
        if pod["status"]["phase"] != "Pending":
            return outcomes.restart_outcome(pod, node_fault) if uid in self._recovering else outcomes.RUNS
        if (shown := self._shown.get(uid)) and outcomes.is_final(shown):
            return shown
        return (
            outcomes.pulling(pod)
            if outcome.shape in ("runs", "exits") and self._pulls_image(pod)
            else outcome
        )

    def _pulls_image(self, pod: Json) -> bool:
        """Check whether a check pod still waits for its image. The first call starts the pull."""
        uid, seconds = pod["metadata"]["uid"], self._checks[pod["spec"]["nodeName"]].pull_seconds
        if not seconds or not checks.is_check_pod(pod):
            return False

        def pulled() -> None:
            self._pulls[uid] = None
            self._wake(uid)

        if uid not in self._pulls:
            self._pulls[uid] = self._client.clock.call_later(seconds, pulled)
        return self._pulls[uid] is not None

    async def _sync(self, pod: Json, outcome: faults.Fault | None) -> None:
        meta = pod["metadata"]
        if outcome is None:
            return
        if outcome.recovers:
            self._recovering.add(meta["uid"])
        if "deletionTimestamp" in meta:
            if pod["status"]["phase"] not in ("Succeeded", "Failed"):
                await self._report(pod, faults.killed_status(pod))
            options = {"gracePeriodSeconds": 0, "preconditions": {"uid": meta["uid"]}}
            await self._client.delete(PODS, meta["namespace"], meta["name"], options)
        elif self._shown.get(meta["uid"]) == outcome:
            return
        elif outcome.shape == "expires":
            await self._report(pod, faults.expired_status(pod))
        elif outcome.shape == "exits":
            await self._report(
                pod, faults.exited_status(pod, outcome.exit_code, outcome.reason, outcome.message)
            )
        elif outcome.shape == "unready":
            await self._report(pod, faults.running_status(pod, ready=False))
        elif outcome.shape != "runs":
            await self._report(pod, faults.faulty_status(pod, outcome))
            await self._post_event(pod, outcome)
        elif pod["status"]["phase"] == "Pending" or meta["uid"] in self._recovering:
            await self._report(pod, faults.running_status(pod))
        if not outcome.recovers:
            self._recovering.discard(meta["uid"])
        if meta["uid"] in self._pods:
            self._shown[meta["uid"]] = outcome

    async def _report(self, pod: Json, status: Json) -> None:
        kept = {
            key: pod["status"][key] for key in ("qosClass", "resourceClaimStatuses") if key in pod["status"]
        }
        meta = pod["metadata"]
        # The group stands in for the Node authorizer, which the lab does not run.
        user = {
            "Impersonate-User": f"system:node:{pod['spec']['nodeName']}",
            "Impersonate-Group": "system:masters",
        }
        path = PODS.path(meta["namespace"], meta["name"], "status")
        await self._client.request("PUT", path, {**pod, "status": status | kept}, headers=user)

    async def _post_event(self, pod: Json, fault: faults.Fault) -> None:
        meta, now = pod["metadata"], format_time(self._client.clock.now())
        about = {key: meta[key] for key in ("namespace", "name", "uid")}
        event = {
            "metadata": {
                "namespace": meta["namespace"],
                "name": f"{meta['name'][:200]}.{secrets.token_hex(8)}",
            },
            "involvedObject": {"apiVersion": "v1", "kind": "Pod", **about},
            "type": "Normal" if fault.shape == "pulling" else "Warning",
            "reason": fault.reason,
            "message": fault.message,
            "source": {"component": "kubelet", "host": pod["spec"]["nodeName"]},
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        }
        await self._client.create(EVENTS, event)
        if fault.shape == "stuck" and JOB_FINALIZER in meta.get("finalizers", ()):
            if earlier := self._repeats.get(meta["uid"]):
                earlier.cancel()
            self._repeats[meta["uid"]] = asyncio.create_task(self._repeat(meta["uid"], event, fault))

    async def _repeat(self, uid: str, event: Json, fault: faults.Fault) -> None:
        """Keep reporting a Job's stuck pod, since Sidestep ends one only just after a report.

        The count skips the eight quick tries of a volume, after which Sidestep sets no deadline.
        """
        meta, clock = event["metadata"], self._client.clock
        for count in itertools.count(9):
            await clock.sleep(_TRIES_EVERY)
            if uid not in self._pods or self._outcome(self._pods[uid]) != fault:
                break
            with contextlib.suppress(ApiError):
                again = {"count": count, "lastTimestamp": format_time(clock.now())}
                await self._client.patch(EVENTS, meta["namespace"], meta["name"], again)
        del self._repeats[uid]


async def _main(kubeconfig: str) -> None:
    async with connect(kubeconfig) as client:
        await Kubelets(client).run()


if __name__ == "__main__":
    asyncio.run(_main(sys.argv[1]))
