"""Where an operator acts and how far, as its flags set it. Its Lease carries this for the commands."""

from dataclasses import dataclass

from sidestep.model.modes import Mode, parse_mode
from sidestep.model.names import PREFIX
from sidestep.model.record import Labels

_MODE = f"{PREFIX}mode"
_WATCHED = f"{PREFIX}watch-namespaces"
_IGNORED = f"{PREFIX}ignore-namespaces"


@dataclass(frozen=True, kw_only=True)
class Remit:
    mode: Mode = Mode.ENFORCE
    watch_namespace: tuple[str, ...] = ()
    ignore_namespace: tuple[str, ...] = ()

    @property
    def filtered(self) -> bool:
        return bool(self.watch_namespace or self.ignore_namespace)

    @property
    def scope(self) -> str:
        """The filter in words, such as "only ml, batch"."""
        names = ", ".join(self.watch_namespace or self.ignore_namespace)
        return f"{'only' if self.watch_namespace else 'all but'} {names}"

    def watches(self, namespace: str) -> bool:
        if self.watch_namespace:
            return namespace in self.watch_namespace
        return namespace not in self.ignore_namespace

    def annotations(self) -> Labels:
        """Always all three, so that they replace those of an earlier leader."""
        return {
            _MODE: str(self.mode),
            _WATCHED: ",".join(self.watch_namespace),
            _IGNORED: ",".join(self.ignore_namespace),
        }


def parse_remit(annotations: Labels) -> Remit:
    mode = parse_mode(annotations.get(_MODE, ""))
    watched, ignored = (
        tuple(filter(None, annotations.get(key, "").split(","))) for key in (_WATCHED, _IGNORED)
    )
    return Remit(
        mode=Mode.ENFORCE if mode is None else mode, watch_namespace=watched, ignore_namespace=ignored
    )
