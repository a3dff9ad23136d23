"""The spacing of a busy watch's reads, on real sockets and the operator's event loop."""

import asyncio
import contextlib

import pytest
import uvloop

from sidestep.runtime import pacing
from sidestep.runtime.pacing import ReadSpacing


@contextlib.asynccontextmanager
async def connected():
    """Yields the reader and writer of a client, and the writer of its server."""
    accepted = asyncio.get_running_loop().create_future()
    async with await asyncio.start_server(lambda _, w: accepted.set_result(w), "127.0.0.1") as server:
        reader, writer = await asyncio.open_connection(*server.sockets[0].getsockname())
        with contextlib.closing(writer), contextlib.closing(await accepted) as other:
            yield reader, writer, other


@pytest.mark.parametrize(("size", "reads", "waits"), [(1, 50, 0), (1, 55, 5), (200_000, 500, 0)])
def test_only_many_small_reads_in_a_row_are_spaced(monkeypatch, size, reads, waits):
    slept = []

    async def sleep(seconds):
        slept.append(seconds)

    async def read():
        spacing = ReadSpacing(None)
        for _ in range(reads):
            await spacing.after(size)

    monkeypatch.setattr(pacing.asyncio, "sleep", sleep)
    monkeypatch.setattr(pacing.time, "perf_counter", lambda: 1000.0)
    asyncio.run(read())
    assert len([seconds for seconds in slept if seconds > 1e-6]) == waits


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run])
def test_what_arrives_during_a_wait_is_read_although_nothing_follows_it(monkeypatch, run):
    monkeypatch.setattr(pacing, "_BURST", 0)

    async def received():
        async with connected() as (reader, writer, other), asyncio.timeout(30):
            asyncio.get_running_loop().call_soon(other.write, b"last")
            await ReadSpacing(writer.transport).after(1)
            return await reader.read(100)

    assert run(received()) == b"last"


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run])
def test_the_connection_may_close_during_a_wait(monkeypatch, run):
    monkeypatch.setattr(pacing, "_BURST", 0)

    async def received():
        async with connected() as (reader, writer, _), asyncio.timeout(30):
            spacing = ReadSpacing(writer.transport)
            asyncio.get_running_loop().call_soon(writer.transport.abort)
            await spacing.after(1)
            await spacing.after(1)
            return await reader.read(100)

    assert run(received()) == b""
