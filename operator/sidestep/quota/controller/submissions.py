"""Watches workloads for the writes that the quota webhook should have been asked about.

The watches run on the leader, and only while the cluster has a ResourceQuota.
"""

import asyncio
import logging
from collections.abc import Callable
from typing import Protocol

import msgspec

from sidestep.kube.client import ApiError
from sidestep.kube.resources import Resource
from sidestep.model.modes import Mode
from sidestep.model.record import Json, controller_of
from sidestep.model.times import parse_time
from sidestep.quota.core.adapters.registry import adapters, changed_fields, exemption
from sidestep.quota.core.change import Change, consent
from sidestep.quota.core.fields import FieldError
from sidestep.quota.core.quotas import Quota
from sidestep.quota.core.settle import LINGER, START_WITHIN
from sidestep.quota.reader import resource_of
from sidestep.runtime.manager import HasClient, HasClock, HasLease, HasOptions, HasStore, HasSynced, report
from sidestep.runtime.pacing import Pacer

log = logging.getLogger(__name__)

# Seconds between looks for workload kinds that have been installed, or that may be watched now.
_DISCOVER_EVERY = 60.0
_REOPEN_DELAY, _RETRY_DELAY = 0.1, 3.0
# Seconds that a watch lasts once one has expired, since the next may have to send every object again.
_LONG_WATCH = 600.0


class SubmissionRuntime(HasClient, HasClock, HasLease, HasOptions, HasStore, HasSynced, Protocol):
    """The parts of the Runtime that the workload watches use."""


class Submissions:
    """Calls `on_change` for each stored creation or growth of a workload that may have opted in.

    `on_gone` is called with the namespace and UID of each deleted workload.
    """

    def __init__(
        self,
        runtime: SubmissionRuntime,
        on_change: Callable[[Change], None],
        on_gone: Callable[[str, str], None],
    ) -> None:
        self._runtime = runtime
        self._on_change = on_change
        self._on_gone = on_gone
        self._quotas = runtime.store.table(Quota)
        # By namespace, since when it has had a quota; 0 if it had one at the start.
        self._limited_since: dict[str, float] = {}
        # Workloads created before this were the previous leader's to notice.
        self._since = 0.0
        self._quotas.listen(self._quota_changed)

    async def run(self) -> None:
        """Keep a watch on each workload kind that is served, until cancelled."""
        runtime, clock = self._runtime, self._runtime.clock
        renewed = runtime.lease.previous_renewal
        self._since = renewed - LINGER if renewed else clock.now()
        while True:
            while not self._limited_since:
                await clock.sleep(1)
            watches: dict[tuple[Resource, str], asyncio.Task[None]] = {}
            try:
                discover_at = 0.0
                while self._limited_since:
                    if clock.monotonic() >= discover_at:
                        await self._start(watches)
                        discover_at = clock.monotonic() + _DISCOVER_EVERY
                    await clock.sleep(1)
            finally:
                for task in watches.values():
                    task.cancel()

    async def _start(self, watches: dict[tuple[Resource, str], asyncio.Task[None]]) -> None:
        groups = await self._runtime.client.groups()
        for adapter in adapters(self._runtime.store.defaults.quota_kinds):
            for namespace in self._runtime.options.watch_namespace or ("",):
                scope = (resource_of(adapter), namespace)
                if adapter.group in groups and (scope not in watches or watches[scope].done()):
                    watches[scope] = asyncio.create_task(self._keep_watching(*scope))

    def _quota_changed(self, old: Quota | None, new: Quota | None) -> None:
        if new:
            now = self._runtime.clock.now() if self._runtime.synced.is_set() else 0.0
            self._limited_since.setdefault(new.namespace, now)
        elif old and not self._quotas.within(old.namespace):
            self._limited_since.pop(old.namespace, None)

    async def _keep_watching(self, resource: Resource, namespace: str) -> None:
        """Watch until the kind is forbidden or missing. With no version, a watch first sends all objects."""
        clock, pacer, version = self._runtime.clock, Pacer(), ""
        # The last state of each workload that has opted in, by UID. It is encoded, to take less memory.
        known: dict[str, bytes] = {}
        timeout = self._runtime.options.watch_timeout
        while True:
            delay, newest = _REOPEN_DELAY, 0
            if not version:
                known.clear()
            try:
                async with self._runtime.client.watch(
                    resource, namespace, version, timeout=timeout
                ) as events:
                    async for event in events:
                        if event["type"] == "ERROR":
                            version, newest, delay, timeout = "", 0, _RETRY_DELAY, _LONG_WATCH
                            break
                        newest = max(newest, int(event["object"]["metadata"]["resourceVersion"]))
                        # The first events come in no order of version, so none is a place to resume.
                        if version or event["type"] != "ADDED":
                            version = str(newest)
                        self._take(event["type"], event["object"], known)
                        if pacer.due:
                            await pacer.give_way()
                # All of them have come by now. An idle kind gets no bookmark, and would be sent anew.
                version = str(newest) if newest else version
            except ApiError as error:
                log.debug("Cannot watch %s for workloads that were not judged: %s", resource, error)
                if error.status in (403, 404, 405):
                    return
                version, delay = "" if error.status == 410 else version, _RETRY_DELAY
            await clock.sleep(delay)

    def _take(self, kind: str, body: Json, known: dict[str, bytes]) -> None:
        meta = body["metadata"]
        stored = known.pop(meta.get("uid"), None)
        if meta.get("namespace") not in self._limited_since:
            return
        if kind == "DELETED":
            self._on_gone(meta["namespace"], meta["uid"])
            return
        try:
            if change := self._change(kind, body, stored, known):
                self._on_change(change)
        except FieldError:
            pass  # The webhook cannot size it either, and admits it with a warning.
        except Exception as error:  # One bad object never stops the watch.
            report("quota", error)

    def _change(self, kind: str, body: Json, stored: bytes | None, known: dict[str, bytes]) -> Change | None:
        runtime, meta = self._runtime, body["metadata"]
        namespace, now = meta["namespace"], runtime.clock.now()
        if exemption(body, kinds=runtime.store.defaults.quota_kinds):
            return None
        meta.pop("managedFields", None)
        change = Change(namespace, body)
        if consent(change, (), runtime.store, now)[0] is not Mode.DISABLED:
            known[meta["uid"]] = msgspec.json.encode(body)
        elif not controller_of(meta):
            return None
        if kind == "ADDED":
            since = max(self._since, self._limited_since[namespace], now - START_WITHIN)
            return change if parse_time(meta.get("creationTimestamp")) >= since else None
        if stored is None:
            return None
        old = msgspec.json.decode(stored)
        if old["metadata"].get("generation") == meta.get("generation"):
            return None
        # A watch does not show whether the write came through `/scale`, which is never refused.
        change = Change(namespace, body, old, scaled=changed_fields(old, body) == {"replicas"})
        return change if change.may_grow else None
