"""Wires the quota feature into the operator."""

from sidestep.handlers.runtime import Runtime


async def install(runtime: Runtime) -> None:
    pass
