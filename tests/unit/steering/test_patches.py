import jsonpatch
import msgspec
from hypothesis import given, settings
from hypothesis import strategies as st

from sidestep.model.pods.exclusions import NO_EXCLUSIONS, without
from sidestep.model.pods.placement import parse_placement
from sidestep.model.pods.pod import parse_pod
from sidestep.steering.core.avoidance import Avoidance
from sidestep.steering.core.patches import creation_patch, steer
from tests.support import build
from tests.support.affinities import affinities, matching, node_sets, store_of_nodes
from tests.support.scene import Scene

STORE = store_of_nodes()


@settings(max_examples=300)
@given(affinities, node_sets, node_sets, node_sets)
def test_a_steered_pod_matches_what_it_did_less_the_avoided_nodes(affinity, required, preferred, later):
    avoidance = Avoidance(required, preferred)
    once, exclusions = steer(affinity, NO_EXCLUSIONS, avoidance, STORE)
    assert matching(once) == matching(affinity) - set(required)
    assert steer(once, exclusions, avoidance, STORE) == (once, exclusions)

    more, exclusions = steer(once, exclusions, Avoidance((*required, *later)), STORE)
    assert matching(more) == matching(affinity) - {*required, *later}
    assert without(more, exclusions).get("nodeAffinity", {}) == (affinity or {}).get("nodeAffinity", {})


@settings(max_examples=300)
@given(affinities, node_sets, node_sets, node_sets, st.booleans())
def test_a_release_label_opens_its_nodes_and_none_that_the_user_ruled_out(
    affinity, required, later, released, karpenter
):
    store, key = store_of_nodes(), "sidestep.dev/released-x"
    store.karpenter = karpenter
    once, exclusions = steer(affinity, NO_EXCLUSIONS, Avoidance(required or ("plain",), release=key), store)
    more, exclusions = steer(once, exclusions, Avoidance((*exclusions.required, *later)), store)
    excluded = set(exclusions.required)
    assert matching(more) == matching(affinity) - excluded
    assert matching(more, dict.fromkeys(released, key)) == matching(affinity) - (excluded - set(released))
    assert without(more, exclusions).get("nodeAffinity", {}) == (affinity or {}).get("nodeAffinity", {})


def admit(scene, body):
    pod = parse_pod({**body, "metadata": {**body["metadata"], "namespace": "ns"}})
    workload = scene.member(scene.draft()).workload
    return jsonpatch.apply_patch(
        body, creation_patch(body, pod, workload, scene.detour, scene.store, scene.now, may_gate=True)
    )


def test_a_clone_of_a_steered_pod_gets_todays_exclusions_and_not_its_models():
    scene = Scene()
    scene.reject("n0")
    steered = admit(scene, build.pod("web"))
    assert steered["metadata"]["annotations"]["sidestep.dev/avoided-nodes"] == "n0"
    assert admit(scene, steered) == steered

    scene.step(181)
    assert admit(scene, steered)["spec"] == build.pod("web")["spec"]
    scene.reject("n1")
    assert admit(scene, steered) == admit(scene, build.pod("web")) != steered


def test_a_pod_is_left_alone_if_our_annotations_would_make_it_invalid():
    scene = Scene()
    scene.reject("n0")
    body = build.pod("web", {"big": "x" * (256 * 1024 - 10)})
    assert admit(scene, body) == body


def test_steered_pods_share_the_placement_that_their_author_wrote():
    def placement(*avoided):
        affinity, exclusions = steer(None, NO_EXCLUSIONS, Avoidance(avoided), STORE)
        return parse_placement({"affinity": affinity}, msgspec.json.encode(exclusions).decode())

    assert placement("plain") is placement("plain", "other") is parse_placement({}, None)
