"""YAML read as text with line numbers, so that `1.10` stays `1.10` and every problem has a place."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from publisher.errors import RecipeError

MAX_BYTES = 1_000_000
MAX_DEPTH = 20
MAX_VALUES = 50_000
MAX_EXPANDED_CHARACTERS = 10 * MAX_BYTES

KeyPath = tuple[str | int, ...]

_NULLS = ("", "~", "null", "Null", "NULL")
_MERGE = "<<"
_HARMLESS_TAGS = (
    None,
    "!",
    *(f"tag:yaml.org,2002:{kind}" for kind in ("str", "int", "float", "bool", "seq", "map")),
)
_TOO_DEEP = f"nested more than {MAX_DEPTH} levels deep."
_ADVICE = "Check the indentation, and quote text that has ': ', ' #' or brackets."
_SUSPECTS = {
    "\t": "Indent with spaces, not tabs.",
    "\N{NO-BREAK SPACE}": "Retype the no-break space on this line or the one above.",
    "```": "Remove the ``` lines, which belong to Markdown.",
    "\\": "Put a Windows path in single quotes, or write it with '/'.",
}
_PARSER = yaml.CSafeLoader if yaml.__with_libyaml__ else yaml.SafeLoader


@dataclass(frozen=True)
class Problem:
    line: int
    text: str


@dataclass
class Document:
    """`data` holds dicts, lists, strings and None. `problems` are those that did not stop the reading."""

    path: Path
    data: Any = None
    lines: dict[KeyPath, int] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)

    def line_of(self, place: KeyPath) -> int:
        """The line of a value, or of the nearest thing that holds it."""
        while place and place not in self.lines:
            place = place[:-1]
        return self.lines.get(place, 1)


@dataclass
class _Node:
    line: int
    value: "str | list[_Node] | dict[str, tuple[int, _Node]] | None"


class _UnreadableError(Exception):
    def __init__(self, line: int, text: str) -> None:
        self.problem = Problem(line, text)


def _line(event: Any) -> int:
    return int(event.start_mark.line) + 1


class _Reader:
    """Builds nodes from the parser's events, and stops at the first limit that is passed."""

    def __init__(self, events: Iterator[Any], document: Document) -> None:
        self._events = events
        self._document = document
        self._anchors: dict[str, _Node] = {}
        self._values = 0
        self._characters = 0

    def read(self) -> None:
        roots = [
            self._node(next(self._events), 0)
            for event in self._events
            if isinstance(event, yaml.DocumentStartEvent)
        ]
        roots = [root for root in roots if root.value is not None]
        if len(roots) > 1:
            raise _UnreadableError(roots[1].line, "a second YAML document starts here. Keep one to a file.")
        self._values = self._characters = 0
        if roots:
            self._document.data = self._expand(roots[0], (), roots[0].line)

    def _count(self, line: int, depth: int, characters: int = 0) -> None:
        self._values += 1
        self._characters += characters
        if depth > MAX_DEPTH:
            raise _UnreadableError(line, _TOO_DEEP)
        if self._values > MAX_VALUES or self._characters > MAX_EXPANDED_CHARACTERS:
            limit = f"{MAX_VALUES:,} values or {MAX_EXPANDED_CHARACTERS:,} characters"
            raise _UnreadableError(line, f"more than {limit}, with aliases expanded.")

    def _node(self, event: Any, depth: int) -> _Node:
        line = _line(event)
        self._count(line, depth)
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise _UnreadableError(
                    line, "no earlier anchor has this name. Quote text that starts with '*'."
                )
            return self._anchors[event.anchor]
        if event.tag not in _HARMLESS_TAGS:
            raise _UnreadableError(line, "YAML tags are not used here. Quote text that starts with '!'.")
        if isinstance(event, yaml.ScalarEvent):
            node = _Node(line, None if event.implicit[0] and event.value in _NULLS else event.value)
        elif isinstance(event, yaml.SequenceStartEvent):
            node = _Node(line, [self._node(item, depth + 1) for item in self._children()])
        else:
            node = _Node(line, self._mapping(depth + 1))
        if event.anchor:
            self._anchors[event.anchor] = node
        return node

    def _children(self) -> Iterator[Any]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield event

    def _mapping(self, depth: int) -> dict[str, tuple[int, _Node]]:
        entries: dict[str, tuple[int, _Node]] = {}
        for event in self._children():
            key, value = self._node(event, depth), self._node(next(self._events), depth)
            if not isinstance(key.value, str):
                raise _UnreadableError(_line(event), "a key must be a word. Quote text that has brackets.")
            if "\N{NO-BREAK SPACE}" in key.value:
                raise _UnreadableError(
                    _line(event), "a no-break space, as in text from a web page: retype it."
                )
            if key.value in entries:
                text = f"`{key.value[:100]}` is given twice; the first is on line {entries[key.value][0]}."
                self._document.problems.append(Problem(_line(event), text))
            else:
                entries[key.value] = (_line(event), value)
        if _MERGE not in entries:
            return entries
        line, merged = entries.pop(_MERGE)
        for base in merged.value if isinstance(merged.value, list) else [merged]:
            if not isinstance(base.value, dict):
                raise _UnreadableError(line, "`<<` takes the alias of a mapping, such as `<<: *base`.")
            for name, entry in base.value.items():
                self._count(line, depth)
                entries.setdefault(name, entry)
        return entries

    def _expand(self, node: _Node, place: KeyPath, line: int) -> Any:
        self._count(line, len(place), len(str(place[-1])) if place else 0)
        self._document.lines[place] = line
        if isinstance(node.value, list):
            return [self._expand(item, (*place, index), item.line) for index, item in enumerate(node.value)]
        if isinstance(node.value, dict):
            return {key: self._expand(item, (*place, key), at) for key, (at, item) in node.value.items()}
        self._characters += len(node.value or "")
        return node.value


