"""Strips from preprocessed text what cannot reach the output: line numbers, folders, blank lines and indentation."""

from __future__ import annotations

import functools
import re
from typing import NamedTuple

from kbuild.system import files

# A line marker, with its line, and with its path and flags.
_MARKER = re.compile(rb'\n# (\d+) ("[^\n]*)')
# The matches may overlap, since a string that ends in R can stand just before a raw one: "VECTOR",R"(
_RAW_STRING = re.compile(rb'R"(?=([^\s()\\]{0,16})\()')
# The front end evaluates these, so the text does not show their values.
_LOCATION_BUILTIN = re.compile(rb"__builtin_(?:LINE|COLUMN|FILE|source_location)")
# Newer releases of glibc end an `assert` with these words, where older ones have `__FILE__` and `__LINE__`.
_PLACE_OF_AN_ASSERT = b"__builtin_FILE (), __builtin_LINE (), __extension__ __PRETTY_FUNCTION__)"
# This byte stands in for a newline inside a raw string.
_NEWLINE_IN_A_STRING = b"\0"


class _Heading(NamedTuple):
    """Holds what follows the line number in a marker. The flags stay, since warnings depend on the kind of file."""

    path: bytes
    flags: bytes

    @classmethod
    def parse(cls, text: bytes) -> _Heading:
        path, _, flags = text[1:].rpartition(b'"')
        return cls(path, flags)

    def marker(self, name: bytes) -> bytes:
        return b'\n# 1 "%s"%s' % (name, self.flags)

    @property
    def staying(self) -> _Heading:
        """Returns the heading without the flags for entering a file or returning to one."""
        return self._replace(flags=self.flags.replace(b" 1", b"").replace(b" 2", b""))


def _with_raw_strings_on_one_line(text: bytes) -> bytes:
    """Replaces the newlines in raw strings, so that their blank lines and indentation are not stripped.

    Anything that looks like a raw string counts as one, since a line that is kept as it is does no harm. The result
    starts with a newline, as every other line marker does.
    """
    joined = bytearray(b"\n")
    joined += text
    for match in _RAW_STRING.finditer(text):
        start = match.end(1) + 1
        end = joined.find(b')%s"' % match[1], start)
        if end > start:
            joined[start:end] = joined[start:end].replace(b"\n", _NEWLINE_IN_A_STRING)
    return bytes(joined)


def _with_places_spelled_out(lines: bytes, path: bytes, first_line: int) -> bytes:
    """Writes the path and the line into each `assert`. `lines` follow a marker, and so start with a newline."""
    start, *rests = lines.split(_PLACE_OF_AN_ASSERT)
    pieces = [start]
    line = first_line - 1
    for rest in rests:
        line += pieces[-1].count(b"\n") + pieces[-1].count(_NEWLINE_IN_A_STRING)
        pieces += (b'"%s", %d, __extension__ __PRETTY_FUNCTION__)' % (path, line), rest)
    return b"".join(pieces)


class PreprocessedText:
    """Holds a preprocessor's output, and gives forms of it that do not depend on its layout or its checkout."""

    def __init__(self, content: bytes, *, with_names: bool = True) -> None:
        self.content = content
        self._with_names = with_names  # whether the names of the source files count as part of the text
        self.has_code = functools.cache(lambda fragment: fragment in self.code)

    @functools.cached_property
    def digest(self) -> str:
        return files.digest(self.content)

    @functools.cached_property
    def can_move(self) -> bool:
        """Tells whether `code` would mean the same on other lines, and in files with other paths."""
        if _NEWLINE_IN_A_STRING in self.content:
            return False
        return not _LOCATION_BUILTIN.search(self.content.replace(_PLACE_OF_AN_ASSERT, b""))

    @functools.cached_property
    def has_placed_asserts(self) -> bool:
        """Tells whether an `assert` leaves its line to the compiler. cudafe++ may move it to its statement's first."""
        return _PLACE_OF_AN_ASSERT in self.content

    @functools.cached_property
    def _guarded(self) -> bytes:
        """Returns the text in a form in which every line that looks like a marker is one."""
        return _with_raw_strings_on_one_line(self.content)

    @property
    def has_multiline_string(self) -> bool:
        return _NEWLINE_IN_A_STRING in self._guarded

    @functools.cached_property
    def _parts(self) -> list[bytes]:
        """Returns the text before the first marker, and then each marker's line, its heading and the following text."""
        parts = _MARKER.split(self._guarded)
        if self.has_placed_asserts:
            for index in range(3, len(parts), 3):
                line, heading, lines = parts[index - 2 : index + 1]
                if _PLACE_OF_AN_ASSERT in lines:
                    parts[index] = _with_places_spelled_out(lines, _Heading.parse(heading).path, int(line))
        return parts

    @functools.cached_property
    def _headings(self) -> dict[bytes, _Heading]:
        """Parses each distinct heading. There are tens of thousands of markers, and few headings."""
        return {text: _Heading.parse(text) for text in dict.fromkeys(self._parts[2::3])}

    @functools.cached_property
    def paths(self) -> list[bytes]:
        """Returns the paths that the line markers name, in order of appearance."""
        return list(dict.fromkeys(heading.path for heading in self._headings.values()))

    @functools.cached_property
    def layout(self) -> str:
        """Returns a digest of the text with all its lines and columns, but without the folders of its files."""
        names = {path: b"%d %s" % (index, path.rpartition(b"/")[2]) for index, path in enumerate(self.paths)}
        markers = {text: heading.marker(names[heading.path]) for text, heading in self._headings.items()}
        parts = list(self._parts)
        parts[2::3] = map(markers.__getitem__, parts[2::3])
        return files.digest(b"\1".join(parts))

    def _name(self, heading: _Heading) -> bytes:
        return heading.path.rpartition(b"/")[2] if self._with_names else b""

    @functools.cached_property
    def code(self) -> bytes:
        """Returns the text without its layout and its folders, and without the markers that only change the line."""
        markers = {text: heading.marker(self._name(heading)) for text, heading in self._headings.items()}
        staying = {text: heading.staying.marker(self._name(heading)) for text, heading in self._headings.items()}
        texts = self._parts[2::3]
        parts = self._parts[:]
        parts[1::3] = [b""] * len(texts)
        in_force = [b"", *map(staying.__getitem__, texts)]
        parts[2::3] = [
            b"" if markers[text] == old else markers[text] for text, old in zip(texts, in_force, strict=False)
        ]
        return b"\n".join(filter(None, map(bytes.strip, b"".join(parts).split(b"\n"))))

    @functools.cached_property
    def tokens(self) -> str:
        """Returns a digest of `code`."""
        return files.digest(self.code)

    def on_line_one(self) -> bytes:
        """Returns the text with each line marked as the first of its file, and starting in the first column."""
        preamble, *parts = _MARKER.split(b"\n" + self.code)
        pieces = [preamble]
        for text, lines in zip(parts[1::3], parts[2::3], strict=True):
            heading = _Heading.parse(text)
            first_line, *other_lines = lines[1:].split(b"\n")
            pieces += (heading.marker(heading.path), b"\n", first_line)
            staying = heading.staying.marker(heading.path) + b"\n"
            pieces += (staying + line for line in other_lines)
        return b"".join(pieces).replace(_NEWLINE_IN_A_STRING, b"\n").lstrip(b"\n") + b"\n"
