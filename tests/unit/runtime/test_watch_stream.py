import asyncio
import itertools
import json

from hypothesis import given
from hypothesis import strategies as st

from sidestep.kube import sources
from sidestep.model.store.store import Store
from sidestep.runtime.feed import Feed
from sidestep.runtime.reflector import Reflector
from sidestep.runtime.watches import WatchStream


def line(kind, body):
    return json.dumps({"type": kind, "object": body}, separators=(",", ":")).encode() + b"\n"


class Chunks:
    def __init__(self, data, cuts):
        self.chunks = [data[a:b] for a, b in itertools.pairwise([0, *sorted(cuts), len(data)])]

    async def iter_chunked(self, size):
        for chunk in self.chunks:
            yield chunk


class PassesOn(Feed):
    """Gives kopf the very events that it takes."""

    def __init__(self):
        super().__init__(Reflector(sources.PODS, Store()))

    async def take(self, lines):
        for taken in lines:
            yield taken + b"\n"


EXPIRED = line("ERROR", {"reason": "Expired", "code": 410})
ENDINGS = [
    (b"", b""),
    (line("ADDED", {"name": "cut short"})[:-9], b""),
    (EXPIRED, EXPIRED),
    (line("ERROR", {"message": 'not "code":410', "code": 500}), line("ERROR", {"code": 410})),
    (line("ERROR", {"code": 500}) + line("ADDED", {"code": 410}), line("ERROR", {"code": 410})),
]
BODIES = st.sampled_from([{}, {"type": "ERROR"}, {"note": EXPIRED.decode()}])


@given(st.lists(BODIES, max_size=4), st.sampled_from(ENDINGS), st.lists(st.integers(0, 300), max_size=8))
def test_every_whole_event_comes_through_and_any_error_reads_as_expiry(bodies, ending, cuts):
    events, (sent, read) = b"".join(line("ADDED", body) for body in bodies), ending

    async def received():
        stream = WatchStream(Chunks(events + sent, cuts), PassesOn(), pause=0)
        return b"".join([chunk async for chunk in stream.iter_chunked(1024)])

    assert asyncio.run(received()) == events + read
