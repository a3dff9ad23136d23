import pytest

from sidestep.admin.doctor.operator import judge_gates
from sidestep.admin.removal import Trace
from sidestep.kube.resources import PODS


@pytest.mark.parametrize(
    ("age", "leading", "status", "words"),
    [
        (300, True, "ok", "2 pod(s)"),
        (400, True, "error", "--watch-namespace"),
        (5, False, "error", "start the operator"),
    ],
)
def test_a_wait_is_fine_only_while_it_can_be_a_back_off(age, leading, status, words):
    pods = [Trace(PODS, "ml", name, "", {}, created_at=at) for name, at in (("new", age), ("old", 0))]
    finding = judge_gates(pods, age, leading=leading)
    assert finding.status == status and words in finding.detail and "ml/old" in finding.detail
