"""Every field that an earlier release stored is still read."""

import re

import pytest
from msgspec.structs import replace

from sidestep.capacity.core.stored import next_body, parse_stored
from sidestep.claims.core.report import dump_report, parse_report, report_status
from sidestep.history.core.stored import dump_history, parse_history
from sidestep.model.base.modes import Mode
from sidestep.model.base.selectors import Requirement
from sidestep.model.crds.detour import dump_detour, parse_detour
from sidestep.model.crds.health_settings import AdminProbe, HealthSettings
from sidestep.model.crds.nodehealth import dump_node_health, parse_node_health
from sidestep.model.crds.policy import NodeMatch, Rule, RuleVerdict, Settings, parse_policy
from sidestep.model.crds.workload_kinds import Finished, PodSetPaths, WorkloadKind
from sidestep.model.pods.tools import GroupRule
from sidestep.quota.core.ledger import ledger_body, parse_ledger
from tests.support.stored import (
    CAPACITY,
    CLAIM_REPORT,
    DETOUR,
    DOMAIN_HEALTH,
    HISTORY,
    INVALID_POLICY,
    LEDGER,
    NEWER_DETOUR,
    NEWER_POLICY,
    NODE_HEALTH,
    POLICY,
    lost,
)


def test_a_missing_or_changed_field_is_noticed():
    stored = {"status": {"nodes": [{"name": "n0", "failures": 2, "repeats": 0}]}}
    current = {"status": {"nodes": [{"name": "n0", "failures": 1, "new": True}]}}
    assert lost(stored, current) == {"/status/nodes/0/failures": 2, "/status/nodes/0/repeats": 0}


def test_a_detour_is_written_back_whole():
    detour = parse_detour(DETOUR)
    assert [record.name for record in (*detour.nodes, *detour.ended)] == ["n2", "n1", "n0"]
    assert detour.backoffs and detour.last_eviction_at
    # The stored status was written over the generation before.
    assert not lost(DETOUR, dump_detour(replace(detour, generation=detour.generation - 1)))


def test_a_detour_with_trials_and_refusals_is_written_back_whole():
    detour = parse_detour(NEWER_DETOUR)
    assert detour.trials and detour.refusals and detour.moving_until and detour.mode_source
    assert not lost(NEWER_DETOUR, dump_detour(replace(detour, generation=detour.generation - 1)))


@pytest.mark.parametrize("body", [NODE_HEALTH, DOMAIN_HEALTH], ids=["node", "domain"])
def test_a_node_health_is_written_back_whole(body):
    health = parse_node_health(body)
    assert health.status.open_incident and health.status.scope.pod_network == (body is NODE_HEALTH)
    assert not lost(body, dump_node_health(health.name, health.spec, health.status))


def test_a_history_is_written_back_with_all_its_counts():
    status = parse_history(HISTORY).status
    assert len(status.checkpoint.undecided) == 3
    # An undecided loss no longer has the fields by which its quarantine was guessed.
    dropped = lost(HISTORY, dump_history(status))
    assert all(re.match(r"/status/checkpoint/undecided/\d/(since|crashed|uses)", path) for path in dropped)


def test_the_capacity_and_a_claim_report_are_written_back_whole():
    capacity, report = parse_stored(CAPACITY), parse_report(CLAIM_REPORT)
    assert capacity.updated_at and not lost(CAPACITY, next_body(None, capacity.status, capacity.updated_at))
    assert report.entries and not lost(CLAIM_REPORT, dump_report("ns", report_status(report.entries)))


def test_a_ledger_is_written_back_whole():
    ledger = parse_ledger(LEDGER)
    assert [entry.name for entry in ledger.entries] == ["db", "etl"]
    assert not lost(LEDGER, ledger_body(ledger, ledger.entries))


def test_every_field_of_a_policy_takes_effect():
    policy = parse_policy(POLICY)
    (rule,) = policy.settings.rules
    assert not policy.problem and policy.good_spec == POLICY["spec"]
    assert rule.message("a CUDA failure") and not rule.message("CUDA is fine")
    assert replace(rule, message=None) == Rule(
        name="cuda",
        verdict=RuleVerdict.AVOID_IF_RUNNING_ELSEWHERE,
        pod_reasons=frozenset({"UnexpectedAdmissionError"}),
        container_reasons=frozenset({"StartError"}),
        exit_codes=frozenset({42, 128}),
        event_reasons=frozenset({"FailedMount"}),
        after=20,
    )
    assert policy.settings == Settings(
        mode=Mode.OBSERVE,
        namespace_selector=(
            Requirement("team", "In", ("ml",)),
            Requirement("tier", "NotIn", ("test", "dev")),
        ),
        avoid_for=300,
        max_avoid_for=5400,
        stuck_after=45,
        max_avoided_percent=25,
        evict=False,
        evictions_per_minute=7,
        extra_owner_kinds=frozenset({"Workflow.argoproj.io"}),
        rules=(rule,),
        node_match=NodeMatch.LABEL,
        suspect_after=5,
        claims_after=90,
        release_idle_claims=True,
    )


def test_every_newer_field_of_a_policy_takes_effect():
    policy = parse_policy(NEWER_POLICY)
    assert not policy.problem and policy.good_spec == NEWER_POLICY["status"]["lastGoodSpec"]
    probe = AdminProbe(
        name="cuda",
        template={"spec": {"containers": [{"name": "c", "image": "cuda"}]}},
        node_selector={"gpu": "yes"},
        resources={"nvidia.com/gpu": "2"},
        timeout=300,
    )
    kind = WorkloadKind(
        api_version="example.com/v1",
        kind="Training",
        resource="trainings",
        pod_sets=(
            PodSetPaths(for_each="spec.roles", template="template", counts=("replicas",), default_count=0),
        ),
        suspend="spec.suspend",
        finished=Finished(conditions=("Done",), field="status.phase", values=("Failed",)),
        pod_label="example.com/training",
    )
    assert policy.settings == Settings(
        crashes=Mode.ENFORCE,
        hung_after=1200,
        group_by=(GroupRule("etl", ("dag", "task")),),
        quota_kinds=(kind,),
        node_health=HealthSettings(
            mode=Mode.OBSERVE,
            max_quarantined_percent=10,
            domain_labels=("rack",),
            probes=(probe,),
            probe_image="registry.example/absent:1",
            probe_new_nodes=True,
            node_condition=True,
            taint=True,
            repair_after=1800,
        ),
    )


def test_an_invalid_policy_keeps_its_last_good_spec():
    policy = parse_policy(INVALID_POLICY)
    assert "not an RE2 pattern" in policy.problem
    assert (policy.settings.mode, policy.settings.avoid_for) == (Mode.ENFORCE, 420)
    assert policy.settings.rules[0].message("the disk full error")
    assert [(c.type, c.status, c.reason) for c in policy.conditions] == [("Valid", "False", "InvalidSpec")]
    assert policy.good_spec == INVALID_POLICY["status"]["lastGoodSpec"]
