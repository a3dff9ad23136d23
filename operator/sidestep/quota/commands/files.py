"""Sorts the objects of `sidestep quota -f` by what they mean for quota, before the cluster is asked."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from sidestep.kube.resources import DRA_GROUP
from sidestep.model.record import Json
from sidestep.quota.commands.manifests import Manifest
from sidestep.quota.core.adapters.registry import KINDS, demand_of, exemption
from sidestep.quota.core.defaults import Defaults, container_defaults, template_charge
from sidestep.quota.core.fields import Field
from sidestep.quota.core.quotas import Quota, parse_quota

_UNJUDGED = (("", "Pod"), ("", "ReplicationController"), ("apps", "DaemonSet"), ("", "PersistentVolumeClaim"))
_FROM_THE_CLUSTER = (
    ("node.k8s.io", "RuntimeClass"),
    ("scheduling.k8s.io", "PriorityClass"),
    ("storage.k8s.io", "StorageClass"),
)
# The rest of what the workloads' API groups serve.
_OTHER_SIBLINGS = ("DaemonSet", "ControllerRevision", "SparkConnect")
_NAMESPACE = re.compile(r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?")


@dataclass
class Submission:
    """What the files hold for one namespace, by name. As with `kubectl apply`, the last of a name wins."""

    workloads: dict[tuple[str, str | int], Json] = field(default_factory=dict)
    quotas: dict[str, Quota] = field(default_factory=dict)
    limit_ranges: dict[str, Json] = field(default_factory=dict)
    claim_templates: dict[str, Json] = field(default_factory=dict)


def sort_out(
    manifests: Iterable[Manifest], default_namespace: str, *, insist: bool
) -> tuple[dict[str, Submission], list[str]]:
    """Returns the submissions by namespace, and notes on what makes pods and is left out.

    With `insist`, a workload in another namespace than the default is an error, as it is for kubectl.
    """
    submissions: dict[str, Submission] = defaultdict(Submission)
    notes = []
    for number, manifest in enumerate(manifests, 1):
        with manifest.located() as root:
            meta = root["metadata"]
            name, namespace = meta["name"].text(), meta["namespace"].text() or default_namespace
            # A status in a file is ignored when the file is applied.
            body, found = manifest.body | {"metadata": {"name": name}, "status": {}}, submissions[namespace]
            if _is_workload(manifest, root):
                _check_names(meta, default_namespace if insist else "")
                if why := exemption(manifest.body):
                    notes.append(f"{manifest} is not counted: {why}")
                    continue
                body["metadata"]["generateName"] = f"{meta['generateName'].text()}[{number}]"
                demand_of(body, Defaults(claim_templates={}))
                found.workloads[manifest.body["kind"], name or number] = body
            elif manifest.is_a("", "ResourceQuota"):
                found.quotas[name] = parse_quota(body)
            elif manifest.is_a("", "LimitRange"):
                container_defaults(body)
                found.limit_ranges[name] = body
            elif manifest.is_a(DRA_GROUP, "ResourceClaimTemplate"):
                template_charge(body)
                found.claim_templates[name] = body
            elif any(manifest.is_a(*other) for other in _UNJUDGED):
                notes.append(f"{manifest} is not counted: Sidestep does not size this kind")
            elif any(manifest.is_a(*other) for other in _FROM_THE_CLUSTER):
                notes.append(f"{manifest} is not counted: only the cluster's own are used, so apply it first")
    return {namespace: found for namespace, found in submissions.items() if found.workloads}, notes


def _is_workload(manifest: Manifest, root: Field) -> bool:
    """Return whether this is a workload of a known kind.

    A misspelt kind or API version raises, since passing over it would report that everything fits.
    """
    group, kind = manifest.group, manifest.body["kind"]
    if kind in KINDS and group == KINDS[kind].group:
        return True
    # Other projects' API groups have a dot, and some have namesakes, such as Volcano's Job.
    if kind in KINDS and "." not in group:
        raise root["apiVersion"].wrong(f"{KINDS[kind].group}/{KINDS[kind].version}")
    siblings = [name for name, known in KINDS.items() if known.group == group]
    if siblings and kind not in _OTHER_SIBLINGS:
        raise root["kind"].wrong(" or ".join(siblings))
    return False


def _check_names(meta: Field, only_namespace: str) -> None:
    namespace = meta["namespace"]
    if not (meta["name"] or meta["generateName"]):
        raise meta["name"].wrong("a name")
    if namespace and not _NAMESPACE.fullmatch(namespace.text()):
        raise namespace.wrong("a namespace's name")
    if namespace and only_namespace not in ("", namespace.text()):
        raise namespace.wrong(f"{only_namespace}, as -n says")
