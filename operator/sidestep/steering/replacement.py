"""Whether a pod would come back if it were evicted, at a price that its owner can pay."""

from sidestep.model.pod import Pod
from sidestep.model.store import Store
from sidestep.steering.block import Block
from sidestep.steering.jobs import job_block
from sidestep.steering.subject import Subject

_RECREATING = {
    ("apps", "ReplicaSet"),
    ("apps", "StatefulSet"),
    ("", "ReplicationController"),
    ("batch", "Job"),
}


def irreplaceable(
    pod: Pod, subject: Subject, store: Store, *, already_spent: int = 0, with_siblings: bool = False
) -> Block | None:
    """`already_spent` asks about the pod that would follow that many evictions.

    `with_siblings` asks whether all of a Job's pods could be replaced, since they share its retries.
    """
    if not subject.settings.evict or not store.defaults.evictions_per_minute:
        return Block("EvictionDisabled", "the policy allows no evictions")
    if not subject.chain:
        return Block("NoOwner", "it has no controller to recreate it")
    owner = subject.chain[0]
    ref = owner.ref
    if owner.deleting:
        return Block("OwnerGone", f"{ref} is being deleted")
    known = (ref.group, ref.kind) in _RECREATING
    if known or (ref.is_a("", "Pod") and pod.labels.get("spark-role") == "executor"):
        if not owner.readable:
            return Block("OwnerGone", f"{ref} is gone or cannot be read")
        return (
            job_block(owner.job, pod, already_spent=already_spent, with_siblings=with_siblings)
            if owner.job
            else None
        )
    if subject.settings.extra_owner_kinds.isdisjoint((ref.kind, f"{ref.kind}.{ref.group}")):
        return Block(
            "OwnerUnknown",
            f"a {ref.kind} may not recreate it; if it does, list it in eviction.extraOwnerKinds",
        )
    return None
