"""What a workload asks of its namespace's quotas."""

from collections.abc import Sequence

import msgspec

from sidestep.model.record import Labels
from sidestep.quota.core.charges import Part


class Ownership(msgspec.Struct, frozen=True, kw_only=True, rename="camel", omit_defaults=True):
    """How to tell a workload's own objects, beyond their owner references."""

    # All its pods have these.
    labels: Labels = {}
    # A StatefulSet's volume claims have no owner, and are named by one of these prefixes and an ordinal.
    volume_prefixes: tuple[str, ...] = ()
    ordinals: tuple[int, int] = (0, 0)
    # No rollout will replace its pods, so each fills one place in the demand, whatever its size has become.
    keeps_pods: bool = False


class Outlook(msgspec.Struct, frozen=True):
    """A later, larger demand. That it may not fit is worth a warning and never a refusal."""

    when: str
    parts: Sequence[Part]


class Demand(msgspec.Struct, frozen=True, kw_only=True):
    parts: Sequence[Part] = ()
    ownership: Ownership = Ownership()
    outlooks: Sequence[Outlook] = ()
    # The parts are those of one run, which is checked again when it starts.
    scheduled: bool = False
    # A rollout must add a pod before it may remove one.
    must_surge: bool = False
    # What could not be counted, each as the rest of a sentence about the workload.
    notes: Sequence[str] = ()
