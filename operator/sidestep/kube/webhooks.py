"""Defines Sidestep's webhook configurations, registers them, and keeps their CA bundle up to date."""

import base64
from collections.abc import Mapping

from sidestep.kube.client import Client, if_unchanged
from sidestep.kube.resources import MUTATING_WEBHOOKS, RETRY_LEDGERS, VALIDATING_WEBHOOKS, Resource
from sidestep.model.base.names import API_VERSION, JOB_FINALIZER
from sidestep.model.base.record import Json
from sidestep.model.base.selectors import Requirement, labels_match, parse_label_selector
from sidestep.model.store.store import Store

NAME = "sidestep"
STEER_PATH = "/steer"
RETRY_PATH = "/retry"
QUOTA_PATH = "/quota"
STEER_HOOK, RETRY_HOOK = "steer.sidestep.dev", "retry.sidestep.dev"
TIMEOUT_SECONDS = 2
# A time-out here can fail a Job, and a wait only delays the status of pods on that node.
RETRY_TIMEOUT_SECONDS = 5
CONFIGURATIONS = (MUTATING_WEBHOOKS, VALIDATING_WEBHOOKS)
# `doctor` sends a dry-run pod with this annotation. The webhook sets its value, to show that it is reachable.
PROBE, PROBE_ANSWER = "sidestep.dev/probe", "answered"
# The same for the webhook that grants free retries. It is also tried before a stuck pod gets its deadline.
RETRY_PROBE = "sidestep.dev/retry-probe"
# If the operator watches only some namespaces, its answer names them in this annotation.
PROBE_SCOPE = "sidestep.dev/probe-scope"
NAME_LABEL = "kubernetes.io/metadata.name"
# Without this, AKS rewrites the namespace selector of every webhook.
ANNOTATIONS = {"admissions.enforcer/disabled": "true"}

# The workloads that the quota webhook is called for. A rule may name a CRD that is not installed.
_APPS = ["deployments", "statefulsets", "replicasets"]
_QUOTA_RESOURCES = (
    ("apps", "v1", [*_APPS, *(f"{plural}/scale" for plural in _APPS)]),
    ("batch", "v1", ["jobs", "cronjobs"]),
    ("sparkoperator.k8s.io", "v1beta2", ["sparkapplications", "scheduledsparkapplications"]),
    ("jobset.x-k8s.io", "v1alpha2", ["jobsets"]),
    ("leaderworkerset.x-k8s.io", "v1", ["leaderworkersets", "leaderworkersets/scale"]),
    ("kubeflow.org", "v1", ["pytorchjobs", "tfjobs"]),
    ("kubeflow.org", "v2beta1", ["mpijobs"]),
    ("trainer.kubeflow.org", "v1alpha1", ["trainjobs"]),
    ("ray.io", "v1", ["rayclusters", "rayjobs"]),
    ("batch.volcano.sh", "v1alpha1", ["jobs"]),
    ("argoproj.io", "v1alpha1", ["rollouts", "rollouts/scale"]),
)

# Only the write by which a kubelet fails a Job's pod reaches us, and a dry run that asks whether it would.
_RETRY_CONDITION = (
    "has(request.subResource) && request.subResource == 'status' "
    "? object.status.phase == 'Failed' && !(oldObject.status.phase in ['Failed', 'Succeeded']) "
    f"&& has(object.metadata.finalizers) && '{JOB_FINALIZER}' in object.metadata.finalizers "
    "&& !has(object.metadata.deletionTimestamp) && request.userInfo.username.startsWith('system:node:') "
    f": request.dryRun && has(object.metadata.annotations) && '{RETRY_PROBE}' in object.metadata.annotations"
)

# The namespace selector of each webhook in a configuration.
Scope = tuple[tuple[Requirement, ...], ...]


def left_out(own_namespace: str) -> list[str]:
    """Return the namespaces that the webhooks never see."""
    return ["kube-system", own_namespace]


def definitions(own_namespace: str) -> dict[Resource, dict[str, Json]]:
    """Return each configuration's webhooks by their URL paths, without `clientConfig`."""
    excluded = {
        "key": NAME_LABEL,
        "operator": "NotIn",
        "values": left_out(own_namespace),
    }
    common = {
        "admissionReviewVersions": ["v1"],
        "failurePolicy": "Ignore",
        "timeoutSeconds": TIMEOUT_SECONDS,
        "namespaceSelector": {"matchExpressions": [excluded]},
    }
    steer = {
        "name": STEER_HOOK,
        "sideEffects": "None",
        # Later webhooks may add selectors or containers, which change the nodes that are eligible.
        "reinvocationPolicy": "IfNeeded",
        "rules": [_rule("", "v1", ["pods"], ["CREATE"])],
    }
    retry = {
        "name": RETRY_HOOK,
        "timeoutSeconds": RETRY_TIMEOUT_SECONDS,
        "sideEffects": "NoneOnDryRun",
        "rules": [
            _rule("", "v1", ["pods/status"], ["UPDATE"]),
            _rule("", "v1", ["pods"], ["UPDATE"]),
            _rule(RETRY_LEDGERS.group, RETRY_LEDGERS.version, [RETRY_LEDGERS.plural], ["CREATE"]),
        ],
        "matchConditions": [{"name": "fails-a-job-pod", "expression": _RETRY_CONDITION}],
    }
    quota = {
        "name": "quota.sidestep.dev",
        "sideEffects": "NoneOnDryRun",
        "rules": [_rule(*resources, ["CREATE", "UPDATE"]) for resources in _QUOTA_RESOURCES],
    }
    return {
        MUTATING_WEBHOOKS: {STEER_PATH: common | steer, RETRY_PATH: common | retry},
        VALIDATING_WEBHOOKS: {QUOTA_PATH: common | quota},
    }


