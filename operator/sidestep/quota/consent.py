"""The mode in which a workload is judged."""

from sidestep.model import names
from sidestep.model.modes import Mode
from sidestep.model.optin import OptIn, first, opt_in, sources_of
from sidestep.model.owner import Chain
from sidestep.model.store import Store
from sidestep.quota.change import Change
from sidestep.quota.kinds import metadata_of


def _own_sources(change: Change) -> list[tuple[str, dict[str, str]]]:
    return [("/".join(change.key), meta["annotations"].texts()) for meta in metadata_of(change.new)]


def decides_alone(change: Change) -> bool:
    """Whether it has the annotation itself, so that no owner can opt it in."""
    return first(_own_sources(change), names.QUOTA) is not None


def consent(change: Change, chain: Chain, store: Store, now: float) -> tuple[Mode, OptIn]:
    """A namespace's `enforce` is the admin's word: no annotation or policy below it lowers that."""
    namespace = change.namespace
    own = opt_in(
        names.QUOTA, sources_of(_own_sources(change), chain, namespace, store), namespace, store, now
    )
    admin = opt_in(names.QUOTA, sources_of([], (), namespace, store), namespace, store, now)
    return max(own.mode, admin.mode if admin.asked is Mode.ENFORCE else Mode.DISABLED), own
