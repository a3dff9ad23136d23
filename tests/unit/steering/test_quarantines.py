"""What a quarantine does to a workload's pods and to its Detour."""

import asyncio
from unittest import mock

import jsonpatch
import pytest
from msgspec.structs import replace

from sidestep.kube.client import ApiError
from sidestep.model.base import names
from sidestep.model.base.conditions import condition
from sidestep.model.base.quantity import ONE
from sidestep.model.base.selectors import Requirement, only_node
from sidestep.model.cluster.claim import Claim, Consumer
from sidestep.model.cluster.device_slice import DeviceSlice
from sidestep.model.cluster.namespace import Namespace
from sidestep.model.crds.nodehealth import (
    Domain,
    Doubt,
    NodeHealth,
    Override,
    Reason,
    Scope,
    Spec,
    State,
    Status,
)
from sidestep.model.pods.containers import Trouble
from sidestep.model.pods.exclusions import PREFERRED, parse_exclusions, without
from sidestep.model.pods.placement import Placement
from sidestep.model.pods.pod import PodClaim, parse_pod
from sidestep.nodehealth.verdict.quarantine import quarantines
from sidestep.steering.controller.webhook import review
from sidestep.steering.core.node_match import nodes_to_label, policy_status
from sidestep.steering.core.patches import creation_patch
from tests.support import build
from tests.support.health import PREFERS_N0
from tests.support.scene import REJECTED, Scene
from tests.unit.steering.rig import Rig

ZONE = Domain("zone", "a")


def in_zone(scene, *nodes):
    for name in nodes:
        scene.node(name, labels={names.HOSTNAME_LABEL: name, "zone": "a"})


def created(scene, body=None):
    body = body or build.pod("web")
    pod, workload, _, _ = scene.member(replace(parse_pod(body), namespace="ns", controller=scene.owner.ref))
    return jsonpatch.apply_patch(
        body, creation_patch(body, pod, workload, None, scene.store, scene.now, may_gate=True)
    )


def fill(scene, *nodes):
    for name in nodes:
        scene.running(name, namespace="other", controller=None, requests={"cpu": 4 * ONE})


def test_a_pod_that_cannot_be_replaced_must_wait_for_room_whatever_the_percentage():
    scene = Scene(job={"limit": 0}, maxAvoidedPercent=25)
    fill(scene, "n3")
    for name in ("n0", "n1", "n2"):
        scene.quarantine(name)
    assert scene.avoidance()[:2] == (("n0", "n1", "n2"), ())
    scene.quarantine("n3")
    assert scene.avoidance()[:3] == (("n0", "n1", "n2"), ("n3",), "it must keep one eligible node")


def test_only_pods_in_scope_that_could_use_the_node_get_a_term():
    scene = Scene()
    scene.quarantine("n0", scope=Scope(resources=("gpu",)))
    scene.quarantine("n1")
    scene.node("n1", cordoned=True)
    assert scene.avoidance().required == ("n1",)
    pinned = Placement(labels=(Requirement(names.HOSTNAME_LABEL, "In", ("n2", "n3")),))
    assert scene.avoidance(placement=pinned)[:2] == ((), ())
    assert scene.avoidance(placement=Placement(opaque="it has a pod affinity"))[:2] == ((), ("n1",))


def test_the_last_node_with_a_dra_driver_stays():
    scene = Scene()
    for name in ("n0", "n1"):
        scene.store.slices.put(DeviceSlice(name=name, uid=name, node=name, driver="gpu", pool=name))
        scene.quarantine(name)
    assert scene.avoidance(claims=(PodClaim("", "gpu"),))[:2] == (("n0",), ("n1",))


def test_a_domain_is_avoided_by_its_label_and_stripped_from_a_clone():
    scene = Scene()
    in_zone(scene, "n0", "n1")
    scene.quarantine("n0")
    scene.quarantine(domain=ZONE)
    body = created(scene)
    exclusions = parse_pod(body).exclusions
    assert exclusions.required_by == (Requirement("zone", "NotIn", ("a",)),)
    assert (exclusions.domains, exclusions.nodes) == ((ZONE.record_name,), ())
    scene.release("n0")
    scene.release(ZONE.record_name)
    clone = created(scene, body)
    assert not clone["spec"].get("affinity") and not clone["metadata"].get("annotations")


