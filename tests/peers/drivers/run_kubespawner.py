"""Starts one user's server up to three times, and stops it after each failure as JupyterHub does."""

import asyncio
import json
import os
from types import SimpleNamespace

from kubespawner import KubeSpawner

case = json.loads(os.environ["CASE"])


class LabSpawner(KubeSpawner):
    """Supplies the pod IP that the lab's kubelets do not give. Nothing connects to it."""

    def is_pod_running(self, pod):
        if pod:
            pod["status"].setdefault("podIP", "127.0.0.1")
        return super().is_pod_running(pod)


async def main():
    for _ in range(3):
        # `_mock` has KubeSpawner stand in for the hub. Its Kubernetes calls are real.
        spawner = LabSpawner(
            _mock=True,
            user=SimpleNamespace(name="analyst", id=1, url="/user/analyst"),
            namespace=case["namespace"],
            image="app:1",
            start_timeout=case["timeout"],
            node_affinity_preferred=case["affinity"]["nodeAffinity"][
                "preferredDuringSchedulingIgnoredDuringExecution"
            ],
        )
        try:
            await spawner.start()
        except TimeoutError:
            await spawner.stop()
        else:
            return "succeeded"
    return "failed"


print("RESULT", asyncio.run(main()))
