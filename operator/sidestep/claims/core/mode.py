"""The mode in force for a claim, which several workloads may share."""

from collections.abc import Iterable

from sidestep.model import names
from sidestep.model.claim import Claim
from sidestep.model.optin import OptIn, first, opt_in, sources_of
from sidestep.model.owner import Chain, speaking
from sidestep.model.pod import Pod
from sidestep.model.store import Store


def consent(
    claim: Claim, owners: Chain, pods: Iterable[tuple[Pod, Chain]], store: Store, now: float
) -> list[OptIn]:
    """One opinion for each pod that has one, weakest first; that one is in force.

    The claim's own annotations come before a pod's. If no pod has an opinion, the claim's owners and
    its namespace decide.
    """
    own = (f"ResourceClaim/{claim.name}", claim.annotations)
    voices = [
        sources_of([own, (str(pod.ref), pod.annotations)], chain, claim.namespace, store)
        for pod, chain in pods
        if _speaks(pod, chain)
    ] or [sources_of([own], owners, claim.namespace, store)]
    opinions = (opt_in(names.RESOURCE_CLAIMS, sources, claim.namespace, store, now) for sources in voices)
    return sorted(opinions, key=lambda opinion: opinion.mode)


def _speaks(pod: Pod, chain: Chain) -> bool:
    sources = [("", pod.annotations), *(("", owner.annotations) for owner in speaking(chain))]
    return any(first(sources, annotation) for annotation in (names.RESOURCE_CLAIMS, names.POLICY))


def restraint(opinion: OptIn) -> str:
    """Why the mode is not Enforce."""
    if opinion.limited_by:
        return f"{opinion.limited_by} allows no changes"
    if opinion.source:
        return f"{names.RESOURCE_CLAIMS} on {opinion.source} does not say enforce"
    return f"{names.RESOURCE_CLAIMS}: enforce is not set on the claim, its pods or its namespace"
