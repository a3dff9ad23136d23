"""What a bundle holds and lacks, and the texts of its files. Every text passes the Redactor here."""

import json
from typing import NamedTuple

import yaml

from sidestep.admin.bundle.redaction import Redactor
from sidestep.model.base.record import Json, clip
from sidestep.model.base.times import format_time

INDEX = "index.yaml"
MAX_LIST_BYTES = 4 << 20
_LEFT_OUT = (
    "Secrets, ConfigMaps, the kubeconfig, users' pods and workloads, environment variables, commands, "
    "termination messages, and all but a few well-known labels, annotations and flags."
)
_CAUTION = (
    "It names nodes, namespaces, workloads and images, and texts may hold addresses. In messages and logs, "
    "[removed] stands for what looked like a credential or a program's output. Read it before you share it."
)


class _File(NamedTuple):
    holds: str
    # A log's text, a list of objects, or one object.
    content: str | list[Json] | Json
    # For a list: how many objects were seen.
    seen: int = 0
    # Whether there is more than was seen.
    cut: bool = False


class Contents:
    def __init__(self) -> None:
        self._files: dict[str, _File] = {}
        self.forbidden: list[Json] = []
        self.unread: list[Json] = []

    def add(self, name: str, holds: str, data: Json) -> None:
        self._files[name] = _File(holds, data)

    def add_list(self, name: str, holds: str, items: list[Json], seen: int, *, whole: bool) -> None:
        self._files[name] = _File(holds, items, seen, not whole)

    def add_log(self, name: str, holds: str, log: str, *, cut: bool) -> None:
        self._files[name] = _File(holds, log, cut=cut)

    def miss(self, what: str, why: str, *, forbidden: bool = False) -> None:
        """Note something that could not be read."""
        (self.forbidden if forbidden else self.unread).append({"what": what, "why": why})

    def render(self, redactor: Redactor, now: float) -> dict[str, str]:
        """Return the text of each file by its name, the index first."""
        texts, entries = {}, []
        for name, file in sorted(self._files.items()):
            entry: Json = {"file": name, "holds": file.holds}
            if isinstance(file.content, str):
                texts[name] = redactor.log(file.content)
                entry |= {"cut": "only its end is here"} if file.cut else {}
            elif isinstance(file.content, list):
                items = _that_fit(file.content, redactor)
                texts[name], entry["objects"] = "[" + ",\n".join(items) + "]\n", len(items)
                if file.cut or len(items) < file.seen:
                    entry["cut"] = f"there are {'over ' if file.cut else ''}{file.seen}"
            else:
                texts[name] = json.dumps(redactor.data(file.content), indent=1) + "\n"
            entries.append(entry)
        missing = {
            key: [{**miss, "why": clip(redactor.text(miss["why"]), 1024)} for miss in misses]
            for key, misses in (("forbidden", self.forbidden), ("notRead", self.unread))
        }
        index = {"made": format_time(now), "caution": _CAUTION, "neverHolds": _LEFT_OUT, **missing}
        return {INDEX: yaml.safe_dump({**index, "files": entries}, sort_keys=False, width=110), **texts}


def _that_fit(items: list[Json], redactor: Redactor) -> list[str]:
    """Return the items as JSON, apart from any that would take the file over MAX_LIST_BYTES."""
    texts, room = [], MAX_LIST_BYTES
    for item in items:
        if len(json.dumps(item)) < room and len(text := json.dumps(redactor.data(item), indent=1)) + 3 < room:
            texts.append(text)
            room -= len(text) + 2
    return texts