def failure(path: Path, problems: list[Problem], most: int = 50) -> RecipeError:
    """One error for all the problems, each as `file:line: cause`, which editors turn into links."""
    ordered = sorted(dict.fromkeys(problems), key=lambda problem: problem.line)
    lines = [f"{path}:{problem.line}: {problem.text}" for problem in ordered[:most]]
    if len(ordered) == 1:
        return RecipeError(lines[0])
    rest = [f"and {len(ordered) - most} more"] if len(ordered) > most else []
    return RecipeError("\n  ".join([f"{len(ordered)} problems in {path}:", *lines, *rest]))


def read_document(path: Path) -> Document:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise RecipeError(f"Cannot read {path}: {error.strerror}.") from error
    if len(content) > MAX_BYTES:
        raise RecipeError(
            f"{path} is larger than {MAX_BYTES:,} bytes, the limit for YAML files. "
            "If it is a checkpoint, `publisher init` writes a recipe for it."
        )
    document = Document(path)
    # Parser errors are not chained, since they quote the line and it may hold a URL with credentials.
    try:
        _Reader(yaml.parse(content, _PARSER), document).read()
    except _UnreadableError as error:
        raise failure(path, [*document.problems, error.problem]) from None
    except yaml.MarkedYAMLError as error:
        raise failure(path, [*document.problems, _syntax_problem(error, content)]) from None
    except yaml.reader.ReaderError as error:
        line = content.count(b"\n", 0, error.position) + 1
        raise failure(path, [Problem(line, f"not text ({error.reason}). Save the file as UTF-8.")]) from None
    return document


def _syntax_problem(error: yaml.MarkedYAMLError, content: bytes) -> Problem:
    index = error.problem_mark.line if error.problem_mark else 0
    if "nesting depth" in str(error.problem):
        return Problem(index + 1, _TOO_DEEP)
    text = f"not valid YAML: {error.problem}"
    if error.context_mark and error.context_mark.line != index:
        text += f" ({error.context} from line {error.context_mark.line + 1})"
    # The parser often stumbles one line after the cause.
    nearby = b"".join(content.splitlines()[max(index - 1, 0) : index + 1])
    advice = next((advice for suspect, advice in _SUSPECTS.items() if suspect.encode() in nearby), _ADVICE)
    return Problem(index + 1, f"{text}. {advice}")
