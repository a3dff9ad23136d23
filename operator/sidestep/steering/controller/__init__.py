"""Wires steering into the operator."""

import asyncio
import functools
import time

from sidestep.evidence.failures import Failures
from sidestep.kube.webhooks import STEER_PATH, steering_scope
from sidestep.model.policy import Policy
from sidestep.runtime.manager import Runtime, every
from sidestep.steering.controller.actions import Actions
from sidestep.steering.controller.gauges import survey
from sidestep.steering.controller.pods import PodController
from sidestep.steering.controller.policies import Policies
from sidestep.steering.controller.webhook import review
from sidestep.steering.controller.workloads import WorkloadController
from sidestep.steering.core.cache import DetourCache


async def install(runtime: Runtime) -> None:
    store = runtime.store
    memory, failures, actions = DetourCache(store, time.time), Failures(), Actions(runtime)
    workloads = WorkloadController(runtime, memory, failures, actions)
    triage = PodController(runtime, memory, failures, actions, workloads.add)

    async def check_webhook() -> None:
        workloads.webhook_scope = await steering_scope(runtime.client)

    led_until = 0.0

    async def lead() -> None:
        nonlocal led_until
        failures.take_over(max(runtime.lease.previous_renewal, led_until))
        try:
            await asyncio.gather(
                workloads.queue.run(workloads.look_at_all), triage.queue.run(triage.look_at_all)
            )
        finally:
            led_until = time.time()
            memory.discard_all()

    def policy_changed(old: Policy | None, new: Policy | None) -> None:
        if triage.queue.running and not (old and new and old.generation == new.generation):
            triage.look_at_all()

    store.policies.listen(policy_changed)
    runtime.webhooks[STEER_PATH] = functools.partial(review, runtime, memory)
    runtime.replica_loops["survey"] = every(2, functools.partial(survey, runtime))
    runtime.leader_loops.update(
        steering=lead, policies=Policies(runtime).run, registration=every(10, check_webhook)
    )
