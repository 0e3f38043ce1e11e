"""Preprocessed text, without what cannot reach the output: line numbers, folders, blank lines and indentation."""

from __future__ import annotations

import functools
import re
from typing import NamedTuple

from kbuild.system import files

_MARKER = re.compile(rb'\n# \d+ "([^\n]*)"((?: \d)*)(?=\n)')
# The matches may overlap, since a string that ends in R can stand just before a raw one: "VECTOR",R"(
_RAW_STRING = re.compile(rb'R"(?=([^\s()\\]{0,16})\()')
# The front end evaluates these, so the text does not show their values.
_ASKS_FOR_ITS_PLACE = re.compile(rb"__builtin_(?:LINE|COLUMN|FILE|source_location)")
_IN_A_STRING = b"\0"


class _Run(NamedTuple):
    """Lines of one file. Its markers keep their flags, since warnings depend on the kind of file."""

    opening: bytes
    marker: bytes  # the same, without entering a file or returning to one
    lines: list[bytes]


def _with_raw_strings_on_one_line(text: bytes) -> bytes:
    """Whatever looks like one counts, since a line that is kept as it is does no harm."""
    spans = [(start.end(1), text.find(b')%s"' % start[1], start.end(1))) for start in _RAW_STRING.finditer(text)]
    joined = bytearray(text)
    for start, end in spans:
        if end > start:
            joined[start:end] = joined[start:end].replace(b"\n", _IN_A_STRING)
    return bytes(joined)


class Text:
    def __init__(self, content: bytes, *, with_names: bool = True) -> None:
        self.content = content
        self._with_names = with_names  # of the files that it came from

    @functools.cached_property
    def can_move(self) -> bool:
        """Would it mean the same on other lines?"""
        return _IN_A_STRING not in self.content and not _ASKS_FOR_ITS_PLACE.search(self.content)

    @functools.cached_property
    def _runs(self) -> list[_Run]:
        first, *parts = _MARKER.split(b"\n" + _with_raw_strings_on_one_line(self.content))
        runs: list[_Run] = []
        for path, flags, chunk in zip([b"", *parts[::3]], [b"", *parts[1::3]], [first, *parts[2::3]], strict=True):
            lines = [bare for line in chunk.split(b"\n") if (bare := line.strip(b" \t"))]
            start = b'\n# 1 "%s"' % (path.rpartition(b"/")[2] if self._with_names else b"")
            run = _Run(start + flags, start + flags.replace(b" 1", b"").replace(b" 2", b""), lines)
            if runs and runs[-1].marker == run.opening:
                runs[-1].lines.extend(lines)
            elif lines or run.opening != run.marker or (path and not runs):
                runs.append(run)
        return runs

    @functools.cached_property
    def tokens(self) -> str:
        """A digest of it."""
        return files.digest(b"".join(b"\n".join([run.opening, *run.lines]) for run in self._runs))

    def on_line_one(self) -> bytes:
        """Marks each line as the first of its file, and starts it in the first column."""
        text = b"".join(b"%s\n%s" % (run.opening, (run.marker + b"\n").join(run.lines)) for run in self._runs)
        return text.replace(_IN_A_STRING, b"\n").lstrip(b"\n") + b"\n"
