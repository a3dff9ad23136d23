import math

from hypothesis import given
from hypothesis import strategies as st

from sidestep.kube.clock import ClusterClock
from tests.support.clock import START, FakeClock

# The seconds before each request, and until and after the server stamps its answer.
REQUESTS = st.lists(st.tuples(st.floats(0, 5), st.floats(0.001, 0.2), st.floats(0.001, 0.2)), min_size=1)


class Machine(FakeClock):
    ahead = 0.0

    def now(self):
        return super().now() + self.ahead

    def ask(self, clock, requests, server_ahead=0):
        for wait, there, back in requests:
            sent_at = self.elapsed + wait
            self.elapsed = sent_at + there + back
            clock.observe(math.floor(START + server_ahead + sent_at + there), sent_at=sent_at)


@given(REQUESTS)
def test_a_true_clock_is_left_alone(requests):
    clock = ClusterClock(machine := Machine())
    machine.ask(clock, requests)
    assert (clock.skew, clock.now()) == (0, machine.now())


@given(REQUESTS, st.floats(-1e6, 1e6), st.floats(-1e6, 1e6))
def test_a_wrong_clock_is_corrected_even_if_it_jumps_between_requests(requests, before, after):
    clock = ClusterClock(machine := Machine())
    machine.ahead = before
    machine.ask(clock, requests)
    for machine.ahead in (before, after):
        assert abs(clock.now() - START - machine.elapsed) < 1.5


@given(REQUESTS)
def test_a_jump_of_the_servers_clock_is_followed_at_the_next_answer(requests):
    clock = ClusterClock(machine := Machine())
    machine.ask(clock, requests)
    machine.ask(clock, requests[:1], server_ahead=180)
    assert abs(clock.skew + 180) < 1.5
