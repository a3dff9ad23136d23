"""The body of a watch, without the endings that would stop kopf."""

import asyncio
import logging
import re
from collections.abc import AsyncIterator
from typing import Any

import aiohttp

from sidestep.model.record import clip

log = logging.getLogger(__name__)

_ERROR = re.compile(rb'\n(\{"type":"ERROR".*)')
_EXPIRED = b'"code":410'
# The one error on which kopf lists again.
_LIST_AGAIN = b'{"type":"ERROR","object":{"code":410}}\n'


class WatchStream:
    """Stands in for a response's `content`."""

    def __init__(self, content: aiohttp.StreamReader, what: str, pause: float = 1) -> None:
        self._content = content
        self._what = what
        self._pause = pause

    def __getattr__(self, name: str) -> Any:
        return getattr(self._content, name)

    async def iter_chunked(self, size: int) -> AsyncIterator[bytes]:
        """Whole lines only: an event that was cut short is sent again when the watch resumes."""
        rest = b""
        async for chunk in self._content.iter_chunked(size):
            whole, end, rest = (rest + chunk).rpartition(b"\n")
            error = _ERROR.search(b"\n" + whole)
            if error and _EXPIRED not in error[1]:
                yield whole[: error.start()]
                cause = clip(error[1].decode(errors="replace"), 1024)
                log.warning("Listing %s again, since its watch failed: %s", self._what, cause)
                await asyncio.sleep(self._pause)
                yield _LIST_AGAIN
                return
            yield whole + end
