"""The series that the alerts read really move. test_marks.py has those of a single node's quarantine."""

from tests.support import build
from tests.support.health import prefers
from tests.support.kube import eventually
from tests.support.world import metric


def test_refused_probes_and_then_a_bad_zone_show_in_the_gauges(world, kube):
    for number in range(9):
        world.lab.add_node(f"n{number}", zone="abc"[number // 3], fault="no-ip" if number < 3 else None)
    kube.create(build.policy(stuckAfter="1h", nodeHealth={"maxQuarantinedPercent": 40}))
    world.withdraw_right("pods", "Role")
    operator = world.operator(webhook=False)

    def gauges():
        return (
            metric(operator, "sidestep_nodes_not_quarantined", reason="ProbeRefused"),
            metric(operator, "sidestep_domains_quarantined"),
            metric(operator, "sidestep_nodes_quarantined"),
        )

    assert gauges() == (0, 0, 0)
    for name in ("n0", "n1", "n2"):
        kube.create(build.pod(name, affinity=prefers("kubernetes.io/hostname", name)))
    eventually(lambda: gauges() == (3, 0, 0))
    world.restore_rights()
    eventually(lambda: gauges() == (0, 1, 3))

    def age(**labels):
        return metric(operator, "sidestep_quarantine_age_seconds", **labels)

    eventually(lambda: age(node="", domain="topology.kubernetes.io/zone=a", layer="network"))
    world.set_policy(nodeHealth={"mode": "Disabled"})
    eventually(lambda: not age())
