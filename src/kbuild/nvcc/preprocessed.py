"""Strips from preprocessed text what cannot reach the output: line numbers, folders, blank lines and indentation."""

from __future__ import annotations

import functools
import re
from typing import NamedTuple

from kbuild.system import files

MARKER = re.compile(rb'\n# (\d+) "([^\n]*)"((?: \d)*)(?=\n)')
# The matches may overlap, since a string that ends in R can stand just before a raw one: "VECTOR",R"(
_RAW_STRING = re.compile(rb'R"(?=([^\s()\\]{0,16})\()')
# The front end evaluates these, so the text does not show their values.
_LOCATION_BUILTIN = re.compile(rb"__builtin_(?:LINE|COLUMN|FILE|source_location)")
# This byte stands in for a newline inside a raw string.
_NEWLINE_IN_A_STRING = b"\0"


class _Section(NamedTuple):
    """Holds consecutive lines of one file. Its markers keep their flags, since warnings depend on the kind of file."""

    opening: bytes  # the line marker that starts the section
    marker: bytes  # the same marker, without the flags for entering a file or returning to one
    chunks: list[bytes]  # each line in them starts with a newline


def _with_raw_strings_on_one_line(text: bytes) -> bytes:
    """Replaces the newlines in raw strings, so that their blank lines and indentation are not stripped.

    Anything that looks like a raw string counts as one, since a line that is kept as it is does no harm.
    """
    joined = bytearray(text)
    for match in _RAW_STRING.finditer(text):
        start = match.end(1)
        end = text.find(b')%s"' % match[1], start)
        if end > start:
            joined[start:end] = joined[start:end].replace(b"\n", _NEWLINE_IN_A_STRING)
    return bytes(joined)


class PreprocessedText:
    """Holds a preprocessor's output, and gives forms of it that do not depend on its layout or its checkout."""

    def __init__(self, content: bytes, *, with_names: bool = True) -> None:
        self.content = content
        self._with_names = with_names  # whether the names of the source files count as part of the text

    @functools.cached_property
    def digest(self) -> str:
        return files.digest(self.content)

    @functools.cached_property
    def can_move(self) -> bool:
        """Tells whether the text would mean the same on other lines, and in files with other paths."""
        return _NEWLINE_IN_A_STRING not in self.content and not _LOCATION_BUILTIN.search(self.content)

    @functools.cached_property
    def _guarded(self) -> bytes:
        """Returns the text in a form in which every line that looks like a marker is one."""
        return b"\n" + _with_raw_strings_on_one_line(self.content)

    @property
    def has_multiline_string(self) -> bool:
        return _NEWLINE_IN_A_STRING in self._guarded

    @functools.cached_property
    def _parts(self) -> list[bytes]:
        """Returns the text before the first marker, and then each marker's line, path, flags and following text."""
        return MARKER.split(self._guarded)

    @functools.cached_property
    def paths(self) -> list[bytes]:
        """Returns the paths that the line markers name, in order of appearance."""
        return list(dict.fromkeys(self._parts[2::4]))

    @functools.cached_property
    def layout(self) -> str:
        """Returns a digest of the text with all its lines and columns, but without the folders of its files."""
        names = {path: b"%d %s" % (index, path.rpartition(b"/")[2]) for index, path in enumerate(self.paths)}
        parts = list(self._parts)
        parts[2::4] = [names[path] for path in parts[2::4]]
        return files.digest(b"\1".join(parts))

    @functools.cached_property
    def _sections(self) -> list[_Section]:
        """Splits the text at its line markers, and drops the markers that only change the line number."""
        paths = [b"", *self._parts[2::4]]
        marker_flags = [b"", *self._parts[3::4]]
        sections: list[_Section] = []
        for path, flags, chunk in zip(paths, marker_flags, self._parts[::4], strict=True):
            lines = b"\n".join([b"", *filter(None, map(bytes.strip, chunk.split(b"\n")))])
            name = path.rpartition(b"/")[2] if self._with_names else b""
            start = b'\n# 1 "%s"' % name
            opening = start + flags
            if sections and sections[-1].marker == opening:
                sections[-1].chunks.append(lines)
                continue
            marker = start + flags.replace(b" 1", b"").replace(b" 2", b"")
            enters_or_returns = opening != marker
            names_the_main_file = bool(path) and not sections
            if lines or enters_or_returns or names_the_main_file:
                sections.append(_Section(opening, marker, [lines]))
        return sections

    @functools.cached_property
    def code(self) -> bytes:
        """Returns the text without its layout and its folders."""
        return b"".join([part for section in self._sections for part in (section.opening, *section.chunks)])

    @functools.cached_property
    def tokens(self) -> str:
        """Returns a digest of `code`."""
        return files.digest(self.code)

    def on_line_one(self) -> bytes:
        """Returns the text with each line marked as the first of its file, and starting in the first column."""
        parts = []
        for section in self._sections:
            lines = b"".join(section.chunks).removeprefix(b"\n")
            parts.append(b"%s\n%s" % (section.opening, lines.replace(b"\n", section.marker + b"\n")))
        return b"".join(parts).replace(_NEWLINE_IN_A_STRING, b"\n").lstrip(b"\n") + b"\n"