@pytest.mark.parametrize(("mode", "health"), [("observe", "Enforce"), ("enforce", "Observe")])
def test_both_modes_must_enforce(mode, health):
    scene = Scene(mode=mode, nodeHealth={"mode": health})
    scene.quarantine("n0")
    assert "affinity" not in created(scene)["spec"]
    scene.stuck("n0")
    assert scene.verdicts() == ["Observe" if mode == "observe" else "evict"]
    assert scene.avoided == ["n0"]


@pytest.mark.parametrize("target", [{"name": "n0"}, {"domain": ZONE}])
def test_failures_on_a_quarantined_node_need_no_detour(target):
    scene = Scene()
    in_zone(scene, "n0")
    scene.running("n0")
    scene.pod("n0", troubles=(Trouble("CreateContainerConfigError", 'secret "x" not found'),))
    scene.stuck("n0")
    scene.quarantine(**target)
    assert scene.reject("n0").detour.empty
    assert scene.verdicts() == ["evict"]
    assert scene.detour.empty


def test_a_blocked_eviction_and_a_back_off_are_stored():
    scene = Scene(job={"limit": 0})
    scene.quarantine("n0")
    scene.stuck("n0")
    assert scene.verdicts() == ["JobHasNoSpareRetry"]
    assert scene.avoided == ["n0"]

    scene = Scene(1)
    scene.quarantine("n0")
    detour = scene.reject("n0").detour
    assert detour.backoffs and not detour.nodes


@pytest.mark.parametrize("target", [{"name": "n0"}, {"domain": ZONE}])
def test_an_unschedulable_pod_is_replaced_after_the_release(target):
    scene = Scene()
    in_zone(scene, "n0")
    scene.quarantine(**target)
    known_since, scene.now = scene.now, scene.now + 60
    scene.pod(annotations=parse_pod(created(scene)).annotations, unscheduled=Trouble("Unschedulable"))
    assert scene.verdicts() == []
    scene.release(target.get("name") or ZONE.record_name)
    assert scene.verdicts(known_since=known_since, released_at=scene.now) == ["evict"]
    assert scene.verdicts(known_since=known_since) == ["InheritedExclusion"]


def test_under_karpenter_a_hostname_needs_room_but_a_label_does_not():
    scene = Scene(3)
    scene.store.karpenter = True
    in_zone(scene, "n1")
    scene.quarantine("n0")
    scene.quarantine(domain=ZONE)
    assert set(scene.avoidance().required) == {"n0", "zone=a"}
    fill(scene, "n2")
    assert scene.avoidance()[:2] == (("zone=a",), ())
    assert nodes_to_label(scene.store, scene.now) == {"n0"}
    scene.node("n0", labels={names.HOSTNAME_LABEL: "n0", names.NODE_LABEL: "1"})
    assert set(scene.avoidance().required) == {"n0", "zone=a"}


@pytest.mark.parametrize(("karpenter", "own", "ours"), [(False, 50, 100), (True, 50, 49), (True, 1, 1)])
def test_under_karpenter_our_preferred_term_comes_after_the_users(karpenter, own, ours):
    scene = Scene(1)
    scene.store.karpenter = karpenter
    in_zone(scene, "n0")
    scene.quarantine(domain=ZONE)
    affinity = {"nodeAffinity": {PREFERRED: [{**PREFERS_N0["nodeAffinity"][PREFERRED][0], "weight": own}]}}
    body = created(scene, build.pod("web", affinity=affinity))
    assert [term["weight"] for term in body["spec"]["affinity"]["nodeAffinity"][PREFERRED]] == [own, ours]
    assert without(body["spec"]["affinity"], parse_pod(body).exclusions) == affinity


def test_a_preferred_term_of_the_first_release_is_still_stripped():
    requirement = '{"key":"kubernetes.io/hostname","operator":"In","values":["n0"]}'
    assert (
        without(PREFERS_N0, parse_exclusions(f'{{"preferred":["n0"],"preferredBy":[{requirement}]}}')) == {}
    )


