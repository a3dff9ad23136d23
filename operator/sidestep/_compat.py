"""Keeps released import paths and class names working after their modules were moved or renamed.

Project code uses only the new paths. Never reuse an old path for a real file, which would hide its alias.
"""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# Each old module, and the modules that now hold its names. Both are relative to `sidestep`.
MOVED: dict[str, tuple[str, ...]] = {
    "capacity.devices": ("capacity.core.devices",),
    "capacity.figures": ("capacity.core.figures",),
    "capacity.hardware": ("capacity.core.hardware",),
    "capacity.inventory": ("capacity.core.inventory",),
    "capacity.listings": ("capacity.core.listings",),
    "capacity.selection": ("capacity.core.tally",),
    "capacity.stored": ("capacity.core.stored",),
    "capacity.summary": ("capacity.core.summary",),
    "capacity.tally": ("capacity.core.tally",),
    "claims.consent": ("claims.core.mode",),
    "claims.findings": ("claims.core.findings",),
    "claims.patience": ("claims.core.tracker",),
    "claims.repair": ("claims.core.repair",),
    "claims.report": ("claims.core.report",),
    "claims.reservations": ("claims.core.reservations",),
    "claims.situation": ("claims.core.snapshot",),
    "claims.wording": ("claims.core.messages",),
    "cli.capacity_csv": ("capacity.commands.csv",),
    "cli.capacity_grid": ("capacity.commands.grid",),
    "cli.capacity_overview": ("capacity.commands.overview",),
    "cli.capacity_progress": ("capacity.commands.reports",),
    "cli.capacity_reports": ("capacity.commands.reports",),
    "cli.capacity_tables": ("capacity.commands.tables",),
    "cli.claim_views": ("claims.commands",),
    "cli.commands": (),
    "cli.commands.capacity": ("capacity.commands.capacity",),
    "cli.commands.claims": ("claims.commands",),
    "cli.commands.clear": ("steering.commands.clear",),
    "cli.commands.demo": ("lab.commands.demo",),
    "cli.commands.doctor": ("admin.doctor.command",),
    "cli.commands.explain": ("steering.commands.explain",),
    "cli.commands.lab": ("lab.commands.lab",),
    "cli.commands.pause": ("admin.pause",),
    "cli.commands.quota": ("quota.commands.quota",),
    "cli.commands.resume": ("admin.resume",),
    "cli.commands.run": ("app.run",),
    "cli.commands.status": ("steering.commands.status",),
    "cli.commands.uninstall": ("admin.uninstall",),
    "cli.documents": ("quota.commands.documents",),
    "cli.leaked_gpu": ("lab.commands.leaked_gpu",),
    "cli.logs": ("app.run",),
    "cli.main": ("app.main",),
    "cli.manifests": ("quota.commands.manifests",),
    "cli.quota_check": ("quota.commands.check",),
    "cli.quota_files": ("quota.commands.files",),
    "cli.targets": ("steering.commands.targets",),
    "cluster": (),
    "cluster.capacity": ("capacity.reader", "kube.client"),
    "cluster.capacity_reading": ("capacity.reader",),
    "cluster.certificates": ("kube.tls.certificates",),
    "cluster.checkup": ("admin.doctor.checks",),
    "cluster.checkup.admission": ("admin.doctor.admission",),
    "cluster.checkup.finding": ("admin.doctor.finding",),
    "cluster.checkup.operator": ("admin.doctor.operator",),
    "cluster.checkup.settings": ("admin.doctor.settings",),
    "cluster.claims": ("claims.reader",),
    "cluster.client": ("kube.client",),
    "cluster.credentials": ("kube.credentials",),
    "cluster.inquiry": ("steering.reader", "cli.notes"),
    "cluster.keyring": ("kube.tls.keyring",),
    "cluster.kinds": ("kube.discovery",),
    "cluster.lease": ("kube.lease",),
    "cluster.members": ("steering.reader",),
    "cluster.metrics": ("runtime.metrics",),
    "cluster.mirror": ("runtime.mirror",),
    "cluster.owners": ("kube.owners",),
    "cluster.pause": ("kube.pause",),
    "cluster.quota": ("quota.reader",),
    "cluster.remit": ("kube.lease",),
    "cluster.removal": ("admin.removal",),
    "cluster.resources": ("kube.resources",),
    "cluster.sources": ("kube.sources",),
    "cluster.turns": ("runtime.writer",),
    "cluster.webhooks": ("kube.webhooks",),
    "cluster.writer": ("runtime.writer", "kube.client"),
    "cluster.x509": ("kube.tls.x509",),
    "handlers": (),
    "handlers.admission": ("runtime.admission",),
    "handlers.app": ("app.operator",),
    "handlers.capacity": ("capacity.controller",),
    "handlers.capacity.export": ("capacity.controller.metrics",),
    "handlers.capacity.metrics": ("capacity.controller.metrics",),
    "handlers.claims": ("claims.controller",),
    "handlers.claims.cases": ("claims.controller.cases",),
    "handlers.claims.metrics": ("claims.controller.metrics",),
    "handlers.claims.reconciler": ("claims.controller.reconciler",),
    "handlers.claims.repairs": ("claims.controller.repairs",),
    "handlers.claims.reports": ("claims.controller.reconciler",),
    "handlers.heap": ("app.operator",),
    "handlers.options": ("runtime.options",),
    "handlers.probe": ("runtime.webhook_server",),
    "handlers.queue": ("runtime.queue",),
    "handlers.quota": ("quota.controller",),
    "handlers.quota.desk": ("quota.controller.batcher",),
    "handlers.quota.ledgers": ("quota.controller.ledgers",),
    "handlers.quota.metrics": ("quota.controller.metrics",),
    "handlers.quota.review": ("quota.controller.review",),
    "handlers.quota.upkeep": ("quota.controller.ledgers",),
    "handlers.runtime": ("runtime.manager",),
    "handlers.servers": ("runtime.servers",),
    "handlers.spelling": ("app.annotation_warnings",),
    "handlers.steering": ("steering.controller",),
    "handlers.steering.actions": ("steering.controller.actions",),
    "handlers.steering.announce": ("steering.controller.events",),
    "handlers.steering.metrics": ("steering.controller.metrics",),
    "handlers.steering.policies": ("steering.controller.policies",),
    "handlers.steering.storage": ("steering.controller.workloads",),
    "handlers.steering.survey": ("steering.controller.gauges",),
    "handlers.steering.triage": ("steering.controller.pods",),
    "handlers.steering.webhook": ("steering.controller.webhook",),
    "handlers.steering.workloads": ("steering.controller.workloads",),
    "handlers.watch_stream": ("runtime.watches",),
    "handlers.watches": ("runtime.watches",),
    "handlers.webhook_server": ("runtime.webhook_server",),
    "quota.batch": ("quota.core.verdict",),
    "quota.books": ("quota.core.headroom",),
    "quota.builtin": ("quota.core.adapters.builtin",),
    "quota.census": ("quota.core.usage",),
    "quota.change": ("quota.core.change",),
    "quota.charges": ("quota.core.charges",),
    "quota.consent": ("quota.core.change",),
    "quota.defaults": ("quota.core.defaults",),
    "quota.demand": ("quota.core.demand",),
    "quota.fields": ("quota.core.fields",),
    "quota.kinds": ("quota.core.adapters.registry",),
    "quota.ledger": ("quota.core.ledger",),
    "quota.quotas": ("quota.core.quotas",),
    "quota.settle": ("quota.core.settle",),
    "quota.spark": ("quota.core.adapters.spark",),
    "quota.spark_settings": ("quota.core.adapters.spark",),
    "quota.template": ("quota.core.template",),
    "quota.verdict": ("quota.core.verdict",),
    "steering.affinity": ("steering.core.patches",),
    "steering.attention": ("steering.core.prefilter",),
    "steering.avoidance": ("steering.core.avoidance", "evidence.suspects"),
    "steering.backoff": ("steering.core.gates",),
    "steering.block": ("steering.core.reasons",),
    "steering.brakes": ("steering.core.evictions",),
    "steering.builtin": ("evidence.rules",),
    "steering.eligibility": ("scheduling.eligibility",),
    "steering.evictions": ("steering.core.evictions",),
    "steering.evidence": ("evidence.types",),
    "steering.explain": ("steering.core.explain",),
    "steering.failures": ("evidence.failures",),
    "steering.gates": ("steering.core.gates",),
    "steering.jobs": ("steering.core.replacement",),
    "steering.judge": ("evidence.classify",),
    "steering.learning": ("steering.core.records",),
    "steering.memory": ("steering.core.cache",),
    "steering.node_match": ("steering.core.node_match",),
    "steering.patches": ("steering.core.patches",),
    "steering.plan": ("steering.core.plan",),
    "steering.reach": ("scheduling.topology",),
    "steering.replacement": ("steering.core.replacement",),
    "steering.room": ("scheduling.fit",),
    "steering.snapshot": ("steering.core.snapshot",),
    "steering.subject": ("model.workload",),
    "steering.suspects": ("evidence.suspects",),
    "steering.user_rules": ("evidence.rules",),
}
RENAMED = {
    "Books": "QuotaHeadroom",
    "Census": "NamespaceUsage",
    "Desk": "AdmissionBatcher",
    "Inquiry": "WorkloadReader",
    "Lesson": "RecordUpdate",
    "Memory": "DetourCache",
    "Patience": "FindingTracker",
    "Reach": "NodeConstraints",
    "Remit": "OperatorScope",
    "Situation": "ClaimSnapshot",
    "Subject": "PodWorkload",
    "Survey": "QuotaState",
    "Triage": "PodController",
    "Turns": "EvictionLimiter",
    "Upkeep": "LedgerController",
    "Withheld": "WriteSkipped",
    "Workloads": "WorkloadController",
}


