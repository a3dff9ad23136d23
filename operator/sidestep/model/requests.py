"""A pod's effective requests and limits, as the scheduler and ResourceQuota count them."""

from collections.abc import Iterable, Mapping

from sidestep.model.quantity import parse_stored, to_thousandths
from sidestep.model.record import Json

# Resource name -> nano-units.
Resources = Mapping[str, int]


def parse_resources(raw: Json | None) -> dict[str, int]:
    if not raw:
        return {}
    return {name: to_thousandths(parse_stored(value)) for name, value in raw.items()}


def total(parts: Iterable[Resources]) -> dict[str, int]:
    result: dict[str, int] = {}
    for part in parts:
        for name, amount in part.items():
            result[name] = result.get(name, 0) + amount
    return result


def largest(parts: Iterable[Resources]) -> dict[str, int]:
    result: dict[str, int] = {}
    for part in parts:
        for name, amount in part.items():
            result[name] = max(result.get(name, 0), amount)
    return result


def pod_requests(spec: Json, status: Json | None = None) -> dict[str, int]:
    """For a spec that the API server has defaulted. `status` brings in an in-place resize."""
    return _effective(spec, status or {}, "requests")


def pod_limits(spec: Json, status: Json | None = None) -> dict[str, int]:
    return _effective(spec, status or {}, "limits")


def _effective(spec: Json, status: Json, side: str) -> dict[str, int]:
    reported = {
        entry["name"]: entry
        for key in ("containerStatuses", "initContainerStatuses")
        for entry in status.get(key) or ()
    }

    def size(part: Json, report: Json | None) -> dict[str, int]:
        """Of a container or of the pod as a whole, given what the kubelet reports of it."""
        wanted = (part.get("resources") or {}).get(side)
        if not report or report.get("resources") is None:
            return parse_resources(wanted)
        actual = report["resources"].get(side)
        allocated = report.get("allocatedResources") if side == "requests" else None
        if actual == wanted and allocated in (None, wanted):
            return parse_resources(wanted)
        return largest(map(parse_resources, (None if _infeasible(status) else wanted, actual, allocated)))

    running = [size(c, reported.get(c.get("name"))) for c in spec.get("containers") or ()]
    sidecars: Resources = {}
    peaks: list[Resources] = []
    for container in spec.get("initContainers") or ():
        if container.get("restartPolicy") == "Always":
            running.append(size(container, reported.get(container.get("name"))))
            sidecars = total([sidecars, running[-1]])
        else:
            # It cannot be resized, so its status has no say.
            peaks.append(total([size(container, None), sidecars]))
    result = running[0] if len(running) == 1 else total(running)
    if peaks:
        result = largest([result, *peaks])
    if pod_level := (spec.get("resources") or {}).get(side):
        for name, amount in size(spec, status).items():
            if name in pod_level and (name in ("cpu", "memory") or name.startswith("hugepages-")):
                result[name] = amount
    for name, amount in parse_resources(spec.get("overhead")).items():
        # No limit means unlimited, and overhead does not make it one.
        if side == "requests" or result.get(name):
            result[name] = result.get(name, 0) + amount
    return result


def _infeasible(status: Json) -> bool:
    """Before 1.33 this was a field, not a condition."""
    return status.get("resize") == "Infeasible" or any(
        c["type"] == "PodResizePending" and c.get("reason") == "Infeasible"
        for c in status.get("conditions") or ()
    )
