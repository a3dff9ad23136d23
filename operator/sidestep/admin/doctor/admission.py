"""Checks of the admission webhooks. With failurePolicy Ignore, nothing else shows that one is broken."""

import base64
from dataclasses import replace

from sidestep.admin.doctor import advice
from sidestep.admin.doctor.finding import Finding, Site, error, ok, warning
from sidestep.kube import sources, webhooks
from sidestep.kube.resources import MUTATING_WEBHOOKS, NAMESPACES, PODS, RETRY_LEDGERS, SECRETS
from sidestep.kube.tls.certificates import SECRET
from sidestep.kube.tls.keyring import parse_keyring, secret_file
from sidestep.model.base.record import Json, some
from sidestep.model.base.selectors import labels_match
from sidestep.model.base.times import format_time
from sidestep.model.pods.event import STEERING_REFUSED
from sidestep.model.store.store import Store
from sidestep.steering.core.admission import refusal_in

_WEEK = 7 * 24 * 3600


async def _hooks(site: Site) -> list[Json]:
    found = await webhooks.configurations(site.client)
    return [hook for body in found.values() for hook in body.get("webhooks") or ()]


def _resources(hook: Json) -> set[str]:
    return {resource for rule in hook.get("rules") or () for resource in rule["resources"]}


def _sees(hook: Json, labels: dict[str, str]) -> bool:
    return labels_match(webhooks.selector_of(hook), labels)


async def configurations(site: Site) -> Finding:
    """Check that the webhooks are registered, fail open, and skip kube-system and Sidestep's namespace."""
    hooks = await _hooks(site)
    for hook in hooks:
        if hook["failurePolicy"] != "Ignore":
            return error(
                f"{hook['name']} has failurePolicy Fail, so Sidestep's failure would block the cluster"
            )
        for namespace in webhooks.left_out(site.namespace):
            if _sees(hook, {webhooks.NAME_LABEL: namespace}):
                return error(f"{hook['name']} does not leave out the namespace {namespace}")
    if not hooks:
        return warning("none: only pods with a scheduling gate are steered, and quota is not checked")
    expected = {
        hook["name"] for hooks in webhooks.definitions(site.namespace).values() for hook in hooks.values()
    }
    if missing := expected - {hook["name"] for hook in hooks}:
        return warning(f"{', '.join(missing)} is missing; {await advice.restore_manifests(site)}")
    return ok("all three are registered, and fail open")


async def certificate(site: Site) -> Finding | None:
    """Check that the serving certificate is valid, names the Service, and is trusted by each caBundle."""
    if not (hooks := await _hooks(site)):
        return None
    secret = await site.client.get(SECRETS, site.namespace, SECRET)
    if not (ring := parse_keyring(secret)):
        return error(f"the Secret {site.namespace}/{SECRET} is missing, or holds no certificate with its key")
    left, until = ring.current.expires_at - site.client.clock.now(), format_time(ring.current.expires_at)
    if left <= 0:
        return error(f"expired at {until}")
    signers = (secret_file(secret, "ca.crt").strip(), ring.current.certificate.strip())
    for hook in hooks:
        bundle = base64.b64decode(hook["clientConfig"].get("caBundle") or "")
        if not any(signer and signer in bundle for signer in signers):
            return error(
                f"the caBundle of {hook['name']} does not trust it; either no replica runs to set it, "
                "or a GitOps tool reverts it"
            )
        service = hook["clientConfig"].get("service")
        if service and not ring.current.covers([name := f"{service['name']}.{service['namespace']}.svc"]):
            return error(f"it is not for {name}")
    return warning(f"expires soon, at {until}") if left < _WEEK else ok(f"valid until {until}")


