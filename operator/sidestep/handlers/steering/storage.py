"""Stores a workload's memory as its Detour."""

import time

from cachetools import TTLCache

from sidestep.cluster.client import ApiError
from sidestep.cluster.resources import DETOURS
from sidestep.cluster.writer import preconditions
from sidestep.handlers.runtime import Runtime
from sidestep.model.detour import Detour, detour_status, dump_detour, parse_detour
from sidestep.steering.memory import Key, Memory, content, outline

# Changes that no replica steers by, such as a count, are stored at most this often.
COALESCE = 2.0


class Storage:
    def __init__(self, runtime: Runtime, memory: Memory) -> None:
        self._runtime = runtime
        self._memory = memory
        self._just_written: TTLCache[Key, bool] = TTLCache(
            maxsize=100_000, ttl=COALESCE, timer=time.monotonic
        )

    async def save(self, detour: Detour) -> bool:
        """Puts it in force on this replica at once. False if storing it has been put off."""
        key = (detour.namespace, detour.workload)
        stored = self._memory.stored(key)
        if (stored is None and detour.empty) or (
            stored and not detour.empty and content(stored) == content(detour)
        ):
            self._memory.discard(key)
            return True
        self._memory.draft(detour)
        if stored and not detour.empty and key in self._just_written and not _pressing(stored, detour):
            return False
        self._just_written[key] = True
        try:
            await self._write(detour, stored)
        except ApiError as error:
            # Someone has cleared or changed it, or its namespace is going. Other failures keep the draft.
            if error.status in (403, 404, 409):
                self._memory.discard(key)
            raise
        return True

    async def _write(self, detour: Detour, stored: Detour | None) -> None:
        writer, table = self._runtime.writer, self._runtime.store.detours
        if stored is None:
            table.put(parse_detour(await writer.create(DETOURS, dump_detour(detour))))
        elif detour.empty:
            await writer.delete(DETOURS, stored)
            table.remove(stored.uid)
        else:
            patch = {"metadata": preconditions(stored), "status": detour_status(detour)}
            table.put(parse_detour(await writer.patch(DETOURS, stored.namespace, stored.name, patch)))


def _pressing(stored: Detour, detour: Detour) -> bool:
    soon = time.time() + 2 * COALESCE
    return outline(stored) != outline(detour) or any(record.expires_at < soon for record in stored.nodes)
