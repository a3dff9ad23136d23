"""What every replica works out from the NodeHealth records: gauges, the policy's condition, and scopes."""

from collections.abc import Callable
from typing import Protocol

from sidestep.kube.sources import Source
from sidestep.model.base.record import Ref
from sidestep.model.cluster.claim import ClaimTemplate, parse_claim_template
from sidestep.model.crds.nodehealth import CHECK_REASONS, NodeHealth
from sidestep.nodehealth.controller import metrics
from sidestep.nodehealth.controller.events import EventReason
from sidestep.nodehealth.core.layers import Named, oldest_quarantines
from sidestep.nodehealth.core.overview import CONDITION, Readiness, held_back, quarantined_by_check, readiness
from sidestep.nodehealth.core.unchecked import Hindrance, failing_on_controls, hindered
from sidestep.nodehealth.verdict.quarantine import quarantined_nodes, quarantines
from sidestep.nodehealth.verdict.wording import Grounds, preferences
from sidestep.runtime.manager import HasClient, HasClock, HasOptions, HasStore, HasWriter

_LIST_TEMPLATES_EVERY = 5.0


class _Needs(HasOptions, HasClient, HasStore, HasWriter, HasClock, Protocol): ...


class Overview:
    def __init__(self, runtime: _Needs, refusals: Callable[[], tuple[str, str]]) -> None:
        """`refusals` returns why NodeHealths, and why nodes, cannot be written."""
        self._runtime = runtime
        self._store = runtime.store
        self._refusals = refusals
        self._named: set[Named] = set()
        self._unproven = self._store.nodes.index(lambda node: (True,) if node.unproven else ())

    async def publish(self) -> None:
        store, now = self._store, self._runtime.clock.now()
        in_force = quarantines(store, now)
        metrics.NODES.set(len(quarantined_nodes(store, now)))
        metrics.DOMAINS.set(sum(bool(quarantine.domain) for quarantine in in_force))
        self._publish_ages(now)
        for reason, records in held_back(store, now).items():
            metrics.HELD_BACK.labels(reason).set(len(records))
        self._publish_checks(now)
        cannot_store, cannot_mark = self._refusals()
        metrics.UNPROVEN.set(len(self._unproven[True]))
        metrics.MARKS_FORBIDDEN.set(bool(cannot_mark))
        ready = store.policy_conditions[CONDITION] = readiness(
            store, now, cannot_store=cannot_store, cannot_mark=cannot_mark
        )
        metrics.READY.set(ready.status == "True")
        # The other obstacles have an event on their node.
        if NodeHealth in store.unserved or cannot_store or ready.reason == Readiness.MARKS_FORBIDDEN:
            home = Ref("v1", "Namespace", self._runtime.options.namespace)
            self._runtime.writer.event(
                home, "", EventReason.NODE_HEALTH_NOT_READY, ready.message, warning=True
            )

    def _publish_ages(self, now: float) -> None:
        ages = oldest_quarantines(self._store, now)
        metrics.OLDEST.set(max(ages.values(), default=0))
        for labels in self._named - ages.keys():
            metrics.AGES.remove(*labels)
        for labels, age in ages.items():
            metrics.AGES.labels(*labels).set(age)
        self._named = set(ages)

    def _publish_checks(self, now: float) -> None:
        store = self._store
        convicted, everywhere = quarantined_by_check(store, now), failing_on_controls(store, now)
        for check in CHECK_REASONS:
            metrics.NODES_BY_CHECK.labels(check).set(len(convicted.get(check, ())))
            metrics.CONTROLS_FAILED.labels(check).set(len(everywhere.get(check, ())))
        metrics.WITHOUT_IMAGE.set(len(hindered(store, now)[Hindrance.NO_IMAGE]))
        found = preferences(store, now)
        for grounds in Grounds:
            metrics.PREFERRED_AGAINST.labels(grounds).set(
                len({p.node for p in found if p.grounds is grounds})
            )

    async def follow_claim_templates(self) -> None:
        """List ResourceClaimTemplates while a quarantine is limited to a DeviceClass.

        A new pod names only its templates, and the webhook must know their classes without an API call.
        """
        client, clock, table = self._runtime.client, self._runtime.clock, self._store.table(ClaimTemplate)
        while True:
            listed: set[str] = set()
            needed = any(
                quarantine.scope.device_classes for quarantine in quarantines(self._store, clock.now())
            )
            if needed and (resource := await client.find_dra("ResourceClaimTemplate")):
                source = Source(resource, ClaimTemplate, parse_claim_template)
                for body in await client.items(resource):
                    source.put(self._store, body)
                    listed.add(body["metadata"]["uid"])
                for uid in [template.uid for template in table if template.uid not in listed]:
                    table.remove(uid)
            await clock.sleep(_LIST_TEMPLATES_EVERY if needed else 0.5)
