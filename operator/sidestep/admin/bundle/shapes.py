"""The fields of each kind that a bundle may hold. All others are left out, so a new field cannot leak."""

import re
from collections.abc import Callable, Mapping
from typing import TypeAlias

from sidestep.kube import crds
from sidestep.model.base import names
from sidestep.model.base.record import Json
from sidestep.model.crds.health_settings import POOL_LABELS, ZONE_LABEL

# The shapes of an object's fields, by name or `*`; a function that copies a value; or None for a scalar.
# A list's shape is that of its items.
Shape: TypeAlias = "Mapping[str, Shape] | Callable[[object], object] | None"
REMOVED = "[removed]"


def copy(value: object, shape: Shape) -> object:
    """Return the parts of the value that the shape names."""
    if isinstance(value, list):
        return [copy(item, shape) for item in value]
    if callable(shape):
        return shape(value)
    if shape is None:
        return REMOVED if isinstance(value, dict) else value
    if not isinstance(value, dict):
        return REMOVED
    return {
        key: copy(field, shape.get(key, shape.get("*")))
        for key, field in value.items()
        if field is not None and (key in shape or "*" in shape)
    }


def _fields(*scalars: str, **nested: Shape) -> dict[str, Shape]:
    return {**dict.fromkeys(name for text in scalars for name in text.split()), **nested}


# The flags of `sidestep run` whose values are never secret.
PLAIN_FLAG = re.compile(
    r"run|-v|--(verbose|external-certificate)|--(mode|namespace|log-format|check-image|(status|webhook)-port"
    r"|webhook-service|certificate-lifetime|shutdown-delay|lease-duration|watch-timeout"
    r"|(watch|ignore)-namespace)(=\S*)?"
)


def _flag(argument: object) -> object:
    return argument if PLAIN_FLAG.fullmatch(str(argument)) else REMOVED


_MAP = _fields("*")
_METADATA = _fields(
    "name namespace uid generation creationTimestamp deletionTimestamp",
    ownerReferences=_fields("apiVersion kind name"),
)
_CONDITIONS = _fields("type status reason message lastTransitionTime")
_SELECTOR = _fields(matchLabels=_MAP, matchExpressions=_fields("key operator values"))
_TAINT = _fields("key operator effect timeAdded")
_CONTAINER = _fields("name image imagePullPolicy", resources=_fields(requests=_MAP, limits=_MAP))
_POD_SPEC = _fields(
    "nodeName hostNetwork dnsPolicy priorityClassName runtimeClassName serviceAccountName",
    containers=_CONTAINER,
    initContainers=_CONTAINER,
    tolerations=_TAINT,
)
_STATE = {"*": _fields("reason exitCode signal startedAt finishedAt")}
_CONTAINER_STATUS = _fields("name image imageID ready restartCount", state=_STATE, lastState=_STATE)

POD = _fields(
    metadata={**_METADATA, "labels": _fields(names.PROBE_LABEL)},
    spec=_POD_SPEC,
    status=_fields(
        "phase reason message startTime",
        conditions=_CONDITIONS,
        containerStatuses=_CONTAINER_STATUS,
        initContainerStatuses=_CONTAINER_STATUS,
    ),
)
DEPLOYMENT = _fields(
    metadata=_METADATA,
    spec=_fields("replicas", template={"spec": {**_POD_SPEC, "containers": {**_CONTAINER, "args": _flag}}}),
    status=_fields("observedGeneration replicas readyReplicas updatedReplicas", conditions=_CONDITIONS),
)
_NODE_LABELS = _fields(
    "kubernetes.io/os kubernetes.io/arch node.kubernetes.io/instance-type nvidia.com/gpu.product",
    names.HOSTNAME_LABEL,
    names.NODE_LABEL,
    ZONE_LABEL,
    *POOL_LABELS,
)
NODE = _fields(
    metadata={**_METADATA, "labels": _NODE_LABELS},
    spec=_fields("unschedulable", taints=_TAINT),
    status=_fields(
        conditions=_CONDITIONS,
        allocatable=_MAP,
        nodeInfo=_fields("kubeletVersion containerRuntimeVersion kernelVersion osImage architecture bootID"),
    ),
)
EVENT = _fields(
    "type reason message count firstTimestamp lastTimestamp eventTime",
    involvedObject=_fields("kind namespace name uid"),
    source=_fields("component host"),
)
LEASE = _fields(
    metadata={**_METADATA, "annotations": _fields("sidestep.dev/paused-until")},
    spec=_fields("holderIdentity leaseDurationSeconds acquireTime renewTime leaseTransitions"),
)
WEBHOOKS = _fields(
    metadata=_METADATA,
    webhooks=_fields(
        "name failurePolicy timeoutSeconds reinvocationPolicy",
        clientConfig=_fields("url", service=_fields("namespace name path port")),
        rules=_fields("apiGroups apiVersions operations resources"),
        matchConditions=_fields("name"),
        namespaceSelector=_SELECTOR,
        objectSelector=_SELECTOR,
    ),
)
VERSION = _fields("gitVersion emulationMajor emulationMinor platform")


def of_crd(plural: str) -> Shape:
    """Return the shape of one of Sidestep's kinds: the fields that this release's CRD describes."""
    fields = crds.shipped()[plural]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]

    def shape(schema: Json, name: str) -> Shape:
        if "items" in schema:
            return shape(schema["items"], name)
        if "properties" in schema:
            return {key: shape(field, key) for key, field in schema["properties"].items()}
        if isinstance(values := schema.get("additionalProperties"), dict):
            return {"*": shape(values, "*")}
        if not schema.get("x-kubernetes-preserve-unknown-fields"):
            return None
        # A policy has three fields that may hold anything.
        if name == "lastGoodSpec":
            return shape(fields["spec"], "spec")
        return {"spec": _POD_SPEC} if name == "template" else _resources if name == "resources" else None

    return {**{name: shape(schema, name) for name, schema in fields.items()}, "metadata": _METADATA}


def _resources(value: object) -> object:
    """Copy a probe's `resources`, which are names, or counts by name."""
    return copy(value, _MAP if isinstance(value, dict) else None)
