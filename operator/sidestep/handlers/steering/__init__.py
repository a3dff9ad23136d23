"""Wires steering into the operator."""

import asyncio
import functools
import time

from sidestep.cluster.webhooks import STEER_PATH, steering_scope
from sidestep.handlers.runtime import Runtime, every
from sidestep.handlers.steering.actions import Actions
from sidestep.handlers.steering.policies import Policies
from sidestep.handlers.steering.survey import survey
from sidestep.handlers.steering.triage import Triage
from sidestep.handlers.steering.webhook import review
from sidestep.handlers.steering.workloads import Workloads
from sidestep.model.policy import Policy
from sidestep.steering.failures import Failures
from sidestep.steering.memory import Memory


async def install(runtime: Runtime) -> None:
    store = runtime.store
    memory, failures, actions = Memory(store, time.time), Failures(), Actions(runtime)
    workloads = Workloads(runtime, memory, failures, actions)
    triage = Triage(runtime, memory, failures, actions, workloads.add)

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
