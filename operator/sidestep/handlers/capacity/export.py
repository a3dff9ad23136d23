"""Sets the gauges from the summary that ClusterCapacity holds, so that the two cannot disagree."""

from collections.abc import Mapping

from prometheus_client import Gauge

from sidestep.capacity.figures import State
from sidestep.capacity.summary import amounts
from sidestep.handlers.capacity import metrics
from sidestep.model.quantity import ONE
from sidestep.model.record import Json


def export(summary: Json) -> None:
    for gauge, key in (
        (metrics.ALLOCATABLE, "allocatable"),
        (metrics.REQUESTED, "requested"),
        (metrics.UNSCHEDULED, "unscheduled"),
        (metrics.ON_MISSING_NODES, "onMissingNodes"),
        (metrics.LARGEST_FREE, "largestFree"),
    ):
        _replace(gauge, {(): summary[key]})
    _replace(metrics.REQUESTED_BY_PHASE, {(phase,): r for phase, r in summary["requestedByPhase"].items()})
    free = {State.USABLE.value: summary["usable"], **summary["unusable"]}
    _replace(metrics.FREE, {(state,): r for state, r in free.items()})
    for gauge, key in ((metrics.BY_INSTANCE_TYPE, "byInstanceType"), (metrics.BY_GPU_TYPE, "byGPUType")):
        figures = ("allocatable", "requested", "usable")
        _replace(gauge, {(row["name"], figure): row[figure] for row in summary[key] for figure in figures})
    for state, count in summary["nodesByState"].items():
        metrics.NODES.labels(state).set(count)


def _replace(gauge: Gauge, series: Mapping[tuple[str, ...], Json]) -> None:
    """Drops the series of resources and types that are gone."""
    gauge.clear()
    for labels, quantities in series.items():
        for resource, amount in amounts(quantities).items():
            gauge.labels(*labels, resource).set(amount / ONE)
