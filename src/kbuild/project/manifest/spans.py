"""Finds where a value stands in JSON or TOML text that is known to be valid."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import NamedTuple

Pointer = tuple[str | int, ...]


class Span(NamedTuple):
    start: int
    end: int


def _after(pattern: re.Pattern[str], text: str, position: int) -> int:
    match = pattern.match(text, position)
    return match.end() if match else position + 1


class JsonSpans:
    """Descends only where it is asked to; the standard library's scanner skips the rest."""

    _GAP = re.compile(r"[ \t\r\n,:]*")

    def __init__(self, text: str) -> None:
        self._text = text
        self._decode = json.JSONDecoder().raw_decode
        self._root = _after(self._GAP, text, 0)
        self._known: dict[int, dict[str | int, Span]] = {}

    def _members(self, start: int) -> Iterator[tuple[str | int, Span]]:
        text, index = self._text, 0
        position = _after(self._GAP, text, start + 1)
        while text[start] in "[{" and text[position] not in "]}":
            key: str | int = index
            if text[start] == "{":
                key, position = self._decode(text, position)
                position = _after(self._GAP, text, position)
            end = self._decode(text, position)[1]
            yield key, Span(position, end)
            position, index = _after(self._GAP, text, end), index + 1

    def find(self, pointer: Pointer) -> Span | None:
        span: Span | None = Span(self._root, len(self._text))
        for key in pointer:
            if span is None:
                break
            if span.start not in self._known:
                self._known[span.start] = dict(self._members(span.start))
            span = self._known[span.start].get(key)
        return span

    def repeats(self) -> Iterator[tuple[Pointer, Span]]:
        pending: list[tuple[Pointer, int]] = [((), self._root)]
        for pointer, start in pending:
            seen = set()
            for key, span in self._members(start):
                if key in seen:
                    yield (*pointer, key), span
                seen.add(key)
                pending.append(((*pointer, key), span.start))


class TomlSpans:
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
        self._last_index: dict[Pointer, int] = {}
        table: Pointer = ()
        position = 0
        while (position := _after(self._GAP, text, position)) < len(text):
            if text[position] == "[":
                table, position = self._header(position)
            else:
                position = self._assignment(table, position)

    def find(self, pointer: Pointer) -> Span | None:
        return self._spans.get(pointer)

    def _key(self, position: int) -> tuple[list[str], int]:
        import tomli

        parts = []
        while match := self._KEY.match(self._text, position):
            parts.append(tomli.loads(f"k = {match[1]}")["k"] if match[1][0] in "\"'" else match[1])
            position = match.end()
            if not match[2]:
                break
        return parts, position

    def _header(self, start: int) -> tuple[Pointer, int]:
        brackets = 2 if self._text.startswith("[[", start) else 1
        parts, position = self._key(start + brackets)
        pointer: Pointer = ()
        for count, part in enumerate(parts, 1):
            pointer = (*pointer, part)
            if brackets == 2 and count == len(parts):
                self._last_index[pointer] = self._last_index.get(pointer, -1) + 1
            if pointer in self._last_index:
                pointer = (*pointer, self._last_index[pointer])
        self._spans[pointer] = Span(start, position + brackets)
        return pointer, position + brackets

    def _assignment(self, table: Pointer, start: int) -> int:
        parts, position = self._key(start)
        return self._value((*table, *parts), _after(self._EQUALS, self._text, position))

    def _value(self, pointer: Pointer, start: int) -> int:
        text = self._text
        if text[start] in "[{":
            position, index = start + 1, 0
            while text[position := _after(self._GAP, text, position)] not in "]}":
                if text[start] == "[":
                    position, index = self._value((*pointer, index), position), index + 1
                else:
                    position = self._assignment(pointer, position)
            end = position + 1
        else:
            end = _after(self._SCALAR, text, start)
        self._spans[pointer] = Span(start, end)
        return end
