from types import SimpleNamespace

from prometheus_client import REGISTRY

from sidestep.claims.controller import metrics
from sidestep.claims.controller.cases import Cases
from sidestep.claims.controller.reconciler import Reconciler
from sidestep.claims.core.findings import REPAIRABLE, Reason
from sidestep.kube.resources import Resource
from sidestep.model.store.outages import LONGEST_RECOVERY, Outages
from sidestep.model.store.store import Store
from tests.support.clock import START, FakeClock
from tests.unit.claims.records import GHOST, claim, pod


def stale_reservation():
    """Gives the Cases, the Store, the events, and a function that judges the claim at a given second."""
    clock, store, events = FakeClock(), Store(), []

    async def no_owners(namespace, ref, **options):
        return ()

    runtime = SimpleNamespace(
        store=store,
        clock=clock,
        owners=SimpleNamespace(chain=no_owners),
        writer=SimpleNamespace(
            event=lambda about, namespace, reason, message, warning: events.append(reason)
        ),
    )
    cases = Cases(runtime, Resource("resource.k8s.io", "v1", "resourceclaims", "ResourceClaim"), print)
    store.claims.put(claim(GHOST, annotations={"sidestep.dev/resource-claims": "enforce"}))

    def after(seconds):
        clock.elapsed = seconds
        return clock.run(cases.judge("ns", "gpu"))

    return cases, store, events, after


def test_an_outage_does_not_count_towards_the_minute():
    cases, store, _, after = stale_reservation()
    store.outages = Outages(lambda: START)
    store.outages.on_contact(START - 100, START + 10, trusted_until=START + 13)
    store.outages.on_contact(START + 110, START + 1000, trusted_until=START + 1000)
    assert not after(0).due
    assert not after(60 + 100 + LONGEST_RECOVERY - 1).due
    assert after(60 + 100 + LONGEST_RECOVERY).due
    cases.close_all()


def test_a_finding_is_due_once_it_has_lasted_a_minute():
    cases, _, events, after = stale_reservation()
    assert not after(0).due
    assert (after(59).again, events) == (1, [])
    assert (after(60).due, events) == ({(Reason.STALE, GHOST)}, ["StaleReservation"])
    cases.close_all()
    assert not after(61).due


def test_every_series_exists_before_its_first_increment():
    metrics.initialise()
    series = [
        *(("sidestep_claim_findings", {"reason": reason}) for reason in Reason),
        *(("sidestep_claim_repairs_total", {"reason": reason}) for reason in REPAIRABLE),
        *(
            ("sidestep_claim_repairs_abandoned_total", {"cause": cause})
            for cause in ("overturned", "conflict")
        ),
    ]
    assert {REGISTRY.get_sample_value(*one) for one in series} == {0}


def test_a_deleted_pod_is_remembered_only_while_a_claim_is_reserved_for_it():
    clock, store, holder = FakeClock(), Store(), pod()
    source = SimpleNamespace(resource=Resource("resource.k8s.io", "v1", "resourceclaims", "ResourceClaim"))
    departed = Reconciler(SimpleNamespace(store=store, clock=clock), source)._cases.departed
    store.pods.put(holder)
    store.claims.put(claim(holder))
    store.pods.remove(holder.uid)
    store.claims.put(claim(holder, GHOST), force=True)
    assert dict(departed) == {holder.uid: holder}
    store.claims.put(claim(GHOST), force=True)
    assert not departed
