"""A pod's effective requests and limits, as the scheduler and ResourceQuota count them."""

from collections.abc import Iterable, Mapping

from sidestep.model.quantity import parse_quantity
from sidestep.model.record import Json

# Resource name -> nano-units.
Resources = Mapping[str, int]


def parse_resources(raw: Json | None) -> dict[str, int]:
    return {name: parse_quantity(value) for name, value in (raw or {}).items()}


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
    statuses = [*(status.get("containerStatuses") or ()), *(status.get("initContainerStatuses") or ())]
    actual = {entry["name"]: entry["resources"] for entry in statuses if entry.get("resources")}
    infeasible = any(
        c["type"] == "PodResizePending" and c.get("reason") == "Infeasible"
        for c in status.get("conditions") or ()
    )

    def size(container: Json) -> Resources:
        wanted = parse_resources((container.get("resources") or {}).get(side))
        if container.get("name") not in actual:
            return wanted
        held = parse_resources(actual[container["name"]].get(side))
        return held if infeasible else largest([wanted, held])

    sidecars: list[Resources] = []
    peaks: list[Resources] = []
    for container in spec.get("initContainers") or ():
        if container.get("restartPolicy") == "Always":
            sidecars.append(size(container))
        else:
            peaks.append(total([size(container), *sidecars]))
    result = largest([total([*map(size, spec.get("containers") or ()), *sidecars]), *peaks])
    result.update(parse_resources((spec.get("resources") or {}).get(side)))
    overhead = parse_resources(spec.get("overhead"))
    return total([result, {n: a for n, a in overhead.items() if side == "requests" or result.get(n)}])
