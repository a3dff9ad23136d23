"""Metrics of node health. Each counter's series exist from the start, so that `increase()` sees its first."""

from prometheus_client import Counter, Gauge, Histogram

from sidestep.model.crds.nodehealth import CHECK_REASONS, Basis, Result
from sidestep.nodehealth.core.layers import MOST_NAMED, Named
from sidestep.nodehealth.core.probes import Outcome
from sidestep.nodehealth.verdict.wording import Grounds

ACCUSATIONS = Counter(
    "sidestep_node_accusations_total", "Pods whose first sign of failure accused their node."
)
PROBES = Counter("sidestep_probes_total", "Probes, by result: Passed, Failed or Inconclusive.", ["result"])
PROBE_SECONDS = Histogram(
    "sidestep_probe_duration_seconds",
    "Time from a probe's start to its result.",
    buckets=(0.1, 0.5, 1, 2, 5, 15, 60),
)
CHECKS = Counter(
    "sidestep_checks_total",
    "Results of checks, by check (containers, disk, fork, peer, service, dns or gpu) and result. A check "
    "pod is one probe, and has a result for each of its checks. Skipped counts as Inconclusive.",
    ["check", "result"],
)
QUARANTINES = Counter(
    "sidestep_quarantines_total",
    "Quarantines of nodes and domains begun, by basis: Probe, Pods or Admin.",
    ["basis"],
)
PODS_LOST = Counter(
    "sidestep_quarantine_pods_lost_total", "Pods lost to the fault of a quarantined node or domain."
)
CHECK_PODS_LOST = Counter(
    "sidestep_check_quarantine_pods_lost_total",
    "Of the pods lost, those in a quarantine that a check began, by that check.",
    ["check"],
)
PODS_STEERED = Counter(
    "sidestep_quarantine_pods_steered_total", "Pods kept off at least one quarantined node or domain."
)
NODES = Gauge("sidestep_nodes_quarantined", "Nodes that are quarantined, alone or with their zone or pool.")
NODES_BY_CHECK = Gauge(
    "sidestep_check_nodes_quarantined",
    "Of the quarantined nodes, those that fail a check, by the lowest layer that fails.",
    ["check"],
)
CONTROLS_FAILED = Gauge(
    "sidestep_check_nodes_controls_failed",
    "Nodes that have failed a check in the last hour and are not blamed, since their controls failed it too.",
    ["check"],
)
WITHOUT_IMAGE = Gauge(
    "sidestep_check_nodes_without_image",
    "Nodes whose last check pod, within the hour, got no image.",
)
PREFERRED_AGAINST = Gauge(
    "sidestep_nodes_preferred_against",
    "Nodes to which some new pods prefer others, by grounds: Doubt, Experiment or FailsOnlyThere.",
    ["grounds"],
)
DOMAINS = Gauge("sidestep_domains_quarantined", "Zones and pools that are quarantined.")
OLDEST = Gauge(
    "sidestep_quarantine_oldest_age_seconds",
    "The age of the oldest quarantine that no admin has set; 0 if none.",
)
AGES = Gauge(
    "sidestep_quarantine_age_seconds",
    f"The age of each of the {MOST_NAMED} oldest quarantines that no admin has set, of a node or a domain. "
    "The layer is a check, or else kubelet, network, devices, volumes or probe; problem says it in words.",
    Named._fields,
)
HELD_BACK = Gauge(
    "sidestep_nodes_not_quarantined",
    "Accused nodes with no verdict or no quarantine, by reason: ProbeRefused, ControlsFailed, CapReached or "
    "NoControls. A check that fails on its controls is not counted here.",
    ["reason"],
)
UNPROVEN = Gauge("sidestep_nodes_unproven", "Nodes that have Sidestep's start-up taint.")
MARKS_FORBIDDEN = Gauge(
    "sidestep_node_marks_forbidden",
    "1 on a leader that is refused a change of a node's taints or conditions.",
)
READY = Gauge(
    "sidestep_node_health_ready", "0 while the policy's condition NodeHealthReady is, or would be, False."
)

for _result in Result:
    PROBES.labels(_result)
for _basis in Basis:
    QUARANTINES.labels(_basis)
for _grounds in Grounds:
    PREFERRED_AGAINST.labels(_grounds)
for _check in CHECK_REASONS:
    for _metric in (CHECK_PODS_LOST, NODES_BY_CHECK, CONTROLS_FAILED):
        _metric.labels(_check)
    for _result in Result:
        CHECKS.labels(_check, _result)


def count_probe(outcome: Outcome, seconds: float) -> None:
    PROBES.labels(outcome.result).inc()
    PROBE_SECONDS.observe(seconds)
    for check, found in outcome.checks.items():
        CHECKS.labels(check, found.result).inc()
