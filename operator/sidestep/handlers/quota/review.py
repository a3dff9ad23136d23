"""The validating webhook."""

import asyncio
import contextlib
import logging
import time

from sidestep.cluster.client import ApiError
from sidestep.cluster.quota import WORKLOADS
from sidestep.handlers.admission import ADMIT, DEADLINE, Answer
from sidestep.handlers.quota.desk import Desk
from sidestep.handlers.quota.metrics import VERDICTS
from sidestep.handlers.runtime import Runtime
from sidestep.model.modes import Mode
from sidestep.model.optin import OptIn
from sidestep.model.record import Json, Ref, controller_of, printable
from sidestep.quota.consent import consent, decides_alone
from sidestep.quota.defaults import Defaults
from sidestep.quota.fields import FieldError
from sidestep.quota.kinds import cannot_grow, controller_kind, exemption
from sidestep.quota.quotas import Quota
from sidestep.quota.verdict import Change, unreadable

log = logging.getLogger(__name__)

_BY_PLURAL = {resource.plural: resource for resource in WORKLOADS.values()}


class Reviewer:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._desk = Desk(runtime)

    async def review(self, request: Json) -> Answer:
        # What is optional must end well before the deadline, past which a refusal would be lost.
        spare_until = asyncio.get_running_loop().time() + DEADLINE - 0.5
        scaling, dry_run = request.get("subResource") == "scale", bool(request.get("dryRun"))
        change = await self._scaled(request) if scaling else _written(request)
        if change is None or exemption(change.new):
            return ADMIT
        mode, opted = await self._consent(change)
        warnings = [message for _, message in opted.warnings]
        for reason, message in () if dry_run else opted.warnings:
            self._event(change, reason, message)
        if mode is Mode.DISABLED or (change.old and cannot_grow(change.old, change.new)):
            return Answer(warnings=warnings)
        try:
            _, demand = change.demands(Defaults())
        except FieldError as error:
            _count(change, "unreadable", dry_run)
            return Answer(warnings=[*warnings, unreadable(change, error)])

        labels = demand.ownership.labels if demand.parts and not demand.scheduled else None
        verdict = await self._desk.decide(change, labels, dry_run=dry_run)
        warnings += verdict.warnings
        if not verdict.refusal:
            _count(change, "admitted", dry_run)
            return Answer(warnings=warnings)
        if not change.old and await self._exists(change, spare_until):
            return ADMIT  # The API server's "already exists" is the true answer, and controllers rely on it.
        refuses = mode is Mode.ENFORCE and not scaling and not _scaled_by_owner(change)
        _count(change, "refused" if refuses else "warned", dry_run)
        if not dry_run:
            log.info(
                "%s: %s", "Refused" if refuses else "Admitted with a warning", printable(verdict.refusal)
            )
        if refuses:
            return Answer(refusal=verdict.refusal, warnings=warnings)
        if not dry_run:
            self._event(change, "ExceedsQuota", verdict.refusal)
        return Answer(warnings=[verdict.refusal, *warnings])

    async def _scaled(self, request: Json) -> Change | None:
        """A Scale has neither annotations nor a template, so the workload has to be read."""
        namespace = request["namespace"]
        before, after = (request[side].get("spec", {}).get("replicas", 0) for side in ("oldObject", "object"))
        if after <= before or not self._has_quota(namespace):
            return None
        resource = _BY_PLURAL[request["resource"]["resource"]]
        old = await self._runtime.client.get(resource, namespace, request["name"])
        if old is None:
            return None
        meta = {**old["metadata"], "generation": old["metadata"]["generation"] + 1}
        return Change(namespace, {**old, "metadata": meta, "spec": {**old["spec"], "replicas": after}}, old)

    async def _consent(self, change: Change) -> tuple[Mode, OptIn]:
        """Reads the owners only where they could matter."""
        runtime = self._runtime
        mode, opted = consent(change, (), runtime.store, time.time())
        controller = controller_of(change.new["metadata"])
        settled = (mode is Mode.DISABLED and decides_alone(change)) or not self._has_quota(change.namespace)
        if not controller or settled or (change.old and cannot_grow(change.old, change.new)):
            return mode, opted
        chain = await runtime.owners.chain(change.namespace, controller)
        return consent(change, chain, runtime.store, time.time())

    def _has_quota(self, namespace: str) -> bool:
        return bool(self._runtime.store.table(Quota).within(namespace))

    async def _exists(self, change: Change, until: float) -> bool:
        kind, name = change.key
        with contextlib.suppress(ApiError, TimeoutError):
            async with asyncio.timeout_at(until):
                found = await self._runtime.client.get(
                    WORKLOADS[kind], change.namespace, name, metadata_only=True
                )
                return found is not None and not found["metadata"].get("deletionTimestamp")
        return False

    def _event(self, change: Change, reason: str, message: str) -> None:
        about = Ref(change.new["apiVersion"], *change.key, change.new["metadata"].get("uid", ""))
        self._runtime.writer.event(about, change.namespace, reason, message, warning=True)


def _written(request: Json) -> Change | None:
    new = request.get("object")
    if request.get("subResource") or not new or new.get("kind") not in WORKLOADS:
        return None
    return Change(request["namespace"], new, request.get("oldObject"))


def _scaled_by_owner(change: Change) -> bool:
    """An autoscaler that scales a custom rollout kind reaches us as that controller's update."""
    return bool(change.old and change.key[0] == "ReplicaSet" and controller_kind(change.new))


def _count(change: Change, verdict: str, dry_run: bool) -> None:
    if not dry_run:
        VERDICTS.labels(change.key[0], verdict).inc()
