import asyncio
import itertools

import pytest

from sidestep.kube.client import ApiError
from sidestep.runtime.manager import supervised
from sidestep.runtime.queue import WorkQueue
from tests.support.clock import FakeClock


def runs(adds, results=(), *, takes=0, spacing=0):
    """Adds the key at each (time, delay), and returns when its work began. The work gives `results`."""
    clock, began, results = FakeClock(), [], list(results)

    async def work(key):
        began.append(round(clock.monotonic(), 3))
        await clock.sleep(takes)
        if isinstance(result := results.pop(0) if results else None, Exception):
            raise result
        return result

    async def play():
        queue = WorkQueue("test", work, spacing=spacing, clock=clock)
        queue.add("before it runs")
        task = asyncio.create_task(queue.run(lambda: None))
        for at, delay in adds:
            clock.call_later(at, lambda delay=delay: queue.add("key", delay))
        await clock.sleep(1000)
        assert not task.done()

    clock.run(play())
    return began


def test_adds_during_a_run_lead_to_one_more_run_after_it():
    assert runs([(1, 0), (1, 0), (2, 0), (3, 0)], takes=10) == [1, 11]


@pytest.mark.parametrize(("second", "at"), [((2, 30), 11), ((2, 3), 5), ((2, 0), 2)])
def test_the_earliest_request_holds(second, at):
    assert runs([(1, 10), second]) == [at]


def test_a_key_that_keeps_coming_is_spaced_after_a_burst_and_its_last_add_is_not_lost():
    flood = [(1 + number / 100, 0) for number in range(1000)]
    began = runs([*flood, (100, 0), (100.01, 0)], spacing=1)
    assert began[:20] == [round(at, 3) for at, _ in flood[:20]]
    assert began[20:] == [*range(2, 12), 100, 100.01]


def test_work_says_when_it_runs_again():
    assert runs([(1, 0)], [5, 20]) == [1, 6, 26]


def test_failures_back_off_up_to_a_limit_and_a_success_resets_that():
    began = runs([(1, 0)], [*[ApiError(500, "no")] * 9, 1, ApiError(500, "no")])
    gaps = [round(b - a, 3) for a, b in itertools.pairwise(began)]
    assert gaps == [0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 6.4, 12.8, 12.8, 1, 0.1]


def test_a_retry_waits_as_long_as_the_server_asks():
    assert runs([(1, 0)], [ApiError(429, "slow down", retry_after=3)]) == [1, 4]


def test_a_stopped_queue_forgets_its_keys():
    clock, done = FakeClock(), []

    async def work(key):
        done.append(key)

    async def play():
        queue = WorkQueue("test", work, clock=clock)
        for seed in (lambda: queue.add("old", 5), lambda: queue.add("new")):
            task = asyncio.create_task(queue.run(seed))
            await clock.sleep(4)
            task.cancel()
            await asyncio.wait([task])

    clock.run(play())
    assert done == ["new"]


def test_a_loop_is_restarted_after_a_second_or_after_retry_after():
    clock, began, errors = FakeClock(), [], [ApiError(500, "no"), ApiError(429, "no", retry_after=5)]

    async def loop():
        began.append(clock.monotonic())
        raise errors.pop(0) if errors else asyncio.CancelledError

    with pytest.raises(asyncio.CancelledError):
        clock.run(supervised("test", loop, clock=clock))
    assert began == [0, 1, 6]
