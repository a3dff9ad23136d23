"""Objects that the operator of release 321ff49 stored on a lab, as the API server returned them."""

import json
from pathlib import Path

DETOUR, POLICY, INVALID_POLICY, LEDGER = STORED = json.loads(
    (Path(__file__).parents[1] / "data/stored-321ff49.json").read_text()
)


def fields(value, path=""):
    """Returns each scalar by its path, so that a test can allow new fields and name a lost one."""
    if not isinstance(value, dict | list | tuple):
        return {path: value}
    children = value.items() if isinstance(value, dict) else enumerate(value)
    return {at: leaf for key, child in children for at, leaf in fields(child, f"{path}/{key}").items()}


def lost(stored, current):
    """Returns the fields of the stored spec and status that `current` lacks or has changed."""
    before, after = (
        fields({part: body.get(part, {}) for part in ("spec", "status")}) for body in (stored, current)
    )
    return dict(before.items() - after.items())
