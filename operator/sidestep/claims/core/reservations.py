"""Questions about one claim, and the changes that can be made to it. A change returns a new record."""

from msgspec.structs import replace

from sidestep.model.claim import Claim, Consumer
from sidestep.model.node import Node
from sidestep.model.pod import Pod
from sidestep.model.selectors import node_matches

# The API server's limit on `status.reservedFor`.
MAX_CONSUMERS = 256
# The scheduler adds this before it allocates, so that a claim outlives its consumers.
DELETE_PROTECTION = "resource.kubernetes.io/delete-protection"


def consumer_of(pod: Pod) -> Consumer:
    return Consumer(resource="pods", name=pod.name, uid=pod.uid)


def owned_by(claim: Claim, pod: Pod) -> bool:
    return claim.namespace == pod.namespace and claim.controller == pod.ref


def names(pod: Pod, claim: Claim) -> bool:
    """Directly, or through the claim that was made for it from a template."""
    return pod.namespace == claim.namespace and any(entry.name == claim.name for entry in pod.claims)


def wrongly_owned(claim: Claim, pod: Pod) -> bool:
    """Kubernetes lets a pod use a template's claim only if the pod is its controller."""
    generated = any(entry.template and entry.name == claim.name for entry in pod.claims)
    return generated and not owned_by(claim, pod)


def done(pod: Pod) -> bool:
    """Nothing in it runs or ever will. This is the controller manager's own test, so the two agree."""
    return pod.finished or bool(pod.deleted_at and not pod.node)


def in_use(claim: Claim) -> bool:
    return bool(claim.consumers)


def fully_reserved(claim: Claim) -> bool:
    return len(claim.consumers) >= MAX_CONSUMERS


def reserved_for(claim: Claim, pod: Pod) -> bool:
    return consumer_of(pod) in claim.consumers


def available_on(claim: Claim, node: Node) -> bool:
    return claim.allocated and node_matches(claim.reach, node.name, node.labels)


def reserve(claim: Claim, pod: Pod) -> Claim:
    """Unchanged if the pod has its reservation already, or if the API server would refuse one."""
    # The list is keyed by UID alone.
    taken = any(consumer.uid == pod.uid for consumer in claim.consumers)
    if taken or not claim.allocated or claim.deleting or fully_reserved(claim):
        return claim
    return replace(claim, consumers=(*claim.consumers, consumer_of(pod)))


def unreserve(claim: Claim, consumer: Consumer) -> Claim:
    return replace(claim, consumers=tuple(other for other in claim.consumers if other != consumer))


def deallocate(claim: Claim) -> Claim:
    """Unchanged while anyone holds a reservation."""
    return claim if in_use(claim) else replace(claim, allocated=False, devices=(), reach=None)


def unprotect(claim: Claim) -> Claim:
    """Unchanged while there are devices to protect. Other finalizers stay."""
    if claim.allocated:
        return claim
    return replace(claim, finalizers=tuple(name for name in claim.finalizers if name != DELETE_PROTECTION))