@pytest.mark.parametrize("karpenter", [False, True])
def test_a_node_group_is_labelled_only_for_karpenter(karpenter):
    scene = Scene(nodeMatch="Label")
    scene.store.karpenter = karpenter
    scene.node("n0", labels={names.HOSTNAME_LABEL: "n0", "eks.amazonaws.com/nodegroup": "a"})
    scene.store.detours.put(replace(scene.reject("n0").detour, uid="detour"))
    assert bool(nodes_to_label(scene.store, scene.now)) == karpenter


def test_the_default_policy_shows_other_features_conditions():
    policy, ready = (
        Scene().store.policies.named("", "default"),
        condition("NodeMatchReady", True, "Ready", ""),
    )
    status = policy_status(policy, ready, 0, others=[condition("NodeHealthReady", True, "Ready", "")])
    assert [c["type"] for c in status["conditions"]] == ["Valid", "NodeMatchReady", "NodeHealthReady"]


def test_cached_quarantines_follow_time_and_nodes():
    scene = Scene()
    scene.quarantine("n0")
    record = scene.store.node_health.named("", "n0")
    scene.store.node_health.put(replace(record, spec=Spec(override=Override.TRUST, until=scene.now + 5)))
    assert [len(quarantines(scene.store, scene.now + later)) for later in (1, 4, 5, 6, 1, 6)] == [
        0,
        0,
        1,
        1,
        0,
        1,
    ]
    scene.store.nodes.remove(scene.store.nodes.named("", "n0").uid)
    assert not quarantines(scene.store, scene.now + 6)


def admit(rig, **spec):
    body, ref = build.pod("web", **spec), rig.owner.ref
    owner = {"apiVersion": ref.api_version, "kind": ref.kind, "name": ref.name, "uid": ref.uid}
    body["metadata"]["ownerReferences"] = [{**owner, "controller": True}]
    request = {"object": body, "namespace": "ns", "operation": "CREATE", "dryRun": True}
    gates = mock.Mock(would_be_lifted=lambda namespace: True)
    return review(rig.runtime, rig.cache, request, gates=gates, admission=rig.admission)


def test_the_webhook_reads_an_owner_once_and_only_for_a_pod_that_is_concerned():
    rig = Rig()
    rig.quarantine("n0")

    async def run():
        assert not (await admit(rig, nodeSelector={names.HOSTNAME_LABEL: "n1"})).patch
        assert not rig.api.gets
        assert (await admit(rig)).patch and (await admit(rig)).patch
        assert rig.api.gets == ["web"]

    rig.clock.run(run())


@pytest.mark.parametrize("slow", [True, False])
def test_a_pod_is_not_steered_while_its_owner_cannot_be_read_since_that_may_have_opted_out(slow):
    rig = Rig()
    rig.quarantine("n0")
    rig.store.namespaces.put(Namespace(name="ns", uid="ns", annotations=build.STEER))
    rig.api.down = ApiError(500, "down")
    if slow:
        rig.api.get = lambda *_, **__: asyncio.sleep(5)
    with pytest.raises(TimeoutError if slow else ApiError):  # The webhook's server then admits it unchanged.
        rig.clock.run(admit(rig))


@pytest.mark.parametrize(("holder_is", "required"), [("live", ()), ("deleted", ("n0",)), ("gone", ("n0",))])
def test_a_replacement_is_steered_though_the_watch_still_shows_its_claim_as_held(holder_is, required):
    rig = Rig()
    rig.quarantine("n0")
    holder = rig.pod("n0", claims=(PodClaim("gpu"),))
    held = {"allocated": True, "reach": only_node("n0"), "consumers": (Consumer("pods", "", holder.uid),)}
    rig.store.claims.put(Claim(name="gpu", namespace="ns", uid="gpu", **held))
    meta = {"name": holder.name, "namespace": "ns", "uid": holder.uid, "resourceVersion": "2"}
    if holder_is != "gone":
        deleted = {"deletionTimestamp": "2027-01-15T08:00:00Z"} if holder_is == "deleted" else {}
        rig.api.owners[holder.name] = {"metadata": meta | deleted, "spec": {"nodeName": "n0"}}
    patch = rig.clock.run(admit(rig, resourceClaims=[{"name": "gpu", "resourceClaimName": "gpu"}])).patch
    [annotations] = [op["value"] for op in patch if op["path"] == "/metadata/annotations"]
    assert parse_exclusions(annotations[names.EXCLUSIONS]).required == required


