"""Wires steering into the operator."""

from sidestep.cluster.webhooks import STEER_PATH
from sidestep.handlers.admission import ADMIT, Answer
from sidestep.handlers.runtime import Runtime
from sidestep.model.record import Json


async def install(runtime: Runtime) -> None:
    async def review(request: Json) -> Answer:
        return ADMIT

    runtime.webhooks[STEER_PATH] = review
