"""What every record has, and helpers that keep records small."""

import sys
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any, TypedDict

import msgspec

from sidestep.model.names import PREFIX

Json = dict[str, Any]
Labels = Mapping[str, str]

MAX_MESSAGE = 512


class Record(msgspec.Struct, frozen=True, kw_only=True, gc=False):
    """The few facts that Sidestep needs of one object. Records share parts, so never change one."""

    uid: str = ""
    namespace: str = ""
    name: str = ""
    version: int = 0


class Identity(TypedDict):
    uid: str
    namespace: str
    name: str
    version: int


class Ref(msgspec.Struct, frozen=True, gc=False, rename="camel"):
    """Names an object, as an owner reference does."""

    api_version: str
    kind: str
    name: str
    uid: str = ""

    @property
    def group(self) -> str:
        return self.api_version.rpartition("/")[0]

    def is_a(self, group: str, *kinds: str) -> bool:
        return self.kind in kinds and self.group == group

    def __str__(self) -> str:
        return f"{self.kind}/{self.name}"


_ref = lru_cache(maxsize=4096)(Ref)


def identity(body: Json) -> Identity:
    """The keyword arguments that every record takes."""
    meta = body.get("metadata") or {}
    return {
        "uid": meta.get("uid", ""),
        "namespace": sys.intern(meta.get("namespace", "")),
        "name": meta.get("name", ""),
        "version": int(meta.get("resourceVersion") or 0),
    }


def controller_of(meta: Json) -> Ref | None:
    for owner in meta.get("ownerReferences") or ():
        if owner.get("controller"):
            return _ref(owner["apiVersion"], owner["kind"], owner["name"], owner.get("uid", ""))
    return None


@lru_cache(maxsize=4096)
def _shared(items: tuple[tuple[str, str], ...]) -> Labels:
    return {sys.intern(key): sys.intern(value) for key, value in items}


def shared(labels: Labels | None) -> Labels:
    """An equal mapping that sibling records also use."""
    return _shared(tuple(labels.items()) if labels else ())


def our_annotations(meta: Json) -> Labels:
    return _shared(
        tuple(item for item in (meta.get("annotations") or {}).items() if item[0].startswith(PREFIX))
    )


def clip(text: str, limit: int = MAX_MESSAGE) -> str:
    """Shortens from the middle: a kubelet's message names the step first and the cause last."""
    if len(text) <= limit:
        return text
    half = (limit - 3) // 2
    return f"{text[:half]}...{text[-half:]}"


def some(items: Iterable[object], separator: str = ", ", limit: int = 5) -> str:
    """The first few, and how many more there are."""
    texts = list(map(str, items))
    more = [f"and {len(texts) - limit} more"] if len(texts) > limit else []
    return separator.join([*texts[:limit], *more])


def printable(text: str) -> str:
    """Someone else's text as one line that cannot drive a terminal or forge a log entry."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else " " if c.isspace() else ascii(c)[1:-1] for c in text)
