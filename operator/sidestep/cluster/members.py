"""Gathers a workload's pods with their owners, for the operator and for `explain` alike."""

from collections.abc import Iterable

from sidestep.cluster.owners import ANY_AGE, FRESH, Owners
from sidestep.model.detour import GROUP_KIND
from sidestep.model.pod import Pod
from sidestep.model.record import Ref
from sidestep.model.store import Store
from sidestep.steering.block import Block
from sidestep.steering.brakes import namespace_brake
from sidestep.steering.snapshot import Member, member
from sidestep.steering.subject import Subject, came_gated, subject_of


def relatives(store: Store, namespace: str, workload: Ref, seeds: Iterable[Pod]) -> list[Pod]:
    """The seeds and every pod that could share their workload, less those that failed without starting."""
    pods = {pod.uid: pod for pod in seeds}
    for controller in {workload.uid, *(pod.controller.uid for pod in pods.values() if pod.controller)}:
        pods.update((pod.uid, pod) for pod in store.pods_by_controller[controller])
    if workload.kind == GROUP_KIND:
        pods.update((pod.uid, pod) for pod in store.pods_by_group[namespace, workload.name])
    # An owner reference can name a UID from any namespace.
    return [p for p in pods.values() if p.namespace == namespace and (p.started_at or p.phase != "Failed")]


async def members_of(
    pods: Iterable[Pod], owners: Owners, store: Store, now: float, *, max_age: float = FRESH
) -> list[Member]:
    subjects: dict[object, Subject] = {}
    found = []
    for pod in list(pods):
        key = (pod.controller or pod.uid, id(pod.annotations), came_gated(pod))
        if key not in subjects:
            # A finished pod's owners, such as a CronJob's old Jobs, are not worth reading anew.
            age = ANY_AGE if pod.phase == "Succeeded" else max_age
            subjects[key] = subject_of(
                pod, await owners.chain(pod.namespace, pod.controller, max_age=age), store, now
            )
        found.append(member(pod, subjects[key], store))
    return found


async def brake_in(namespace: str, owners: Owners, store: Store, now: float) -> Block | None:
    pods = [pod for pod in store.pods.within(namespace) if pod.node and pod.live]
    return namespace_brake(await members_of(pods, owners, store, now, max_age=6 * FRESH), now)