def _targets(alias: ModuleType) -> list[ModuleType]:
    return [importlib.import_module(f"sidestep.{new}") for new in MOVED[alias.__name__.partition(".")[2]]]


def _holder(alias: ModuleType, name: str) -> ModuleType | None:
    """Return the new module that has this name, if one does."""
    return next((module for module in _targets(alias) if hasattr(module, RENAMED.get(name, name))), None)


class _Alias(ModuleType):
    """An old module. Reading, setting or deleting one of its names does so on the new module."""

    def __getattr__(self, name: str) -> Any:
        if f"{self.__name__}.{name}".partition(".")[2] in MOVED:
            return importlib.import_module(f"{self.__name__}.{name}")
        if not name.startswith("__") and (module := _holder(self, name)):
            return getattr(module, RENAMED.get(name, name))
        raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")

    def __setattr__(self, name: str, value: object) -> None:
        # Importing an old submodule assigns it to its parent, which must not replace the real submodule.
        if name.startswith("__") or isinstance(value, _Alias) or not (targets := _targets(self)):
            super().__setattr__(name, value)
        else:
            setattr(_holder(self, name) or targets[0], RENAMED.get(name, name), value)

    def __delattr__(self, name: str) -> None:
        if module := _holder(self, name):
            delattr(module, RENAMED.get(name, name))
        else:
            super().__delattr__(name)

    @property
    def __dict__(self) -> dict[str, Any]:  # type: ignore[override]
        """Return a copy of all names, which `import *`, `vars()` and `mock.patch` read."""
        modules = reversed(_targets(self))
        names = {k: v for module in modules for k, v in vars(module).items() if not k.startswith("__")}
        return names | {old: names[new] for old, new in RENAMED.items() if new in names} | super().__dict__


class _Finder:
    """Finds and loads the old paths, and nothing else."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        package, _dot, old = name.partition(".")
        if package != "sidestep" or old not in MOVED:
            return None
        return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _Alias(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        """Do nothing: the new modules are imported when a name is first used."""


def install() -> None:
    sys.meta_path.append(_Finder())
