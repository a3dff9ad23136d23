"""How many pods need a place, which the Store keeps count of as pods come and go."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sidestep.model.workloads.workload import workload_of
from sidestep.scheduling.fit import places_needed
from tests.support.scene import Scene

STATES = st.fixed_dictionaries(
    {
        "node": st.sampled_from(["", "n0"]),
        "phase": st.sampled_from(["Pending", "Running", "Failed"]),
        "deleted_at": st.sampled_from([0.0, 1.0]),
    },
    optional={"controller": st.none()},
)


@pytest.mark.parametrize(
    "workload", [{}, {"kind": "StatefulSet"}, {"job": {"parallelism": 1}}, {"job": {"parallelism": 4}}]
)
@given(changes=st.lists(st.tuples(st.sampled_from("abcde"), st.none() | STATES), max_size=20))
def test_places_needed_agrees_with_a_count_of_the_siblings(workload, changes):
    scene = Scene(1, **workload)
    for uid, state in changes:
        if state is None:
            scene.store.pods.remove(uid, final=False)
        else:
            scene.pod(uid=uid, name=uid, **state)
    ours = [pod for pod in scene.store.pods if pod.controller]

    for pod in (*ours, scene.draft()):
        others = [other for other in ours if other.uid != pod.uid and (other.live or "kind" in workload)]
        wanted = max(1 + len(others), workload.get("job", {}).get("parallelism", 0))
        placed = sum(bool(other.live and other.node) for other in others)
        found = workload_of(pod, (scene.owner,), scene.store, scene.now)
        assert places_needed(pod, found, scene.store) == wanted - placed
