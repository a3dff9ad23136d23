"""Keeps the process's memory close to what it uses."""

import asyncio
import ctypes
import gc
import sys

_TRIM_SECONDS = 10


def while_listing() -> None:
    """Listing makes many short-lived containers and no cycles, so frequent collections find nothing."""
    gc.set_threshold(50_000, 20, 100)


async def keep_small() -> None:
    """Runs once the Store is complete."""
    # kopf leaves a cycle with each event, which holds its body. Freezing keeps collecting them cheap.
    gc.freeze()
    gc.set_threshold(5_000, 10, 10)
    # TLS buffers of 256 KiB come and go between small objects, and glibc keeps the holes until it is asked.
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None
    while True:
        await asyncio.sleep(_TRIM_SECONDS)
        if trim:
            trim(ctypes.c_size_t(0))
