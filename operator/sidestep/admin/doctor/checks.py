"""The checks of `sidestep doctor`. None of them changes anything."""

import contextlib

from sidestep.admin.doctor import admission, operator, settings
from sidestep.admin.doctor.finding import Check, Finding, Site, warning
from sidestep.kube import webhooks
from sidestep.kube.client import ApiError

_CHECKS: dict[str, Check] = {
    "kubernetes": settings.version,
    "crds": settings.crds,
    "replicas": operator.replicas,
    "leader": operator.leader,
    "rights": operator.rights,
    "webhooks": admission.configurations,
    "certificate": admission.certificate,
    "admission": admission.reached,
    "gates": operator.gates,
    "pause": settings.paused,
    "policies": settings.policies,
    "dra": settings.dra,
    "karpenter": settings.karpenter,
}


async def examine(site: Site) -> dict[str, Finding]:
    """By the name of the check. Checks that do not apply are left out."""
    await site.client.groups()  # A cluster that does not answer is one error, not one for each check.
    with contextlib.suppress(ApiError):  # The check of the webhooks reports it.
        if home := webhooks.installed_in(await webhooks.configurations(site.client)):
            site = site._replace(namespace=home)
    findings = {}
    for name, check in _CHECKS.items():
        try:
            finding = await check(site)
        except ApiError as error:
            finding = warning(f"could not be checked: {error}")
        if finding:
            findings[name] = finding
    return findings
