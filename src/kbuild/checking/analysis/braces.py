"""Matches the braces of a text that is made of several parts.

Most pairs lie within one part, so each part is matched once and shared by all the texts that contain it.
"""

from __future__ import annotations

import bisect
import re
from collections.abc import Sequence

# Two searches for a literal are quicker than one search for a character class.
_BRACES = (re.compile(r"\{"), re.compile(r"\}"))


class LocalBraces:
    """Matches the braces within one part. Positions are relative to the start of the part."""

    def __init__(self, text: str) -> None:
        self.positions = [-1, *sorted(match.start() for brace in _BRACES for match in brace.finditer(text))]
        self.closer: dict[int, int] = {}
        self.left_open: list[int] = []
        self.closing_earlier: list[int] = []  # the braces that close a brace of an earlier part
        # The innermost open brace after each of `positions`. A negative number counts outwards from the part:
        # -1 is the brace that encloses the part, -2 is the brace that encloses that brace, and so on.
        self.open_after = [-1]
        for position in self.positions[1:]:
            if text[position] == "{":
                self.left_open.append(position)
            elif self.left_open:
                self.closer[self.left_open.pop()] = position
            else:
                self.closing_earlier.append(position)
            self.open_after.append(self.left_open[-1] if self.left_open else -1 - len(self.closing_earlier))


class Braces:
    """Joins the matches of the parts. Positions are relative to the start of the whole text."""

    def __init__(self, parts: Sequence[LocalBraces], starts: Sequence[int], end: int) -> None:
        self._parts = parts
        self._starts = starts
        self._closers: dict[int, int] = {}  # only for the braces that their own part leaves open
        self._enclosing: list[list[int]] = []  # for each part, the open braces that it may be in, innermost last
        open_braces: list[int] = []
        for part, start in zip(parts, starts, strict=True):
            self._enclosing.append(open_braces[-1 - len(part.closing_earlier) :])
            for position in part.closing_earlier[: len(open_braces)]:
                self._closers[open_braces.pop()] = start + position
            open_braces += [start + position for position in part.left_open]
        self._closers.update(dict.fromkeys((-1, *open_braces), end))

    def closer(self, brace: int) -> int:
        """Returns the position of the matching `}`, or the end of the text for -1 and for an unclosed brace."""
        if brace in self._closers:
            return self._closers[brace]
        index = bisect.bisect_right(self._starts, brace) - 1
        start = self._starts[index]
        return start + self._parts[index].closer[brace - start]

    def open_at(self, position: int) -> int:
        """Returns the innermost brace that is open at this position, or -1 if there is none."""
        index = bisect.bisect_right(self._starts, position) - 1
        if index < 0:
            return -1
        part = self._parts[index]
        start = self._starts[index]
        brace = part.open_after[bisect.bisect_left(part.positions, position - start) - 1]
        if brace >= 0:
            return start + brace
        enclosing = self._enclosing[index]
        return enclosing[brace] if -brace <= len(enclosing) else -1
