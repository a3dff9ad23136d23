"""All that is known about one workload at the moment of a decision."""

import math
from collections.abc import Collection, Mapping
from typing import NamedTuple

import msgspec

from sidestep.evidence.classify import judge
from sidestep.evidence.types import Evidence
from sidestep.model.detour import Detour
from sidestep.model.modes import Mode
from sidestep.model.pod import Pod
from sidestep.model.store import Store
from sidestep.model.workload import PodWorkload, came_gated
from sidestep.steering.core.reasons import Block


class Member(NamedTuple):
    pod: Pod
    subject: PodWorkload
    evidence: Evidence | None

    @property
    def steerable(self) -> bool:
        return self.subject.mode > Mode.DISABLED and not self.pod.exempt


def member(pod: Pod, subject: PodWorkload, store: Store) -> Member:
    return Member(pod, subject, judge(pod, store.events_by_pod[pod.namespace, pod.uid], subject.settings))


class Snapshot(msgspec.Struct, frozen=True, kw_only=True):
    store: Store
    # Empty, and without a UID, if the workload has none yet.
    detour: Detour
    # Its pods in the Store, less those that failed without ever starting.
    members: list[Member]
    # Pods that have just failed. Failed pods that merely lie around are no evidence.
    failures: list[Member] = []
    # What happened in a live pod before this time has been dealt with.
    horizon: float = 0.0
    # When each avoided node's record was first seen stored.
    stored_at: Mapping[str, float] = {}
    # Whether new pods in this namespace pass our webhook.
    webhook: bool = True
    # What holds back every eviction of a stuck pod just now.
    brake: Block | None = None
    # Pods that we have evicted, which the Store may not show yet.
    evicted: Collection[str] = ()
    # Why a pod's eviction was refused, by the API server or the rate limit, and when to try again.
    refused: Mapping[str, tuple[Block, float]] = {}
    # Since this time no record has gone without a trace in `detour`.
    known_since: float = math.inf

    def reaches(self, pod: Pod) -> bool:
        """Whether the next pod of its kind will pass our webhook or our gate."""
        return self.webhook or came_gated(pod)
