from tests.support import build
from tests.support.kube import Refused, eventually
from tests.unit.model.test_selectors import INVALID, LABELS, VALID, matches


def test_a_term_matches_only_if_kubernetes_accepts_it_and_schedules_by_it(world, kube):
    world.lab.add_node("n0", labels=LABELS)
    expected = {}
    for number, term in enumerate([*VALID, *INVALID]):
        required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}
        try:
            kube.create(build.pod(f"p{number}", affinity={"nodeAffinity": required}))
            expected[f"p{number}"] = matches(term)
        except Refused as refusal:
            assert refusal.status == 422 and not matches(term), term

    def scheduled():
        return {
            pod["metadata"]["name"]: condition["status"] == "True"
            for pod in kube.pods()
            for condition in pod["status"].get("conditions", ())
            if condition["type"] == "PodScheduled"
        }

    eventually(lambda: len(scheduled()) == len(expected))
    eventually(lambda: sum(scheduled().values()) >= len(VALID))
    assert scheduled() == expected
