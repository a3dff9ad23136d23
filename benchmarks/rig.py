"""What the benchmarks share: a lab that audits the operator, parallel writes, watches and process figures."""

import asyncio
import contextlib
import json
import os
import re
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import NamedTuple

import aiohttp
import msgspec

from sidestep.kube.client import connect
from tests.support.world import HOME, ROOT, World, installed_lab

# What a replica does every few seconds, whatever the cluster does.
_HOUSEKEEPING = {
    "leases",
    "secrets",
    "mutatingwebhookconfigurations",
    "validatingwebhookconfigurations",
    None,
}


class Row(NamedTuple):
    work: str
    measured: str
    baseline: str = ""
    target: str = ""
    met: bool | None = None


class Rig(World):
    def __init__(self, lab, audit_log):
        super().__init__(lab)
        self._audit_log = audit_log

    def audited(self):
        return map(json.loads, self._audit_log.read_text().splitlines())

    def calls(self):
        """The operator's requests as the API server logged them, as (verb, resource), less housekeeping."""
        calls = [(entry["verb"], entry.get("objectRef", {}).get("resource")) for entry in self.audited()]
        return [(verb, what) for verb, what in calls if verb != "watch" and what not in _HOUSEKEEPING]

    def writes(self, resource=None):
        return sum(verb not in ("get", "list") and resource in (None, what) for verb, what in self.calls())

    def failed_open(self):
        """How often the API server has gone on without the answer of one of the webhooks."""
        text = self.kube.text("/metrics")
        assert 'apiserver_admission_webhook_request_total{code="200",name="steer.sidestep.dev"' in text
        counts = re.findall(r"^apiserver_admission_webhook_fail_open_count\{name=.* (\d+)$", text, re.M)
        return sum(map(int, counts))

    def halt(self, *components):
        for name in components:
            self.lab.processes.kill(name)

    def python(self, name, module, *arguments):
        """Starts a module of the benchmarks as a process of the lab."""
        path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        command = [sys.executable, "-u", "-m", module, *map(str, arguments)]
        return self.lab.processes.start(name, command, {**os.environ, "PYTHONPATH": path})

    def quarantine(self, *nodes):
        for name in nodes:
            self.kube.create(
                {"kind": "NodeHealth", "metadata": {"name": name}, "spec": {"override": "Quarantine"}}
            )

    def run(self, work):
        """Runs `work(client)`."""

        async def connected():
            async with connect(str(self.lab.kubeconfig)) as client:
                return await work(client)

        return asyncio.run(connected())

    def each(self, call, items, at_once=16):
        """Awaits `call(client, item)` for all of them."""
        items = iter(items)

        async def worker(client):
            for item in items:
                await call(client, item)

        self.run(lambda client: asyncio.gather(*(worker(client) for _ in range(at_once))))

    @contextlib.contextmanager
    def watching(self, resource, on_event, namespace="", fields=""):
        """Calls `on_event(kind, body, arrival time)` from another thread, for changes from now on."""
        since = self.kube.call("GET", resource.path(namespace), limit=1)["metadata"]["resourceVersion"]
        params = {"watch": "true", "resourceVersion": since, "fieldSelector": fields}
        stop = threading.Event()

        async def follow(client):
            url = client.credentials.server + resource.path(namespace)
            async with client.credentials.session() as session:
                while True:
                    async with session.get(url, params=params, timeout=aiohttp.ClientTimeout()) as response:
                        async for line in response.content:
                            arrived, event = time.time(), msgspec.json.decode(line)
                            params["resourceVersion"] = event["object"]["metadata"]["resourceVersion"]
                            on_event(event["type"], event["object"], arrived)

        async def until_stopped(client):
            task = asyncio.create_task(follow(client))
            await asyncio.to_thread(stop.wait)
            task.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await task

        thread = threading.Thread(target=self.run, args=[until_stopped])
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join()


@contextlib.contextmanager
def rig(api_flags=(), audit_rules=()):
    with tempfile.TemporaryDirectory() as folder:
        policy, log = Path(folder, "policy.json"), Path(folder, "audit.log")
        rules = [{"level": "Metadata", "users": [f"system:serviceaccount:{HOME}:sidestep"]}, *audit_rules]
        header = {"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "omitStages": ["RequestReceived"]}
        policy.write_text(json.dumps({**header, "rules": rules}))
        audit = [f"--audit-policy-file={policy}", f"--audit-log-path={log}", "--audit-log-maxsize=10000"]
        with installed_lab(api_flags=[*audit, *api_flags]) as lab:
            yield Rig(lab, log)


def stop(operator):
    operator.process.terminate()
    operator.process.wait()


def cpu_seconds(pid):
    """From the scheduler's own count, since the 10 ms ticks of /proc/PID/stat are too coarse when idle."""
    return (
        sum(int(path.read_text().split()[0]) for path in Path(f"/proc/{pid}/task").glob("*/schedstat")) / 1e9
    )


def idle_share(pid, seconds):
    """The share of one core that the process uses in the next seconds."""
    before = cpu_seconds(pid)
    time.sleep(seconds)
    return (cpu_seconds(pid) - before) / seconds


def megabytes(pid="self", field="VmRSS"):
    """VmHWM is the peak."""
    line = next(
        line for line in Path(f"/proc/{pid}/status").read_text().splitlines() if line.startswith(field)
    )
    return int(line.split()[1]) * 1024 / 1e6


def percentile(values, share):
    return sorted(values)[min(len(values) - 1, int(len(values) * share))]
