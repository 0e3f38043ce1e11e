"""Sets, removes and adds keys and kernels in a `kbuild/1` manifest's text, and keeps comments and all other bytes."""

from __future__ import annotations

import json
import re
import textwrap
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from kbuild.project.manifest import toml
from kbuild.project.manifest.document import Document
from kbuild.project.manifest.spans import Pointer, Span
from kbuild.project.manifest.splices import Splice, apply_splices

_COMMA = re.compile(r"\s*,[ \t]*")
_COMMA_AT_LINE_END = re.compile(r",[ \t]*[#\r\n]")
_COMMENT = re.compile(r"(?:#|//)[^\r\n]*|/\*.*?\*/", re.S)
_REST_OF_LINE = re.compile(r"[^\r\n]*")
_BLANK_LINES = re.compile(r"(?:\r?\n)?(?:[ \t]*\r?\n)*")


class Rewriter:
    """Collects changes to a document, all relative to its original text. `text` returns the result."""

    def __init__(self, document: Document) -> None:
        self._document = document
        self._text = document.text
        self.splices: list[Splice] = []

    @property
    def text(self) -> str:
        return apply_splices(self._text, self.splices)

    def _replace(self, start: int, end: int, new: str = "") -> None:
        """Records a replacement, with its newlines converted to the document's."""
        self.splices.append(Splice(Span(start, end), new.replace("\n", self._document.newline)))

    def _data(self, at: Pointer) -> Any:
        data = self._document.data
        for key in at:
            data = data[key]
        return data

    def _line_start(self, position: int) -> int:
        return self._text.rfind("\n", 0, position) + 1

    def _skip(self, pattern: re.Pattern[str], position: int) -> int:
        """Returns the position after what the pattern matches there."""
        match = pattern.match(self._text, position)
        return match.end() if match else position

    def _line_end(self, position: int) -> int:
        return self._skip(_REST_OF_LINE, position)

    def _is_block_table(self, at: Pointer) -> bool:
        """Tells whether the value is a TOML table with a line for each key: under a header or dotted, not inline."""
        if not self._document.is_toml or not isinstance(self._data(at), dict):
            return False
        is_inline = self._document.has(at) and self._text[self._document.span(at).start] == "{"
        return not is_inline

    def _line_spans(self, at: Pointer) -> Iterator[Span]:
        """Yields the span of a TOML key or table, and of all that it holds, each from its line's start."""
        if self._document.has(at):
            start, end = self._document.span(at)
            yield Span(self._line_start(start), end)
        if self._is_block_table(at):
            for key in self._data(at):
                yield from self._line_spans((*at, key))

    def _format(self, value: Any) -> str:
        return toml.value(value) if self._document.is_toml else json.dumps(value, ensure_ascii=False)

    def _gaps(self, at: Pointer) -> list[str]:
        """Returns the text before each item of a list, and the text after the last item."""
        list_span = self._document.span(at)
        items = (self._document.span((*at, index)) for index in range(len(self._data(at))))
        edges = [list_span.start + 1, *(edge for item in items for edge in item), list_span.end - 1]
        return [self._text[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True)]

    def _has_comments(self, at: Pointer) -> bool:
        return isinstance(self._data(at), list) and any(map(_COMMENT.search, self._gaps(at)))

    def _list_comments(self, at: Pointer) -> tuple[list[list[str]], list[list[str]]]:
        """Returns the comments above each item of a list, and the comments after each item on its line.

        The first result has one more element, for the comments below the last item.
        """
        first_gap, *later_gaps = self._gaps(at)
        above = [_COMMENT.findall(first_gap)]
        beside = []
        for gap in later_gaps:
            same_line, _, later_lines = gap.partition("\n")
            beside.append(_COMMENT.findall(same_line))
            above.append(_COMMENT.findall(later_lines))
        return above, beside

    def _format_commented_list(self, at: Pointer, items: Sequence[Any]) -> str:
        """Formats a list's new items, one to a line.

        A comment stays with its item. The comments of a removed item move to the end of the list.
        """
        above, beside = self._list_comments(at)
        unmatched_items = dict(enumerate(self._data(at)))
        lines = []
        for position, item in enumerate(items, 1):
            item_text = self._format(item)
            if self._document.is_toml or position < len(items):
                item_text += ","
            old_index = next((index for index, old_item in unmatched_items.items() if old_item == item), None)
            if old_index is None:
                lines.append(item_text)
            else:
                del unmatched_items[old_index]
                lines += [*above[old_index], "  ".join([item_text, *beside[old_index]])]
        for old_index in unmatched_items:
            lines += [*above[old_index], *beside[old_index]]
        lines += above[-1]
        from_line_start = self._text[self._line_start(self._document.span(at).start) :]
        indent = from_line_start[: len(from_line_start) - len(from_line_start.lstrip(" \t"))]
        return "".join(["[\n", *(f"{indent}  {line}\n" for line in lines), f"{indent}]"])

    def _anchor(self, table: Pointer) -> Span:
        """Returns the span of a value that is never removed: a kernel's `sources`, or the top level's `schema`."""
        return self._document.span((*table, "sources" if table else "schema"))

    def _insert(self, table: Pointer, key: str, value: Any) -> None:
        """Inserts a key after the table's anchor."""
        end = self._anchor(table).end
        if self._is_block_table(table):
            self._replace(self._line_end(end), self._line_end(end), "\n" + toml.assignment(key, value).rstrip("\n"))
        elif self._document.is_toml:
            self._replace(end, end, f", {key} = {self._format(value)}")
        else:
            indent = "      " if table else "  "
            self._replace(end, end, f',\n{indent}"{key}": {self._format(value)}')

    def _remove_lines(self, at: Pointer) -> None:
        """Removes the lines of a TOML key or table, but keeps a comment at the end of a line."""
        for start, end in self._line_spans(at):
            rest = self._text[end : self._line_end(end)]
            if rest.strip():
                self._replace(start, end + len(rest) - len(rest.lstrip()))
            else:
                self._replace(start, self._text.find("\n", end) + 1 or len(self._text))

    def _without_comments(self, start: int, end: int) -> str:
        """Returns the text between two values, with blanks in the place of its comments."""
        return _COMMENT.sub(lambda comment: " " * len(comment[0]), self._text[start:end])

    def _remove_member(self, table: Pointer, key: str) -> None:
        """Removes a key of a JSON object or an inline table, and the comma on the side that faces the anchor."""
        span = self._document.span((*table, key))
        siblings = [self._document.span((*table, name)) for name in self._data(table)]
        gap_start = max((end for _, end in siblings if end <= span.start), default=self._document.span(table).start)
        before = self._without_comments(gap_start, span.start)
        key_start = gap_start + re.search(r"[^\s,{]|$", before).start()  # type: ignore[union-attr]
        if span.start < self._anchor(table).start:
            gap_end = min(start for start, _ in siblings if start >= span.end)
            comma = span.end + self._without_comments(span.end, gap_end).index(",")
            self._remove_item(key_start, span.end)
            self._replace(comma, comma + 1)
        elif before == self._text[gap_start : span.start]:
            self._replace(gap_start, span.end)
        else:
            comma = gap_start + before.index(",")
            self._replace(comma, comma + 1)
            self._replace(key_start, span.end)

    def remove(self, table: Pointer, key: str) -> None:
        """Removes a key of a table. A list that holds comments is only emptied."""
        if self._has_comments((*table, key)):
            self.set(table, key, [])
        elif self._is_block_table(table):
            self._remove_lines((*table, key))
        else:
            self._remove_member(table, key)

    def set(self, table: Pointer, key: str, value: Any) -> None:
        """Sets a key of a table."""
        at = (*table, key)
        if key not in self._data(table):
            self._insert(table, key, value)
        elif self._has_comments(at):
            self._replace(*self._document.span(at), self._format_commented_list(at, value))
        elif self._is_block_table(at):
            self._remove_lines(at)
            self._insert(table, key, value)
        elif self._is_block_table(table):
            start, end = self._document.span(at)
            self._replace(self._line_start(start), end, toml.assignment(key, value).rstrip("\n"))
        else:
            self._replace(*self._document.span(at), self._format(value))

    @property
    def _has_kernel_tables(self) -> bool:
        """Tells whether the kernels are `[[kernels]]` tables, rather than the items of one list."""
        return self._document.is_toml and not self._document.has(("kernels",))

    def _above_comments(self, line_start: int) -> int:
        """Returns the start of the TOML comments right above a line, or of the line if there are none."""
        while line_start and self._text[self._line_start(line_start - 1) : line_start].lstrip(" \t").startswith("#"):
            line_start = self._line_start(line_start - 1)
        return line_start

    def _remove_table(self, at: Pointer) -> None:
        """Removes a TOML table, with the comments inside it and right above it.

        Comments below the table stay, because they may be about something else.
        """
        lines = list(self._line_spans(at))
        start = lines[0].start
        end = self._line_end(max(line.end for line in lines))
        self._replace(self._above_comments(start), self._skip(_BLANK_LINES, end))

    def _remove_item(self, start: int, end: int) -> None:
        """Removes a list item's text. If nothing else is on its line, the line goes too, with the comments above it."""
        text = self._text
        newline = text.rfind("\n", 0, start)
        starts_line = not text[newline + 1 : start].strip()
        ends_line = text[end : end + 1] in ("\n", "\r")
        if starts_line and ends_line:
            newline = self._above_comments(newline + 1) - 1
            start = newline - 1 if text.endswith("\r", 0, newline) else newline
        self._replace(start, end)

    def _remove_items(self, at: Pointer, indexes: Collection[int]) -> None:
        """Removes list items, each with the comma after it. In JSON, the new last item loses its comma."""
        count = len(self._data(at))
        for index in range(count):
            start, end = self._document.span((*at, index))
            comma = _COMMA.match(self._text, end)
            if index in indexes:
                self._remove_item(start, comma.end() if comma else end)
            elif (
                comma
                and not self._document.is_toml
                and index < count - 1
                and all(later in indexes for later in range(index + 1, count))
            ):
                self._replace(comma.end() - len(comma[0].lstrip()), comma.end())

    def remove_kernels(self, indexes: Collection[int]) -> None:
        if not self._has_kernel_tables:
            self._remove_items(("kernels",), indexes)
            return
        for index in indexes:
            self._remove_table(("kernels", index))
        if len(indexes) == len(self._document.data["kernels"]):
            self._insert((), "kernels", [])

    def _format_kernel_item(self, kernel: Mapping[str, Any], comments: Mapping[str, Sequence[str]]) -> str:
        if self._document.is_toml:
            return toml.list_item(kernel, comments)
        return textwrap.indent(json.dumps(kernel, indent=2, ensure_ascii=False), "    ")

    def add_kernels(self, kernels: Sequence[tuple[Mapping[str, Any], Mapping[str, Sequence[str]]]]) -> None:
        """Appends kernels, each given with the comments on its keys."""
        if self._has_kernel_tables:
            tables = "".join(f"\n[[kernels]]\n{toml.table(*kernel)}" for kernel in kernels)
            self._replace(len(self._text.rstrip("\r\n")), len(self._text), f"\n{tables}")
            return
        items = ",".join(f"\n{self._format_kernel_item(*kernel)}" for kernel in kernels)
        count = len(self._document.data["kernels"])
        if not count:
            position = self._document.span(("kernels",)).start + 1
            self._replace(position, position, items)
            return
        position = self._document.span(("kernels", count - 1)).end
        if _COMMA_AT_LINE_END.match(self._text, position):
            self._replace(self._line_end(position), self._line_end(position), f"{items},")
        else:
            self._replace(position, position, f",{items}")