def retry_probe() -> Json:
    """Return the RetryLedger whose creation as a dry run shows whether the webhook for free retries answers.

    With a pod for that, the API server would evaluate the match condition for every pod that it creates.
    """
    return {
        "apiVersion": API_VERSION,
        "kind": RETRY_LEDGERS.kind,
        "metadata": {"generateName": "sidestep-probe-", "annotations": {RETRY_PROBE: "asked"}},
        "spec": {"job": {"apiVersion": "batch/v1", "kind": "Job", "name": "probe", "uid": "probe"}},
    }


def _rule(group: str, version: str, plurals: list[str], operations: list[str]) -> Json:
    return {"apiGroups": [group], "apiVersions": [version], "resources": plurals, "operations": operations}


async def register(client: Client, own_namespace: str, url: str, bundle: bytes) -> None:
    """Points the webhooks at an operator that runs outside the cluster."""
    trusted = base64.b64encode(bundle).decode()
    for resource, by_path in definitions(own_namespace).items():
        urls = [url + path for path in by_path]
        webhooks = [
            {**hook, "clientConfig": {"url": url + path, "caBundle": trusted}}
            for path, hook in by_path.items()
        ]
        current = await client.get(resource, "", NAME)
        if current is None:
            await client.create(
                resource, {"metadata": {"name": NAME, "annotations": ANNOTATIONS}, "webhooks": webhooks}
            )
        elif [hook["clientConfig"].get("url") for hook in current.get("webhooks") or ()] != urls:
            meta = {"resourceVersion": current["metadata"]["resourceVersion"], "annotations": ANNOTATIONS}
            await client.patch(resource, "", NAME, {"metadata": meta, "webhooks": webhooks})


async def configurations(client: Client) -> dict[Resource, Json]:
    """Return those of Sidestep's webhook configurations that exist."""
    found = {resource: await client.get(resource, "", NAME) for resource in CONFIGURATIONS}
    return {resource: body for resource, body in found.items() if body}


def installed_in(current: Mapping[Resource, Json]) -> str:
    """Return the namespace of the Service that these configurations point at, if any."""
    targets = (hook["clientConfig"] for body in current.values() for hook in body.get("webhooks") or ())
    return next((target["service"]["namespace"] for target in targets if "service" in target), "")


async def publish(client: Client, current: Mapping[Resource, Json], bundle: bytes) -> bool:
    """Set `caBundle`, and return whether it changed. The other fields belong to the installer."""
    wanted, changed = base64.b64encode(bundle).decode(), False
    for resource, body in current.items():
        patch = [
            {"op": "add", "path": f"/webhooks/{index}/clientConfig/caBundle", "value": wanted}
            for index, hook in enumerate(body.get("webhooks") or ())
            if hook["clientConfig"].get("caBundle") != wanted
        ]
        if patch:
            unchanged = if_unchanged(body["metadata"]["resourceVersion"])
            await client.patch(resource, "", NAME, [unchanged, *patch])
            changed = True
    return changed


def selector_of(hook: Json) -> tuple[Requirement, ...]:
    return parse_label_selector(hook.get("namespaceSelector"))


async def mutating_scopes(client: Client) -> tuple[Scope, Scope]:
    """Read the namespace selectors of steering and of free retries, since an admin may have narrowed them."""
    hooks = (await client.get(MUTATING_WEBHOOKS, "", NAME) or {}).get("webhooks") or ()
    steering = tuple(selector_of(hook) for hook in hooks if hook["name"] != RETRY_HOOK)
    return steering, tuple(map(selector_of, filter(_sees_final_status, hooks)))


def _sees_final_status(hook: Json) -> bool:
    """Check that this is the webhook for free retries, and that it has its rule for pods/status."""
    return hook["name"] == RETRY_HOOK and any(
        "pods/status" in r["resources"] for r in hook.get("rules") or ()
    )


def covers(scope: Scope, namespace: str, store: Store) -> bool:
    """Return whether a webhook with this scope is called for objects in the namespace."""
    record = store.namespaces.named("", namespace)
    labels = record.labels if record else {NAME_LABEL: namespace}
    return any(labels_match(selector, labels) for selector in scope)
