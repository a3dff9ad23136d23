"""The settings of `sidestep run`."""

from dataclasses import dataclass

from sidestep.model.modes import Mode
from sidestep.model.names import DEFAULT_NAMESPACE


@dataclass(frozen=True, kw_only=True)
class Options:
    kubeconfig: str | None = None
    context: str | None = None
    namespace: str = DEFAULT_NAMESPACE
    mode: Mode = Mode.ENFORCE
    status_port: int = 8081
    webhook_url: str | None = None
    webhook_service: str | None = None
    webhook_port: int | None = None
    external_certificate: bool = False
    certificate_lifetime: float = 365 * 24 * 3600.0
    shutdown_delay: float = 0.0
    lease_duration: float = 15.0
    watch_timeout: float = 60.0
    watch_namespace: tuple[str, ...] = ()
    ignore_namespace: tuple[str, ...] = ()

    @property
    def filtered(self) -> bool:
        return bool(self.watch_namespace or self.ignore_namespace)

    def watches(self, namespace: str) -> bool:
        return (
            namespace in self.watch_namespace
            if self.watch_namespace
            else namespace not in self.ignore_namespace
        )
