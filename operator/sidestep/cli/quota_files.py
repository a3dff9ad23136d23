"""Sorts the objects of `sidestep quota -f` by what they mean for quota, before the cluster is asked."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from sidestep.cli.manifests import Manifest
from sidestep.cluster.resources import DRA_GROUP
from sidestep.model.record import Json
from sidestep.quota.defaults import Defaults, container_defaults, template_charge
from sidestep.quota.fields import FieldError
from sidestep.quota.kinds import KINDS, demand_of, exemption
from sidestep.quota.quotas import Quota, parse_quota

_UNJUDGED = (("", "Pod"), ("", "ReplicationController"), ("apps", "DaemonSet"))
_SPELLINGS = {kind.lower(): kind for kind in KINDS}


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

    With `insist`, an object in another namespace than the default is an error, as it is for kubectl.
    """
    submissions: dict[str, Submission] = defaultdict(Submission)
    notes = []
    for number, manifest in enumerate(manifests):
        with manifest.located() as root:
            meta, kind = root["metadata"], manifest.body["kind"]
            name, namespace = meta["name"].text(), meta["namespace"].text() or default_namespace
            body = manifest.body | {"metadata": {"name": name}}
            spelled = _SPELLINGS.get(kind.lower(), "")
            if spelled and (manifest.is_a(KINDS[spelled].group, kind) or _is_builtin(manifest)):
                _check_type(manifest, spelled)
                if insist and namespace != default_namespace:
                    raise FieldError(
                        meta["namespace"].path, f"it is {namespace}, but -n is {default_namespace}"
                    )
                if not (name or meta["generateName"]):
                    raise meta["name"].wrong("a name")
                if why := exemption(manifest.body):
                    notes.append(f"{manifest} is not counted: {why}")
                    continue
                # A status in a file is ignored when the file is applied.
                body["metadata"]["generateName"] = f"{meta['generateName'].text()}[{number + 1}]"
                body["status"] = {}
                demand_of(body, Defaults(claim_templates={}))
                submissions[namespace].workloads[kind, name or number] = body
            elif manifest.is_a("", "ResourceQuota"):
                submissions[namespace].quotas[name] = parse_quota(body | {"status": {}})
            elif manifest.is_a("", "LimitRange"):
                container_defaults(body)
                submissions[namespace].limit_ranges[name] = body
            elif manifest.is_a(DRA_GROUP, "ResourceClaimTemplate"):
                template_charge(body)
                submissions[namespace].claim_templates[name] = body
            elif any(manifest.is_a(*other) for other in _UNJUDGED):
                notes.append(f"{manifest} is not counted: Sidestep does not size this kind")
    return {namespace: found for namespace, found in submissions.items() if found.workloads}, notes


def _is_builtin(manifest: Manifest) -> bool:
    """Every other project's API group has a dot, so this is no namesake such as Volcano's Job."""
    return "." not in manifest.body["apiVersion"].rpartition("/")[0]


def _check_type(manifest: Manifest, kind: str) -> None:
    """Passing over a misspelt workload would report that everything fits."""
    with manifest.located() as root:
        if manifest.body["kind"] != kind:
            raise root["kind"].wrong(kind)
        if not manifest.is_a(KINDS[kind].group, kind):
            raise root["apiVersion"].wrong(f"{KINDS[kind].group}/{KINDS[kind].version}")
