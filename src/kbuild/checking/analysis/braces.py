"""Matches the braces of a text that comes in parts. Most pairs lie within one part, and are matched once for it."""

from __future__ import annotations

import bisect
import re
from collections.abc import Sequence

# Two searches for a literal are quicker than one for a class.
_BRACES = (re.compile(r"\{"), re.compile(r"\}"))


class LocalBraces:
    def __init__(self, text: str) -> None:
        self.positions = [-1, *sorted(match.start() for brace in _BRACES for match in brace.finditer(text))]
        self.closer: dict[int, int] = {}
        self.left_open: list[int] = []
        self.closing_earlier: list[int] = []  # those that close a brace of some earlier part
        # After each brace, the innermost open one; -1 for the one around the part, -2 for the one around that...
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
    def __init__(self, parts: Sequence[LocalBraces], starts: Sequence[int], end: int) -> None:
        self._parts, self._starts = parts, starts
        self._closers: dict[int, int] = {}
        self._around: list[list[int]] = []  # for each part, the open braces that it may be in, innermost last
        opened: list[int] = []
        for part, start in zip(parts, starts, strict=True):
            self._around.append(opened[-1 - len(part.closing_earlier) :])
            for position in part.closing_earlier[: len(opened)]:
                self._closers[opened.pop()] = start + position
            opened += [start + position for position in part.left_open]
        self._closers.update(dict.fromkeys((-1, *opened), end))

    def closer(self, brace: int) -> int:
        """The end of the text, for one that is never closed and for -1."""
        if brace in self._closers:
            return self._closers[brace]
        index = bisect.bisect_right(self._starts, brace) - 1
        return self._starts[index] + self._parts[index].closer[brace - self._starts[index]]

    def open_at(self, position: int) -> int:
        """The innermost brace that is open at this position; -1 if there is none."""
        index = bisect.bisect_right(self._starts, position) - 1
        if index < 0:
            return -1
        part, start, around = self._parts[index], self._starts[index], self._around[index]
        brace = part.open_after[bisect.bisect_left(part.positions, position - start) - 1]
        return start + brace if brace >= 0 else around[brace] if -brace <= len(around) else -1
