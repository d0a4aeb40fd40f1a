"""Streams the elements of a JSON array, or the values of a JSON Lines file.

ijson does the same, but gives no line number for a value or an error.
"""

import json
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, TextIO

import msgspec

from workloads.errors import WorkloadError, at_line
from workloads.readers.columns import normalize_name
from workloads.readers.textfile import MAX_CHARACTERS

MAX_NESTING = 64
CHUNK = 2**18
SPACE = re.compile(r"[\s\ufeff]*")  # files that were joined have a byte-order mark at each seam


def json_values(text: TextIO, path: Path) -> Iterator[tuple[int, Any]]:
    """Values with the line on which each starts."""
    cursor = _Cursor(text, path)
    if cursor.peek() != "[":
        while cursor.peek():
            yield cursor.line, cursor.value()
            yield from cursor.simple_lines()
        return
    for _ in cursor.members("]"):
        yield cursor.line, cursor.value()
    if cursor.peek():
        raise cursor.fault('more follows the array. Write one array, or one object such as {"prompt": ...} a line.')


def nested_values(
    text: TextIO, path: Path, containers: Collection[str], lists: Collection[str]
) -> Iterator[tuple[int, str, Any]]:
    """Streams the elements of the arrays named in `lists`, also from within those named in `containers`.

    Each comes with its line and its array's name. After them comes the outermost object itself, under the name "" and
    with those arrays empty.
    """
    cursor = _Cursor(text, path)

    def walk(depth: int) -> Iterator[tuple[int, str, Any]]:
        line, rest = cursor.line, {}
        if cursor.peek() != "{" or depth > MAX_NESTING:
            raise cursor.fault("not valid JSON for a trace (an object in braces should start here).")
        for _ in cursor.members("}"):
            if cursor.peek() != '"' or not isinstance(key := cursor.value(), str) or cursor.peek() != ":":
                raise cursor.fault("not valid JSON (a name in quotes and a colon are missing). Is the file cut short?")
            cursor.step()
            if cursor.peek() != "[" or (name := normalize_name(key)) not in (*containers, *lists):
                rest[key] = cursor.value()
                continue
            rest[key] = []
            for _ in cursor.members("]"):
                yield from [(cursor.line, name, cursor.value())] if name in lists else walk(depth + 1)
        if not depth:
            yield line, "", rest

    while start := cursor.peek():
        for _ in cursor.members("]") if start == "[" else [None]:
            yield from walk(0)


class _Cursor:
    """A position in a text that is read a chunk at a time, with its line number."""

    def __init__(self, text: TextIO, path: Path) -> None:
        self.line = 1
        self._text = text
        self._path = path
        self._buffer = ""
        self._position = 0
        self._decode = json.JSONDecoder(strict=False).raw_decode

    def peek(self) -> str:
        """The next character that is not white space; empty at the end."""
        skipped = 0
        while True:
            space = SPACE.match(self._buffer, self._position)
            assert space
            if (skipped := skipped + space.end() - self._position) > MAX_CHARACTERS:
                raise self.fault(f"white space goes on past the limit of {MAX_CHARACTERS:,} characters. Remove it.")
            self._advance(space.end())
            if self._position < len(self._buffer) or not self._read():
                return self._buffer[self._position : self._position + 1]

    def step(self) -> None:
        self._position += 1

    def members(self, closer: str) -> Iterator[None]:
        """Steps through an array or an object, and stops at the start of each member for the caller to read it."""
        self.step()
        while self.peek() != closer:
            yield
            if self.peek() == ",":
                self.step()
            elif self.peek() != closer:
                kind = "array" if closer == "]" else "object"
                raise self.fault(f"a comma or the {kind}'s closing {closer} is missing. Is the file cut short?")
        self.step()

    def value(self) -> Any:
        while True:
            try:
                value, end = self._decode(self._buffer, self._position)
                break
            except json.JSONDecodeError as error:
                line = self.line + self._buffer.count("\n", self._position, error.pos)
                cut = error.pos >= len(self._buffer) - 16 or error.msg.startswith("Unterminated")
                if not (cut and self._read()):
                    where = f", in the row that starts on line {self.line}" if line != self.line else ""
                    raise at_line(self._path, line, f"not valid JSON ({error.msg}{where}).") from None
            except RecursionError:
                raise self._too_deep() from None
            except ValueError:
                raise self.fault("a number has thousands of digits.") from None
        opened = self._buffer.count("[", self._position, end) + self._buffer.count("{", self._position, end)
        if opened > MAX_NESTING and nesting(value) > MAX_NESTING:
            raise self._too_deep()
        self._advance(end)
        return value

    def simple_lines(self) -> Iterator[tuple[int, Any]]:
        """The fast path for JSON Lines: decodes buffered lines until one is not a single, shallow value."""
        buffer, decode = self._buffer, msgspec.json.decode
        while buffer.startswith("\n", self._position) and (end := buffer.find("\n", self._position + 1)) > 0:
            line = buffer[self._position : end]
            if line.count("[") + line.count("{") > MAX_NESTING:
                return
            try:
                value = decode(line)
            except (msgspec.MsgspecError, ValueError):
                return
            self._position = end
            self.line += 1
            yield self.line, value

    def fault(self, cause: str) -> WorkloadError:
        return at_line(self._path, self.line, cause)

    def _too_deep(self) -> WorkloadError:
        return self.fault(f"the row is nested deeper than the limit of {MAX_NESTING} levels.")

    def _advance(self, position: int) -> None:
        self.line += self._buffer.count("\n", self._position, position)
        self._position = position

    def _read(self) -> bool:
        held = len(self._buffer) - self._position
        if held >= MAX_CHARACTERS:
            raise self.fault(f"the row is longer than the limit of {MAX_CHARACTERS:,} characters.")
        more = self._text.read(min(max(CHUNK, held), MAX_CHARACTERS - held))
        self._buffer, self._position = self._buffer[self._position :] + more, 0
        return bool(more)


def nesting(value: Any) -> int:
    depth, level = 0, [value]
    while level := [inner for inner in level if isinstance(inner, list | dict)]:
        depth += 1
        level = [inner for outer in level for inner in (outer.values() if isinstance(outer, dict) else outer)]
    return depth
