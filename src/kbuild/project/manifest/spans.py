"""Finds the position of a value in JSON or TOML text that is known to be valid."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import NamedTuple

# The keys and list indexes that lead from the top of a document to a value.
Pointer = tuple[str | int, ...]


class Span(NamedTuple):
    """Holds a range of character offsets. `end` is exclusive."""

    start: int
    end: int


def _skip(pattern: re.Pattern[str], text: str, position: int) -> int:
    """Returns the offset after the pattern's match. Without a match it moves on by one, so that scanning ends."""
    match = pattern.match(text, position)
    return match.end() if match else position + 1


class JsonSpans:
    """Finds values in JSON. It descends only where asked, and the standard library's scanner skips the rest."""

    _GAP = re.compile(r"[ \t\r\n,:]*")

    def __init__(self, text: str) -> None:
        self._text = text
        self._decode = json.JSONDecoder().raw_decode
        self._root = _skip(self._GAP, text, 0)
        self._members_by_start: dict[int, dict[str | int, Span]] = {}

    def _members(self, start: int) -> Iterator[tuple[str | int, Span]]:
        """Yields the key or index, and the span, of each member of the value at `start`. A scalar has none."""
        text = self._text
        index = 0
        position = _skip(self._GAP, text, start + 1)
        while text[start] in "[{" and text[position] not in "]}":
            key: str | int = index
            if text[start] == "{":
                key, position = self._decode(text, position)
                position = _skip(self._GAP, text, position)
            _, end = self._decode(text, position)
            yield key, Span(position, end)
            position = _skip(self._GAP, text, end)
            index += 1

    def find(self, pointer: Pointer) -> Span | None:
        span: Span | None = Span(self._root, len(self._text))
        for key in pointer:
            if span is None:
                break
            if span.start not in self._members_by_start:
                self._members_by_start[span.start] = dict(self._members(span.start))
            span = self._members_by_start[span.start].get(key)
        return span

    def repeats(self) -> Iterator[tuple[Pointer, Span]]:
        """Yields the pointer and the value's span for each key that repeats an earlier key of its object."""
        pending: list[tuple[Pointer, int]] = [((), self._root)]
        for pointer, start in pending:
            seen = set()
            for key, span in self._members(start):
                if key in seen:
                    yield (*pointer, key), span
                seen.add(key)
                pending.append(((*pointer, key), span.start))


class TomlSpans:
    """Finds values in TOML, by scanning the whole text once. The span of a `[table]` is its header."""

    _GAP = re.compile(r"(?:[ \t\r\n,]+|#[^\n]*)*")
    _KEY = re.compile(r"""[ \t]*("(?:[^"\\]|\\.)*"|'[^']*'|[^\s.=\]]+)[ \t]*(\.?)""")
    _EQUALS = re.compile(r"=[ \t]*")
    _SCALAR = re.compile(
        r'"""(?:[^"\\]|\\.|"(?!""))*"{3,5}'
        r"|'''.*?'{3,5}"
        r'|"(?:[^"\\]|\\.)*"'
        r"|'[^']*'"
        r"|[^\s,\]}#]+(?: [0-9]{2}:[^\s,\]}#]+)?",
        re.S,
    )

    def __init__(self, text: str) -> None:
        self._text = text
        self._spans: dict[Pointer, Span] = {}
        self._last_index: dict[Pointer, int] = {}  # for each array of tables, the index of its latest table
        table: Pointer = ()
        position = 0
        while (position := _skip(self._GAP, text, position)) < len(text):
            if text[position] == "[":
                table, position = self._scan_header(position)
            else:
                position = self._scan_assignment(table, position)

    def find(self, pointer: Pointer) -> Span | None:
        return self._spans.get(pointer)

    def _scan_key(self, position: int) -> tuple[list[str], int]:
        """Returns the parts of the dotted key at this position, and the offset after it."""
        import tomli

        parts = []
        while match := self._KEY.match(self._text, position):
            part, dot = match.groups()
            is_quoted = part[0] in "\"'"
            parts.append(tomli.loads(f"k = {part}")["k"] if is_quoted else part)
            position = match.end()
            if not dot:
                break
        return parts, position

    def _scan_header(self, start: int) -> tuple[Pointer, int]:
        """Records a `[table]` or `[[table]]` header, and returns its pointer and the offset after it."""
        brackets = 2 if self._text.startswith("[[", start) else 1
        parts, position = self._scan_key(start + brackets)
        pointer: Pointer = ()
        for count, part in enumerate(parts, 1):
            pointer = (*pointer, part)
            if brackets == 2 and count == len(parts):
                self._last_index[pointer] = self._last_index.get(pointer, -1) + 1
            if pointer in self._last_index:
                pointer = (*pointer, self._last_index[pointer])
        self._spans[pointer] = Span(start, position + brackets)
        return pointer, position + brackets

    def _scan_assignment(self, table: Pointer, start: int) -> int:
        """Records the spans of a `key = value`, and returns the offset after it."""
        parts, position = self._scan_key(start)
        return self._scan_value((*table, *parts), _skip(self._EQUALS, self._text, position))

    def _scan_value(self, pointer: Pointer, start: int) -> int:
        """Records the spans of a value and of everything inside it, and returns the offset after it."""
        text = self._text
        if text[start] in "[{":
            index = 0
            position = _skip(self._GAP, text, start + 1)
            while text[position] not in "]}":
                if text[start] == "[":
                    position = self._scan_value((*pointer, index), position)
                    index += 1
                else:
                    position = self._scan_assignment(pointer, position)
                position = _skip(self._GAP, text, position)
            end = position + 1
        else:
            end = _skip(self._SCALAR, text, start)
        self._spans[pointer] = Span(start, end)
        return end
