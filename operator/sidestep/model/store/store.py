"""The Store: Sidestep's picture of the cluster, for the operator and the reports alike."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import msgspec
from cachetools import LRUCache

from sidestep.model.base.conditions import Condition
from sidestep.model.base.modes import Mode
from sidestep.model.base.names import EXCLUSIONS, HOSTNAME_LABEL, PROBE_LABEL, RELEASE_LABEL_PREFIX
from sidestep.model.base.quantity import ONE
from sidestep.model.base.record import Json, Record
from sidestep.model.base.version import NEWEST
from sidestep.model.cluster.claim import Claim, pools_of
from sidestep.model.cluster.device_class import DeviceClass
from sidestep.model.cluster.device_slice import DeviceSlice, DeviceTaintRule
from sidestep.model.cluster.namespace import Namespace
from sidestep.model.cluster.node import Node
from sidestep.model.cluster.volumes import StorageClass, Volume, VolumeClaim
from sidestep.model.crds.detour import Detour
from sidestep.model.crds.nodehealth import NodeHealth, State
from sidestep.model.crds.policy import DEFAULT, DEFAULTS, Policy, Settings
from sidestep.model.crds.retry_ledger import RetryLedger
from sidestep.model.pods.event import STEERING_REFUSED, PodEvent
from sidestep.model.pods.group_restarts import group_keys
from sidestep.model.pods.pod import Pod, parse_pod
from sidestep.model.pods.requests import Resources, total
from sidestep.model.store.group_index import GroupIndex
from sidestep.model.store.outages import Outages
from sidestep.model.store.table import R, Table

T = TypeVar("T")


class Store:
    def __init__(self, *, mode: Mode = Mode.ENFORCE, partial: bool = False) -> None:
        # Some namespaces are not watched, so what the nodes hold is not known.
        self.partial = partial
        self._tables: dict[type[Record], Table[Any]] = {}
        self.namespaces = self.table(Namespace)
        self.nodes = self.table(Node)
        self.pods = self.table(Pod)
        self.events = self.table(PodEvent)
        self.policies = self.table(Policy)
        self.detours = self.table(Detour)
        self.retry_ledgers = self.table(RetryLedger)
        self.volume_claims = self.table(VolumeClaim)
        self.volumes = self.table(Volume)
        self.storage_classes = self.table(StorageClass)
        self.claims = self.table(Claim)
        self.slices = self.table(DeviceSlice)
        self.device_classes = self.table(DeviceClass)
        self.taint_rules = self.table(DeviceTaintRule)
        self.node_health = self.table(NodeHealth)
        # Conditions that features want shown on the policy `default`, by type.
        self.policy_conditions: dict[str, Condition] = {}

        # The operator's `--mode`, and the end of a pause (0 for none, infinity for an open-ended one).
        self.mode = mode
        self.paused_until = 0.0
        # The times that count towards no deadline. The operator replaces it with one that is kept current.
        self.outages = Outages()
        # The Kubernetes version whose rules apply. It is set before any pod is read.
        self.server_version = NEWEST
        # Whether Karpenter is installed.
        self.karpenter = False
        # Whether the operator may write its labels to nodes.
        self.may_label_nodes = True
        # The record types whose CRD has been deleted.
        self.unserved: set[type[Record]] = set()

        # Finished pods hold nothing, so the indexes by node and by volume claim leave them out.
        self.pods_on_node = self.pods.index(lambda p: (p.node,) if p.node and not p.finished else ())
        self.unbound_pods = self.pods.index(lambda p: (True,) if not p.node and p.live else ())
        self.pods_by_controller = self.pods.index(lambda p: (p.controller.uid,) if p.controller else ())
        self.pods_by_group = GroupIndex(self.pods, self.policies)
        # The pods that have started, by the group that they would restart with.
        self.started_pods_by_label = self.pods.index(
            lambda p: group_keys(p.namespace, p.labels) if p.started_at else ()
        )
        self.pods_by_volume_claim = self.pods.index(
            lambda p: (
                [(p.namespace, name) for name in p.volume_claims]
                if p.volume_claims and not p.finished
                else ()
            )
        )
        self.pods_by_claim = self.pods.index(
            lambda p: [(p.namespace, claim.name) for claim in p.claims if claim.name] if p.claims else ()
        )
        # Keyed by the event's own namespace, since anyone may write an event that names a stranger's pod.
        self.events_by_pod = self.events.index(lambda e: ((e.namespace, e.pod_uid),))
        self.refusal_events = self.events.index(
            lambda e: (e.namespace,) if e.reason == STEERING_REFUSED else ()
        )
        self.nodes_by_hostname = self.nodes.index(lambda n: (n.labels.get(HOSTNAME_LABEL),))
        self.nodes_by_release_label = self.nodes.index(
            lambda n: [key for key in n.labels if key.startswith(RELEASE_LABEL_PREFIX)]
        )
        self.pods_by_release_label = self.pods.index(
            lambda p: (
                (p.exclusions.release,)
                if EXCLUSIONS in p.annotations and p.exclusions.release and not p.finished
                else ()
            )
        )
        self.slices_by_node = self.slices.index(lambda s: (s.node,))
        self.slices_by_pool = self.slices.index(lambda s: ((s.driver, s.pool),))
        self.taint_rules_by_selector = self.taint_rules.index(lambda r: (r.selector,) if r.selector else ())
        self.claims_by_pool = self.claims.index(pools_of)
        self.detours_by_node = self.detours.index(lambda d: [r.name for r in (*d.nodes, *d.ended)])

        # Under the key True, the few records that may hold a quarantine.
        self.quarantine_records = self.node_health.index(
            lambda h: (True,) if h.spec.override or h.status.state is State.QUARANTINED else ()
        )
        self.doubted_records = self.node_health.index(
            lambda h: (True,) if h.status.doubt and not h.spec.domain else ()
        )
        self.health_by_program = self.node_health.index(
            lambda h: [(entry.namespace, entry.program) for entry in h.status.avoided_by]
        )
        self._answers: LRUCache[Hashable, Any] = LRUCache(maxsize=64)
        self._held: dict[str, Resources] = {}
        self._priorities: dict[int, int] = {}
        # By the controller's UID and whether they are bound. Counting them for each new pod is quadratic.
        self._live_pods: dict[tuple[str, bool], int] = {}
        self.pods.listen(self._pod_changed)
        self.nodes.listen(self._supply_changed)
        self.slices.listen(self._supply_changed)
        self.device_classes.listen(self._supply_changed)
        self.taint_rules.listen(self._supply_changed)

    def table(self, kind: type[R]) -> Table[R]:
        """The table of any record type, a feature's own too."""
        if kind not in self._tables:
            self._tables[kind] = Table()
        return self._tables[kind]

    def parse_pod(self, body: Json) -> Pod:
        """Parse a pod by this cluster's version, with the annotations that its policies group by."""
        return parse_pod(body, version=self.server_version, keep=self.pods_by_group.annotation_keys)

    @property
    def defaults(self) -> Settings:
        policy = self.policies.named("", DEFAULT)
        return policy.settings if policy else DEFAULTS

    def ceiling(self, now: float) -> tuple[Mode, str]:
        """The strongest mode allowed anywhere, and what sets it."""
        paused = Mode.OBSERVE if self.paused_until > now else Mode.ENFORCE
        limits = [(paused, "a pause"), (self.mode, "--mode"), (self.defaults.mode, "the policy default")]
        if Policy in self.unserved:  # Whatever limits the policies set have gone with it.
            limits.append((Mode.OBSERVE, "the missing SidestepPolicy CRD"))
        return min(limits, key=lambda limit: limit[0])

    def about_nodes(self, question: Hashable, work_out: Callable[[], T]) -> T:
        """Keeps an answer that depends on every node and device, until one of them changes."""
        if question not in self._answers:
            self._answers[question] = work_out()
        answer: T = self._answers[question]
        return answer

    def held_on(self, node: str) -> Resources:
        """What the node's unfinished pods request, with their number as `pods`."""
        if node not in self._held:
            pods = self.pods_on_node[node]
            if not pods:
                return {}
            self._held[node] = {**total(pod.requests for pod in pods), "pods": len(pods) * ONE}
        return self._held[node]

    def live_pods_of(self, controller: str, *, bound: bool) -> int:
        """Return how many live pods the controller of this UID has, with a node or without one."""
        return self._live_pods.get((controller, bound), 0)

    @property
    def lowest_priority(self) -> int:
        """Of the pods that hold room on a node, apart from our own probes."""
        return min([*self._priorities, *([0] if self.partial else [])], default=0)

    def _pod_changed(self, old: Pod | None, new: Pod | None) -> None:
        for pod, step in ((old, -1), (new, 1)):
            if pod is None or pod.finished:
                continue
            if pod.controller and not pod.deleted_at:
                key = (pod.controller.uid, bool(pod.node))
                if count := self._live_pods.pop(key, 0) + step:
                    self._live_pods[key] = count
            if pod.node:
                self._held.pop(pod.node, None)
                if PROBE_LABEL not in pod.labels and (count := self._priorities.pop(pod.priority, 0) + step):
                    self._priorities[pod.priority] = count

    def _supply_changed(self, old: Record | None, new: Record | None) -> None:
        if not (old and new and msgspec.structs.replace(old, version=new.version) == new):
            self._answers.clear()
