"""The record of a DRA ResourceSlice."""

from sidestep.model.record import Json, Record, identity


class DeviceSlice(Record, frozen=True, kw_only=True, gc=False):
    driver: str
    pool: str
    generation: int = 0
    # Empty for devices that are not local to one node.
    node: str = ""
    devices: tuple[str, ...] = ()


def parse_device_slice(body: Json) -> DeviceSlice:
    spec = body["spec"]
    return DeviceSlice(
        **identity(body),
        driver=spec["driver"],
        pool=spec["pool"]["name"],
        generation=spec["pool"].get("generation", 0),
        node=spec.get("nodeName") or "",
        devices=tuple(device["name"] for device in spec.get("devices") or ()),
    )
