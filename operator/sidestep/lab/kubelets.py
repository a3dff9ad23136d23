"""All of the lab's simulated kubelets: `python -m sidestep.lab.kubelets KUBECONFIG`."""

import asyncio
import contextlib
import secrets
import sys
import time
from collections.abc import Callable

import aiohttp
import msgspec

from sidestep.kube.client import ApiError, Client, connect
from sidestep.kube.resources import EVENTS, NODES, PODS, Resource
from sidestep.lab import faults
from sidestep.model.record import Json
from sidestep.model.times import format_time


class Kubelets:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._faults: dict[str, str] = {}
        # Pods that may still need something from their kubelet, and the fault last shown on each.
        self._pods: dict[str, Json] = {}
        self._shown: dict[str, str] = {}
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
        if kind == "DELETED" or faults.APPLIED not in annotations:
            self._faults.pop(name, None)
            return
        fault = self._faults[name] = annotations.get(faults.FAULT, faults.HEALTHY)
        if annotations[faults.APPLIED] != fault:
            self._tasks[name] = asyncio.create_task(self._acknowledge(name, fault))
        for pod in [pod for pod in self._pods.values() if pod["spec"]["nodeName"] == name]:
            self._on_pod("MODIFIED", pod)

    async def _acknowledge(self, node: str, fault: str) -> None:
        with contextlib.suppress(ApiError):
            await self._client.patch(NODES, "", node, {"metadata": {"annotations": {faults.APPLIED: fault}}})

    def _on_pod(self, kind: str, pod: Json) -> None:
        uid = pod["metadata"]["uid"]
        if kind == "DELETED" or not (
            pod["status"]["phase"] == "Pending" or "deletionTimestamp" in pod["metadata"]
        ):
            self._pods.pop(uid, None)
            self._shown.pop(uid, None)
            return
        self._pods[uid] = pod
        if uid not in self._tasks:
            self._tasks[uid] = asyncio.create_task(self._work(uid))

    async def _work(self, uid: str) -> None:
        while uid in self._pods:
            pod = self._pods[uid]
            try:
                async with self._slots:
                    await self._sync(pod)
            except ApiError as error:
                if not error.overtaken:
                    print(error, flush=True)
                    await asyncio.sleep(0.5)
                    continue
            if self._pods.get(uid) is pod and self._wanted(pod) in (
                None,
                self._shown.get(uid),
                faults.HEALTHY,
            ):
                break
            await asyncio.sleep(0.005)
        del self._tasks[uid]

    def _wanted(self, pod: Json) -> str | None:
        """None where no kubelet would act."""
        own: str | None = (pod["metadata"].get("annotations") or {}).get(faults.FAULT)
        node = self._faults.get(pod["spec"]["nodeName"])
        name = own if own and node == faults.HEALTHY else node
        return None if name in (None, "silent") else name if name in faults.FAULTS else faults.HEALTHY

    async def _sync(self, pod: Json) -> None:
        meta, name = pod["metadata"], self._wanted(pod)
        if name is None or (self._shown.get(meta["uid"]) == name and "deletionTimestamp" not in meta):
            return
        fault = faults.FAULTS.get(name)
        code = (
            "42"
            if fault and fault.shape == "exits"
            else (meta.get("annotations") or {}).get(faults.EXIT_CODE)
        )
        if "deletionTimestamp" in meta:
            if pod["status"]["phase"] not in ("Succeeded", "Failed"):
                await self._report(pod, faults.killed_status(pod))
            options = {"gracePeriodSeconds": 0, "preconditions": {"uid": meta["uid"]}}
            await self._client.delete(PODS, meta["namespace"], meta["name"], options)
        elif fault and fault.shape != "exits":
            await self._report(pod, faults.faulty_status(pod, fault))
            await self._warn(pod, fault)
        else:
            await self._report(
                pod, faults.exited_status(pod, int(code)) if code else faults.running_status(pod)
            )
        if meta["uid"] in self._pods:
            self._shown[meta["uid"]] = name

    async def _report(self, pod: Json, status: Json) -> None:
        kept = {
            key: pod["status"][key] for key in ("qosClass", "resourceClaimStatuses") if key in pod["status"]
        }
        await self._client.replace(PODS, {**pod, "status": status | kept}, "status")

    async def _warn(self, pod: Json, fault: faults.Fault) -> None:
        meta, now = pod["metadata"], format_time(time.time())
        about = {key: meta[key] for key in ("namespace", "name", "uid")}
        event = {
            "metadata": {
                "namespace": meta["namespace"],
                "name": f"{meta['name'][:200]}.{secrets.token_hex(8)}",
            },
            "involvedObject": {"apiVersion": "v1", "kind": "Pod", **about},
            "type": "Warning",
            "reason": fault.reason,
            "message": fault.message,
            "source": {"component": "kubelet", "host": pod["spec"]["nodeName"]},
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        }
        await self._client.create(EVENTS, event)


async def _main(kubeconfig: str) -> None:
    async with connect(kubeconfig) as client:
        await Kubelets(client).run()


if __name__ == "__main__":
    asyncio.run(_main(sys.argv[1]))