async def reached(site: Site) -> Finding | None:
    """Check that the API server reaches the webhook, by creating a pod as a dry run."""
    hook = next((hook for hook in await _hooks(site) if hook["name"].startswith("steer.")), None)
    if hook is None:
        return None
    namespace = await site.client.get(NAMESPACES, "", site.probe_namespace)
    if not (namespace and _sees(hook, namespace["metadata"]["labels"])):
        return warning(f"could not be checked in {site.probe_namespace}; name another --probe-namespace")
    pod = await dry_run(site, {"annotations": {webhooks.PROBE: "asked"}}, {})
    answer = pod["metadata"]["annotations"]
    if answer.get(webhooks.PROBE) != webhooks.PROBE_ANSWER:
        return error(
            "the API server gets no answer from the webhook; if all else is well, check the firewall"
        )
    scope = answer.get(webhooks.PROBE_SCOPE)
    limits = f"; the operator watches {scope}, and so publishes no ClusterCapacity" if scope else ""
    return ok(f"the API server reaches the webhook{limits}")


async def free_retries(site: Site) -> Finding | None:
    """Check that the webhook for free retries gets no other status writes, and that it answers a dry run."""
    hook = next((hook for hook in await _hooks(site) if hook["name"] == webhooks.RETRY_HOOK), None)
    if hook is None:
        return None
    shipped = webhooks.definitions(site.namespace)[MUTATING_WEBHOOKS][webhooks.RETRY_PATH]
    if missing := sorted(_resources(shipped) - _resources(hook)):
        said = f"{hook['name']} has no rule for {some(missing)}"
        return error(f"{said}; {await advice.restore_manifests(site)}")
    if not hook.get("matchConditions"):
        said = f"{hook['name']} has no matchConditions, so every status write of a pod waits for it"
        return error(f"{said}; {await advice.restore_manifests(site)}")
    namespace = await site.client.get(NAMESPACES, "", site.probe_namespace)
    if not (namespace and _sees(hook, namespace["metadata"]["labels"])):
        return warning(f"could not be checked in {site.probe_namespace}; name another --probe-namespace")
    path = RETRY_LEDGERS.path(site.probe_namespace)
    ledger = await site.client.request("POST", path, webhooks.retry_probe(), params={"dryRun": "All"})
    if ledger["metadata"]["annotations"].get(webhooks.RETRY_PROBE) != webhooks.PROBE_ANSWER:
        return error(f"the API server gets no answer from {hook['name']}, so Jobs are charged for bad nodes")
    return ok(f"the API server reaches {hook['name']}")


async def refusals(site: Site) -> Finding | None:
    """Name the namespaces in which steering has stopped, since their admission rules refuse steered pods."""
    store = Store()
    await sources.fill(site.client, store, [replace(sources.EVENTS, fields=f"reason={STEERING_REFUSED}")])
    namespaces, now = sorted({event.namespace for event in store.events}), site.client.clock.now()
    found = {name: refusal for name in namespaces if (refusal := refusal_in(store, name, now))}
    if not found:
        return None
    first, refusal = next(iter(found.items()))
    return warning(
        f"stopped in {some(list(found))}; let admission rules allow Sidestep's node affinity and gate, "
        f"or opt out there. In {first}: {refusal.message}"
    )


# The dry-run pod must pass the restricted Pod Security level, and ResourceQuotas that require limits.
_SMALL = {"cpu": "10m", "memory": "16Mi"}
_CONTAINER = {
    "name": "probe",
    "image": "localhost/never-pulled:1",
    "resources": {"requests": _SMALL, "limits": _SMALL},
    "securityContext": {
        "runAsNonRoot": True,
        "allowPrivilegeEscalation": False,
        "capabilities": {"drop": ["ALL"]},
        "seccompProfile": {"type": "RuntimeDefault"},
    },
}


async def dry_run(site: Site, metadata: Json, spec: Json) -> Json:
    """Create a small pod with these fields as a dry run, and return it as it was admitted."""
    pod = {
        "metadata": {"generateName": "sidestep-probe-", **metadata},
        "spec": {"containers": [_CONTAINER], **spec},
    }
    return await site.client.request("POST", PODS.path(site.probe_namespace), pod, params={"dryRun": "All"})