def probing_rig():
    rig = Rig()
    rig.store.policy_conditions["NodeHealthReady"] = condition("NodeHealthReady", True, "Ready", "")
    status = Status(state=State.SUSPECT, reason=Reason.PROBING)
    rig.store.node_health.put(NodeHealth(name="n0", uid="n0", status=status))
    return rig


def test_a_storm_of_workloads_writes_no_detour_if_the_quarantine_follows():
    rig, steered = probing_rig(), []
    owners = [rig.another_owner(f"w{number}", "enforce") for number in range(100)]
    rig.run_for(
        20,
        (1, lambda: [rig.pod("n0", controller=owner, **REJECTED) for owner in owners]),
        (1.1, lambda: steered.extend(rig.cache.in_force(("ns", owner)) for owner in owners)),
        (4, lambda: rig.quarantine("n0")),
    )
    assert len(steered) == 100 and all(steered)
    assert not rig.api.writes
    assert not rig.cache.concerns("ns") and not list(rig.failures)


def test_a_later_failure_on_another_node_waits_for_that_nodes_probe_too():
    rig = probing_rig()
    second = replace(rig.store.node_health.named("", "n0"), name="n1", uid="n1")
    rig.run_for(
        20,
        (1, lambda: rig.pod("n0", **REJECTED)),
        (5, lambda: rig.pod("n1", **REJECTED)),
        (6, lambda: rig.store.node_health.put(second)),
        (8, lambda: rig.quarantine("n0")),
        (13, lambda: rig.quarantine("n1")),
    )
    assert not rig.api.writes and not rig.cache.concerns("ns")


def test_the_write_waits_longer_once_a_probe_has_failed():
    rig = probing_rig()
    record = rig.store.node_health.named("", "n0")
    rig.store.node_health.put(replace(record, status=replace(record.status, doubt=Doubt(until=rig.now + 60))))
    rig.run_for(35, (1, lambda: rig.pod("n0", **REJECTED)))
    assert rig.api.writes[0] == pytest.approx(31, abs=0.6)


@pytest.mark.parametrize(("failures", "written_at"), [((1,), 11), ((1, 2.1, 3.1), 3.1)])
def test_the_write_waits_no_longer_than_a_probe_or_two_more_failures(failures, written_at):
    rig = probing_rig()
    rig.run_for(12, *[(at, lambda: rig.pod("n0", **REJECTED)) for at in failures])
    assert rig.api.writes[0] == pytest.approx(written_at, abs=0.6)
    assert rig.stored.nodes[0].failures == len(failures)


@pytest.mark.parametrize(
    ("nodes", "written"),
    [("n0 n1 n2", False), ("n0 n1 n2 n1", False), ("n0 n1 n1 n1", True), ("n0 n1 n0 n1", True)],
)
def test_only_more_failures_on_the_same_nodes_end_the_wait(nodes, written):
    rig = probing_rig()
    for name in ("n1", "n2"):
        rig.store.node_health.put(replace(rig.store.node_health.named("", "n0"), name=name, uid=name))
    steps = enumerate(nodes.split(), start=1)
    rig.run_for(6, *[(at, lambda node=node: rig.pod(node, **REJECTED)) for at, node in steps])
    assert bool(rig.api.writes) == written


def test_a_replacement_that_missed_the_webhook_is_not_evicted_in_turn():
    rig = Rig(stuckAfter="5s")

    async def evict(pod, enforcing):
        rig.store.pods.remove(pod.uid)
        rig.stuck("n0")
        return True

    rig.api.evict = mock.AsyncMock(side_effect=evict)
    rig.quarantine("n0")
    rig.stuck("n0")
    rig.run_for(60)
    assert rig.api.evict.await_count == 1
    assert "ReplacementNotSteered" in [c.reason for c in rig.stored.conditions]
