"""Lists the checks of `sidestep doctor`, and runs them in order."""

import contextlib

from sidestep.admin.doctor import admission, affinity, node_checks, node_health, operator, owners, settings
from sidestep.admin.doctor.finding import Check, Finding, Site, warning
from sidestep.kube import webhooks
from sidestep.kube.client import ApiError

_CHECKS: dict[str, Check] = {
    "kubernetes": settings.version,
    "crds": settings.crds,
    "replicas": operator.replicas,
    "leader": operator.leader,
    "clocks": operator.clocks,
    "rights": operator.rights,
    "owners": owners.readable,
    "webhooks": admission.configurations,
    "certificate": admission.certificate,
    "admission": admission.reached,
    "retries": admission.free_retries,
    "affinity": affinity.allowed,
    "steering": admission.refusals,
    "gates": operator.gates,
    "pause": settings.paused,
    "mode": settings.mode,
    "policies": settings.policies,
    "priority": node_health.priority_class,
    "quarantine": node_health.quarantine,
    "checks": node_checks.usable,
    "taint": operator.new_nodes,
    "dra": settings.dra,
    "karpenter": settings.karpenter,
}


async def locate(site: Site) -> Site:
    """Return the site with the namespace that Sidestep's webhooks point to, if they name one."""
    await site.client.groups()  # If the cluster does not answer, fail once here and not in every check.
    with contextlib.suppress(ApiError):  # The `webhooks` check reports this error.
        if home := webhooks.installed_in(await webhooks.configurations(site.client)):
            return site._replace(namespace=home)
    return site


async def examine(site: Site) -> dict[str, Finding]:
    """Run every check, and return the findings by check name. Checks that do not apply are left out."""
    findings = {}
    for name, check in _CHECKS.items():
        try:
            finding = await check(site)
        except ApiError as error:
            finding = warning(f"could not be checked: {error}")
        if finding:
            findings[name] = finding
    return findings
