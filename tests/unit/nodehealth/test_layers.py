import pytest

from sidestep.model.cluster.node import Node
from sidestep.model.crds.nodehealth import (
    POD_NETWORK,
    Domain,
    Fault,
    NodeHealth,
    Override,
    Scope,
    Spec,
    State,
    Status,
)
from sidestep.model.store.store import Store
from sidestep.nodehealth.core.layers import MOST_NAMED, broken_layer, oldest_quarantines
from sidestep.nodehealth.verdict.node_verdict import NodeVerdict


@pytest.mark.parametrize(
    ("reason", "fault", "layer"),
    [
        ("DNSFails", {"name": "check:dns", "scope": POD_NETWORK}, "dns"),
        ("DiskFull", {}, "disk"),
        ("PodsCrash", {}, "containers"),
        ("Error", {"name": "probe:own", "scope": Scope(resources=("a/b",))}, "probe"),
        ("FailedCreatePodSandBox", {"scope": POD_NETWORK}, "network"),
        ("UnexpectedAdmissionError", {"scope": Scope(resources=("a/b",))}, "devices"),
        ("VolumesFail", {"scope": Scope(csi_drivers=("ebs",))}, "volumes"),
        ("UnexpectedAdmissionError", {}, "kubelet"),
    ],
)
def test_the_layer_is_that_of_the_fault_behind_the_reason(reason, fault, layer):
    faults = Fault(name="check:gpu", reason="GPUFails"), Fault(reason=reason, **fault)
    assert broken_layer(NodeVerdict(name="n0", reason=reason, faults=faults))[0] == layer


def test_only_the_oldest_quarantines_are_named_and_none_that_an_admin_has_set():
    store = Store()
    for number in range(2 * MOST_NAMED):
        name, spec = f"n{number}", Spec(domain=Domain("zone", "a") if number == 1 else None)
        spec = spec if number else Spec(override=Override.QUARANTINE)
        status = Status(state=State.QUARANTINED, reason="DNSFails", since=100 + number)
        store.nodes.put(Node(uid=name, name=name))
        store.node_health.put(NodeHealth(uid=name, name=name, spec=spec, status=status))
    found = oldest_quarantines(store, 1000)
    assert list(found.items())[:2] == [
        (("", "zone=a", "dns", "DNSFails", "pods cannot resolve names"), 899),
        (("n2", "", "dns", "DNSFails", "pods cannot resolve names"), 898),
    ]
    assert len(found) == MOST_NAMED
