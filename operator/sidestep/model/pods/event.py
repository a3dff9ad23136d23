"""What Sidestep keeps of a Kubernetes Event about a pod."""

import contextlib
import sys

from sidestep.model.base.record import Json, Record, clip, identity
from sidestep.model.base.times import parse_time

# The one Normal event that matters: it shows that a pod got past an earlier sandbox or mount failure.
PULLING = "Pulling"
# Sidestep's own Event, by which replicas and commands learn that a namespace refuses steered pods.
STEERING_REFUSED = "SteeringRefused"
# On that Event: when steering resumes.
REFUSED_UNTIL = "sidestep.dev/refused-until"


class PodEvent(Record, frozen=True, kw_only=True, gc=False):
    """A Warning or Pulling event, with the times at which it was first and last seen."""

    pod_uid: str
    reason: str
    message: str = ""
    first_at: float = 0.0
    at: float = 0.0
    count: int = 1
    # The time in the annotation REFUSED_UNTIL; 0 if there is none that can be read.
    refused_until: float = 0.0


def parse_event(body: Json) -> PodEvent | None:
    """Read an Event, or return None unless it is a Warning or Pulling event about a pod."""
    about, reason = body.get("involvedObject") or {}, body.get("reason") or ""
    if about.get("kind") != "Pod" or not (body.get("type") == "Warning" or reason == PULLING):
        return None
    seen = (
        (body.get("series") or {}).get("lastObservedTime")
        or body.get("lastTimestamp")
        or body.get("eventTime")
    )
    created = body["metadata"].get("creationTimestamp")
    message = (body.get("message") or "").removeprefix("(combined from similar events): ")
    until = 0.0
    if reason == STEERING_REFUSED:
        with contextlib.suppress(ValueError):
            until = parse_time((body["metadata"].get("annotations") or {}).get(REFUSED_UNTIL))
    return PodEvent(
        **identity(body),
        pod_uid=about.get("uid", ""),
        reason=sys.intern(clip(reason, 128)),
        message="" if reason == PULLING else clip(message),
        # The API server stamps the creation. The other times come from the clock of the node.
        first_at=parse_time(created or body.get("firstTimestamp") or body.get("eventTime") or seen),
        at=parse_time(seen or created),
        count=body.get("count") or 1,
        refused_until=until,
    )
