"""Path 1: steers a pod as it is created."""

import asyncio
import time

from sidestep.kube.client import ApiError
from sidestep.kube.owners import ANY_AGE
from sidestep.model import names
from sidestep.model.modes import Mode
from sidestep.model.owner import Chain
from sidestep.model.pod import Pod, parse_pod
from sidestep.model.record import Json
from sidestep.model.workload import subject_of
from sidestep.runtime.admission import ADMIT, Answer
from sidestep.runtime.manager import Runtime
from sidestep.steering.controller import metrics
from sidestep.steering.core.cache import DetourCache
from sidestep.steering.core.patches import creation_patch

_LOOKUP_SECONDS = 1.0


async def review(runtime: Runtime, memory: DetourCache, request: Json) -> Answer:
    store, body, namespace = runtime.store, request["object"], request["namespace"]
    cloned = names.EXCLUSIONS in (body["metadata"].get("annotations") or ())
    concerned = memory.concerns(namespace)
    if (
        not (concerned or cloned)
        or request["operation"] != "CREATE"
        or store.ceiling(time.time())[0] < Mode.ENFORCE
    ):
        return ADMIT
    body["metadata"]["namespace"] = namespace
    pod, subject, detour = parse_pod(body), None, None
    if concerned and not (pod.node or pod.exempt):
        subject = subject_of(pod, await _chain(runtime, pod), store, time.time())
        detour = memory.in_force((namespace, subject.workload))
    if not (detour or cloned):
        return ADMIT
    patch = creation_patch(body, pod, subject, detour, store, time.time())
    if detour and not request.get("dryRun"):
        paths = {operation["path"] for operation in patch}
        metrics.STEERED.labels("webhook").inc("/spec/affinity" in paths)
        metrics.BACKED_OFF.inc("/spec/schedulingGates" in paths)
    return Answer(patch=patch)


async def _chain(runtime: Runtime, pod: Pod) -> Chain:
    try:
        async with asyncio.timeout(_LOOKUP_SECONDS):
            return await runtime.owners.chain(pod.namespace, pod.controller)
    except (TimeoutError, ApiError):
        # A slow API server is when steering is needed most, so an older answer will do if there is one.
        async with asyncio.timeout(0.01):
            return await runtime.owners.chain(pod.namespace, pod.controller, max_age=ANY_AGE)
