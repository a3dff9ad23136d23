import itertools

from hypothesis import given, settings

from sidestep.model.pod import parse_pod
from sidestep.steering.core.avoidance import Avoidance
from sidestep.steering.core.patches import gated_patch
from tests.support import build
from tests.support.affinities import affinities, matching, node_sets, store_of_nodes
from tests.support.steering import GATE


def test_the_api_server_accepts_steered_affinities_on_create_and_as_patches(kube):
    # The pod collector deletes by name, and could hit the next pod of the same one.
    store, names = store_of_nodes(), (f"gated-{number}" for number in itertools.count())

    def patch(body, avoidance, lift=()):
        operations = gated_patch(body, parse_pod(body), avoidance, lift, lambda name: False, store)
        return kube.patch("Pod", body["metadata"]["name"], operations)

    @settings(max_examples=60)
    @given(affinities, node_sets, node_sets, node_sets)
    def check(affinity, required, preferred, later):
        name = next(names)
        try:
            body = kube.create(build.pod(name, affinity=affinity, schedulingGates=GATE))
            once = patch(body, Avoidance(required, preferred))
            kube.create(build.pod("new", affinity=once["spec"].get("affinity")), dryRun="All")
            twice = patch(once, Avoidance((*required, *later)), lift=["sidestep.dev/steer"])
        finally:
            kube.delete("Pod", name)
        assert matching(twice["spec"].get("affinity")) == matching(affinity) - {*required, *later}
        assert "schedulingGates" not in twice["spec"]

    check()
