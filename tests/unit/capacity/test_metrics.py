import random

from prometheus_client import REGISTRY

from sidestep.capacity.controller.metrics import export
from sidestep.capacity.core.summary import summarise
from sidestep.capacity.core.tally import Tally
from tests.unit.capacity.objects import GPU, node, store_of

TYPE = "node.kubernetes.io/instance-type"


def test_the_gauges_hold_the_last_summary_alone_whatever_came_before():
    chance = random.Random(1)
    for _ in range(50):
        types = chance.sample("abcd", chance.randint(0, 3))
        offered = {t: {r: chance.randint(1, 2) for r in chance.sample(["cpu", GPU], 1)} for t in types}
        nodes = [node(t, {r: str(n) for r, n in offered[t].items()}, labels={TYPE: t}) for t in types]
        tally = Tally(store_of(nodes))
        tally.settle()
        export(summarise(tally))
        (family,) = (f for f in REGISTRY.collect() if f.name == "sidestep_capacity_by_instance_type")
        shown = {
            (s.labels["instance_type"], s.labels["resource"]): s.value
            for s in family.samples
            if s.labels["figure"] == "allocatable"
        }
        assert shown == {(t, r): n for t in types for r, n in offered[t].items()}
