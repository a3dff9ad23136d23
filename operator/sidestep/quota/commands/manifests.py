"""Reads the Kubernetes objects in the files given with -f, and unpacks Lists."""

import contextlib
import sys
from collections.abc import Iterator
from dataclasses import dataclass

from sidestep.model.errors import SidestepError
from sidestep.model.record import Json
from sidestep.quota.commands.documents import Document, LineError, read_documents
from sidestep.quota.core.fields import Field, FieldError, Path


@dataclass(frozen=True)
class Manifest:
    """One object from a file, with its position there for error messages."""

    # Its apiVersion and kind are text, and its metadata is a mapping.
    body: Json
    file: str
    document: Document
    path: Path

    @property
    def group(self) -> str:
        return str(self.body["apiVersion"]).rpartition("/")[0]

    def is_a(self, group: str, kind: str) -> bool:
        return (self.group, self.body["kind"]) == (group, kind)

    def __str__(self) -> str:
        return f"{self.body['kind']} {self.body['metadata'].get('name') or ''}".strip()

    @contextlib.contextmanager
    def located(self) -> Iterator[Field]:
        """Yield the object, and add the file and line to any FieldError that is raised."""
        try:
            yield Field(self.body)
        except FieldError as error:
            line = self.document.line_of((*self.path, *error.path))
            raise SidestepError(f"{self.file}, line {line}: {self}: {error}") from None


def read_manifests(name: str) -> list[Manifest]:
    """Return the objects in a file, or in standard input if `name` is `-`."""
    file = "standard input" if name == "-" else name
    try:
        with contextlib.nullcontext(sys.stdin.buffer) if name == "-" else open(name, "rb") as stream:
            documents = [document for document in read_documents(stream) if document.value is not None]
        if not documents:
            raise SidestepError("it has no objects")
        return [
            Manifest(body, file, document, path)
            for document in documents
            for path, body in _objects(document)
        ]
    except OSError as error:
        raise SidestepError(f"cannot read {file}: {error.strerror}") from None
    except LineError as error:
        raise SidestepError(f"{file}, line {error.line}: {error}") from None
    except SidestepError as error:
        raise SidestepError(f"{file}: {error}") from None


def _objects(document: Document) -> Iterator[tuple[Path, Json]]:
    # Each with the apiVersion and kind that the items of a typed list may leave out.
    pending = [(Field(document.value), "", "")]
    try:
        while pending:
            field, api_version, kind = pending.pop()
            if isinstance(field.value, list):
                pending += [(item, api_version, kind) for item in reversed(field.each()) if item]
                continue
            if not isinstance(field.value, dict):
                raise field.wrong("a Kubernetes object")
            api_version, kind = field["apiVersion"].text() or api_version, field["kind"].text() or kind
            if kind.endswith("List") and "items" in field.value:
                pending += [
                    (item, api_version, kind.removesuffix("List")) for item in field["items"].each()[::-1]
                ]
            elif not kind:
                raise field["kind"].wrong("a kind such as Deployment")
            elif not api_version:
                raise field["apiVersion"].wrong("an API version such as apps/v1")
            else:
                head = {"apiVersion": api_version, "kind": kind, "metadata": field["metadata"].mapping()}
                yield field.path, field.value | head
    except FieldError as error:
        raise LineError(document.line_of(error.path), str(error).removeprefix(": ")) from None
