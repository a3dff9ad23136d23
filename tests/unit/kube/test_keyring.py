import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sidestep.kube.tls.keyring import Keyring, advance, parse_keyring
from sidestep.kube.tls.x509 import self_signed

NOW, LIFETIME, HOSTS = 1_800_000_000, 1000, ["sidestep.home.svc"]
PAIR, OTHER = (self_signed(HOSTS, LIFETIME, NOW) for _ in range(2))


def step(ring, age=0, *, settled=True, hosts=HOSTS, served=None):
    return advance(ring, served=served, hosts=hosts, lifetime=LIFETIME, now=NOW + age, settled=settled)


def test_a_young_certificate_is_left_alone():
    assert step(Keyring(PAIR), 499) == Keyring(PAIR)


def test_each_step_of_a_rotation_waits_for_the_one_before():
    staged = step(Keyring(PAIR), 501)
    assert staged.current == PAIR and staged.next.expires_at == NOW + 1501
    assert step(staged, 600, settled=False) == staged
    serving = step(staged, 600)
    assert serving == Keyring(staged.next, None, PAIR.certificate)
    assert step(serving, 700, settled=False) == serving
    assert step(serving, 700).bundle == staged.next.certificate


@settings(max_examples=30)
@given(st.lists(st.tuples(st.integers(0, 100), st.booleans()), min_size=10, max_size=40))
def test_a_party_that_is_one_step_behind_still_gets_through(steps):
    ring, age = Keyring(PAIR), 0
    for index, (seconds, settled) in enumerate(steps):
        age += seconds
        new = step(ring, age, settled=settled or index % 2 == 0)
        assert new.current.certificate in ring.bundle and ring.current.certificate in new.bundle
        assert new.current.expires_at > NOW + age
        assert parse_keyring({"data": new.data()}) == new
        ring = new


def test_an_expired_certificate_is_replaced_without_waiting():
    assert step(Keyring(PAIR, OTHER), 2000, settled=False).current.expires_at == NOW + 3000


def test_replicas_with_different_hosts_come_to_agree():
    ring = step(Keyring(PAIR), hosts=["0:0::1"], settled=False)
    assert ring.current.hosts == {"::1", *HOSTS}
    assert step(ring, settled=False) == step(ring, hosts=["0:0::1"], settled=False) == ring


def test_a_deleted_secret_starts_a_rotation_from_what_is_served():
    ring = step(None, served=PAIR)
    assert ring.current == PAIR and ring.next.key != PAIR.key


@pytest.mark.parametrize("changed", [{"key": OTHER.key}, {"key": b""}, {"certificate": b"rubbish"}])
def test_a_damaged_secret_counts_as_none(changed):
    assert parse_keyring({"data": Keyring(PAIR._replace(**changed)).data()}) is None
