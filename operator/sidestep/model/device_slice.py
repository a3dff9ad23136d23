"""The record of a DRA ResourceSlice."""

import sys

from sidestep.model.record import Json, Record, identity


class DeviceSlice(Record, frozen=True, kw_only=True, gc=False):
    driver: str
    pool: str
    generation: int = 0
    # Empty for devices that are not local to one node.
    node: str = ""
    devices: tuple[str, ...] = ()
    # The node of each device, in a slice that leaves the choice to its devices.
    device_nodes: tuple[str, ...] = ()
    # The first `productName` attribute, in which GPU drivers name the model.
    product: str = ""


def parse_device_slice(body: Json) -> DeviceSlice:
    spec = body["spec"]
    devices = spec.get("devices") or ()
    # v1beta1 keeps all but the name one level down.
    details = [device.get("basic") or device for device in devices]
    products = ((d.get("attributes") or {}).get("productName", {}).get("string") for d in details)
    per_device = details if spec.get("perDeviceNodeSelection") else ()
    return DeviceSlice(
        **identity(body),
        driver=sys.intern(spec["driver"]),
        pool=spec["pool"]["name"],
        generation=spec["pool"].get("generation", 0),
        node=spec.get("nodeName") or "",
        devices=tuple(sys.intern(device["name"]) for device in devices),
        device_nodes=tuple(device.get("nodeName") or "" for device in per_device),
        product=sys.intern(next(filter(None, products), "")),
    )
