"""Sets, removes and adds a `kbuild/1` manifest's keys and kernels in its text. Comments and all other bytes stay."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from kbuild.project.manifest import toml
from kbuild.project.manifest.document import Document
from kbuild.project.manifest.edit import Splice, changed
from kbuild.project.manifest.spans import Pointer, Span

_COMMA = re.compile(r"\s*,[ \t]*")
_COMMENT = re.compile(r"(?:#|//)[^\r\n]*|/\*.*?\*/", re.S)
_REST_OF_LINE = re.compile(r"[^\r\n]*")
_BLANK_LINES = re.compile(r"(?:\r?\n)?(?:[ \t]*\r?\n)*")


class Rewriter:
    """It collects changes to the document as it was read. `text` applies them."""

    def __init__(self, document: Document) -> None:
        self._document = document
        self._text = document.text
        self._splices: list[Splice] = []

    @property
    def text(self) -> str:
        return changed(self._text, self._splices)

    def _replace(self, start: int, end: int, new: str = "") -> None:
        self._splices.append(Splice(Span(start, end), new.replace("\n", self._document.newline)))

    def _data(self, at: Pointer) -> Any:
        data = self._document.data
        for key in at:
            data = data[key]
        return data

    def _line_start(self, position: int) -> int:
        return self._text.rfind("\n", 0, position) + 1

    def _line_end(self, position: int) -> int:
        return position + len(_REST_OF_LINE.findall(self._text, position)[0])

    def _is_header(self, at: Pointer) -> bool:
        """Is it a TOML table whose keys have a line each: under a header, or dotted?"""
        is_table = self._document.is_toml and isinstance(self._data(at), dict)
        return is_table and not (self._document.has(at) and self._text[self._document.span(at).start] == "{")

    def _lines_of(self, at: Pointer) -> Iterator[Span]:
        """Of a TOML key or table, and of all that it holds."""
        if self._document.has(at):
            start, end = self._document.span(at)
            yield Span(self._line_start(start), end)
        if self._is_header(at):
            for key in self._data(at):
                yield from self._lines_of((*at, key))

    def _spelled(self, value: Any) -> str:
        return toml.value(value) if self._document.is_toml else json.dumps(value, ensure_ascii=False)

    def _gaps(self, at: Pointer) -> list[str]:
        """The text of a list before each item, and after the last."""
        whole = self._document.span(at)
        items = (self._document.span((*at, index)) for index in range(len(self._data(at))))
        edges = [whole.start + 1, *(edge for item in items for edge in item), whole.end - 1]
        return [self._text[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True)]

    def _has_comments(self, at: Pointer) -> bool:
        return isinstance(self._data(at), list) and any(map(_COMMENT.search, self._gaps(at)))

    def _with_comments(self, at: Pointer, items: Sequence[Any]) -> str:
        """The new list, an item to a line. A comment stays with its item, and outlasts one that goes."""
        gaps = [gap.partition("\n") for gap in self._gaps(at)]
        above = [
            _COMMENT.findall(rest if index else first + "\n" + rest) for index, (first, _, rest) in enumerate(gaps)
        ]
        beside = [_COMMENT.findall(first) for first, _, _ in gaps[1:]]
        unused, lines = dict(enumerate(self._data(at))), []
        for position, item in enumerate(items, 1):
            spelled = self._spelled(item) + ("," if self._document.is_toml or position < len(items) else "")
            if (index := next((n for n, old in unused.items() if old == item), None)) is None:
                lines.append(spelled)
            else:
                del unused[index]
                lines += [*above[index], "  ".join([spelled, *beside[index]])]
        lines += [*(comment for index in unused for comment in (*above[index], *beside[index])), *above[-1]]
        line = self._text[self._line_start(self._document.span(at).start) :]
        indent = line[: len(line) - len(line.lstrip(" \t"))]
        return "".join(["[\n", *(f"{indent}  {line}\n" for line in lines), f"{indent}]"])

    def _insert(self, table: Pointer, key: str, value: Any) -> None:
        """After a key that every such table has, and that therefore stays."""
        end = self._document.span((*table, "targets" if table else "schema")).end
        if self._is_header(table):
            self._replace(self._line_end(end), self._line_end(end), "\n" + toml.assignment(key, value).rstrip("\n"))
        elif self._document.is_toml:
            self._replace(end, end, f", {key} = {self._spelled(value)}")
        else:
            self._replace(end, end, f',\n{"      " if table else "  "}"{key}": {self._spelled(value)}')

    def _remove_lines(self, at: Pointer) -> None:
        for start, end in self._lines_of(at):
            rest = self._text[end : self._line_end(end)]
            if rest.strip():
                self._replace(start, end + len(rest) - len(rest.lstrip()))
            else:
                self._replace(start, self._text.find("\n", end) + 1 or len(self._text))

    def set(self, table: Pointer, key: str, value: Any) -> None:
        """An empty list or table takes the key out, where it has a line of its own."""
        at = (*table, key)
        if key not in self._data(table):
            self._insert(table, key, value)
        elif self._has_comments(at):
            self._replace(*self._document.span(at), self._with_comments(at, value))
        elif self._is_header(at) or (self._is_header(table) and not value):
            self._remove_lines(at)
            if value:
                self._insert(table, key, value)
        elif self._is_header(table):
            start, end = self._document.span(at)
            self._replace(self._line_start(start), end, toml.assignment(key, value).rstrip("\n"))
        else:
            self._replace(*self._document.span(at), self._spelled(value))

    @property
    def _has_kernel_tables(self) -> bool:
        """As `[[kernels]]`, rather than as the items of one list."""
        return self._document.is_toml and not self._document.has(("kernels",))

    def _remove_table(self, at: Pointer) -> None:
        """With the comments inside it and right above it. Those below may be about anything."""
        lines = list(self._lines_of(at))
        start, end = lines[0].start, self._line_end(max(line.end for line in lines))
        while start and self._text[self._line_start(start - 1) : start].lstrip(" \t").startswith("#"):
            start = self._line_start(start - 1)
        self._replace(start, end + len(_BLANK_LINES.findall(self._text, end)[0]))

    def _remove_items(self, at: Pointer, gone: Collection[int]) -> None:
        """Each goes with the comma after it, and the last that stays loses its own if nothing follows any more."""
        text, count = self._text, len(self._data(at))
        for index in range(count):
            start, end = self._document.span((*at, index))
            comma = _COMMA.match(text, end)
            if index in gone:
                end, line = comma.end() if comma else end, text.rfind("\n", 0, start)
                is_alone = not text[line + 1 : start].strip() and text[end : end + 1] in ("\n", "\r")
                self._replace(line - text.endswith("\r", 0, line) if is_alone else start, end)
            elif comma and index < count - 1 and all(later in gone for later in range(index + 1, count)):
                self._replace(comma.end() - len(comma[0].lstrip()), comma.end())

    def remove_kernels(self, indexes: Collection[int]) -> None:
        if not self._has_kernel_tables:
            self._remove_items(("kernels",), indexes)
            return
        for index in indexes:
            self._remove_table(("kernels", index))
        if len(indexes) == len(self._document.data["kernels"]):
            self._insert((), "kernels", [])

    def add_kernels(self, kernels: Sequence[tuple[Mapping[str, Any], str]]) -> None:
        """Each comes with its text as a TOML table."""
        if self._has_kernel_tables:
            tables = "".join(f"\n{spelled}" for _, spelled in kernels)
            self._replace(len(self._text.rstrip("\r\n")), len(self._text), f"\n{tables}")
            return
        spell = toml.value if self._document.is_toml else lambda table: json.dumps(table, indent=2, ensure_ascii=False)
        items = ",".join(f"\n{spell(table)}" for table, _ in kernels).replace("\n", "\n    ")
        count = len(self._document.data["kernels"])
        end = self._document.span(("kernels", count - 1)).end if count else self._document.span(("kernels",)).start + 1
        self._replace(end, end, ("," if count else "") + items)
