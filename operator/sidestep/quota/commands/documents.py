"""Reads the YAML or JSON documents in a file, within limits, and remembers where each value was."""

import io
import itertools
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, BinaryIO

import yaml

from sidestep.model.errors import SidestepError
from sidestep.quota.core.fields import Path

MAX_BYTES = 4 << 20
MAX_DOCUMENTS = 10_000
MAX_DEPTH = 100
MAX_ALIAS_DEPTH = 10
# Counted with every alias expanded.
MAX_VALUES = 500_000

if TYPE_CHECKING:
    _Base = yaml.SafeLoader
else:
    _Base = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


class _Loader(_Base):
    """Reads dates and `=` as plain strings, as Kubernetes does."""


for _tag in ("timestamp", "value"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", lambda _, node: node.value)


class LineError(SidestepError):
    def __init__(self, line: int, problem: str) -> None:
        super().__init__(problem)
        self.line = line


@dataclass(frozen=True)
class Document:
    value: Any
    # The line of the value at a path, or of the nearest one above it.
    line_of: Callable[[Path], int]


def read_documents(file: BinaryIO) -> list[Document]:
    data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise SidestepError(f"it is larger than {MAX_BYTES >> 20} MiB")
    text = _decode(data)
    # As in kubectl, what starts like JSON is read as JSON, and as YAML if that fails.
    if not text.lstrip().startswith(("{", "[", "//", "/*")):
        return _all(_yaml(text))
    try:
        return _all(_json(text))
    except LineError as as_json:
        try:
            return _all(_yaml(text))
        except LineError as as_yaml:
            raise LineError(
                as_json.line, f"{as_json} (read as YAML, line {as_yaml.line}: {as_yaml})"
            ) from None


def _all(documents: Iterator[Document]) -> list[Document]:
    found = list(itertools.islice(documents, MAX_DOCUMENTS + 1))
    if len(found) > MAX_DOCUMENTS:
        raise SidestepError(f"it has more than {MAX_DOCUMENTS:,} documents")
    return found


def _decode(data: bytes) -> str:
    try:
        text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise LineError(line, f"it is not {error.encoding.upper()} text; save it as UTF-8") from None
    # YAML allows a byte order mark before each document, as in files joined with `cat`, but libyaml does not.
    return text.replace("\n\ufeff", "\n")


def _line_at(text: str, position: int) -> int:
    return text.count("\n", 0, position) + 1


def _json(text: str) -> Iterator[Document]:
    """Yield the JSON values that follow one another in the text, as jq prints them."""
    decoder, filled, position, line = json.JSONDecoder(), re.compile(r"\S"), 0, 1
    while first := filled.search(text, position):
        start = first.start()
        line += text.count("\n", position, start)
        try:
            value, position = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            problem = "JSON has no comments" if text.startswith(("//", "/*"), error.pos) else error.msg
            raise LineError(error.lineno, f"it is not valid JSON: {problem}") from None
        except RecursionError:
            raise LineError(line, f"it is nested more than {MAX_DEPTH} deep") from None
        except ValueError:
            raise LineError(line, "it has a number that is too long") from None
        yield Document(value, _json_lines(text[start:position], line))
        line += text.count("\n", start, position)


def _json_lines(text: str, first_line: int) -> Callable[[Path], int]:
    def line_of(path: Path) -> int:
        try:
            return first_line - 1 + next(_yaml(text)).line_of(path)
        except LineError:
            return first_line

    return line_of


def _yaml(text: str) -> Iterator[Document]:
    loader, line = _Loader(text), 1
    try:
        _check_limits(text)
        while loader.check_node():
            node = loader.get_node()
            assert node is not None
            line = node.start_mark.line + 1
            _check_one_object(node)
            yield Document(loader.construct_document(node), _yaml_lines(node))
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(error, text) from None
    except yaml.reader.ReaderError as error:
        line = text.encode().count(b"\n", 0, error.position) + 1
        raise LineError(line, f"it has the control character {chr(error.character)!r}") from None
    except (ValueError, KeyError) as error:
        raise LineError(line, f"the document that starts here has an unreadable value: {error}") from None


def _syntax_error(error: yaml.MarkedYAMLError, text: str) -> LineError:
    line = error.problem_mark.line + 1 if error.problem_mark else 1
    problem = f"it is not valid YAML: {error.problem}"
    if error.context and error.context_mark and error.context_mark.line + 1 != line:
        problem += f" ({error.context} from line {error.context_mark.line + 1})"
    shown = "".join(text.split("\n")[line - 1 : line])
    if "\t" in shown[: len(shown) - len(shown.lstrip())]:
        problem += "; indent with spaces, not tabs"
    elif "{{" in shown:
        problem += "; render the template first"
    elif shown.startswith("```"):
        problem += "; remove the Markdown fence"
    elif "\xa0" in text:
        problem += f"; line {_line_at(text, text.index(chr(0xA0)))} has a no-break space"
    return LineError(line, problem)


def _check_limits(text: str) -> None:
    """Check the limits on the parser's events, so that a small file cannot expand in memory."""
    values = 0
    # For each anchor, the values below it and the aliases that they pass through.
    anchors: dict[str | None, tuple[int, int]] = {}
    # For each open collection: its anchor, the count when it opened, and its deepest alias.
    nest: list[tuple[str | None, int, int]] = []
    for event in yaml.parse(text, _Loader):
        line, depth = event.start_mark.line + 1 if event.start_mark else 1, 0
        if isinstance(event, yaml.ScalarEvent):
            values += 1
            anchors[event.anchor] = (1, 0)
        elif isinstance(event, yaml.CollectionStartEvent):
            nest.append((event.anchor, values, 0))
            values += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before, depth = nest.pop()
            anchors[anchor] = (values - before, depth)
        elif isinstance(event, yaml.AliasEvent):
            if any(anchor == event.anchor for anchor, _, _ in nest):
                raise LineError(line, f"the alias *{event.anchor} is inside its own anchor")
            size, depth = anchors.get(event.anchor, (1, 0))
            values, depth = values + size, depth + 1
        if nest and depth > nest[-1][2]:
            nest[-1] = (*nest[-1][:2], depth)
        if len(nest) > MAX_DEPTH:
            raise LineError(line, f"it is nested more than {MAX_DEPTH} deep")
        if depth > MAX_ALIAS_DEPTH:
            raise LineError(line, f"its aliases are nested more than {MAX_ALIAS_DEPTH} deep")
        if values > MAX_VALUES:
            raise LineError(line, f"it has more than {MAX_VALUES:,} values, with its aliases written out")


def _check_one_object(node: yaml.Node) -> None:
    """Refuse a document with two `kind` keys: a forgotten `---` would silently drop a workload."""
    kinds = (
        [key for key, _ in node.value if key.value == "kind"] if isinstance(node, yaml.MappingNode) else []
    )
    if len(kinds) > 1:
        raise LineError(kinds[1].start_mark.line + 1, "a second `kind` in one document; is a `---` missing?")


def _yaml_lines(root: yaml.Node) -> Callable[[Path], int]:
    def line_of(path: Path) -> int:
        node = root
        for step in path:
            if isinstance(node, yaml.MappingNode):
                found = [value for key, value in node.value if key.value == step]
            else:
                listed = isinstance(node, yaml.SequenceNode) and isinstance(step, int)
                found = [node.value[step]] if listed else []
            if not found:
                break
            node = found[-1]
        return int(node.start_mark.line) + 1

    return line_of
