"""Finds a header's live lines: all but comments, blank lines and the `#if` branches that no source enters."""

from __future__ import annotations

import bisect
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from kbuild.project.sources.text import SourceFile
from kbuild.system import encoding, files

_LINE = re.compile(r"^.*\S", re.M)


class LiveLines(NamedTuple):
    """Summarises a header's live lines, so that an edit which leaves them alone can be recognised."""

    digest: str
    choices: str  # for each branch that is met on the way, "1" if it is entered
    numbers: list[int]  # the line number of each live line

    def moved(self, line: int, now: LiveLines) -> int:
        """Returns the number that a line has in `now`, a later text with the same digest."""
        index = max(bisect.bisect_right(self.numbers, line) - 1, 0)
        return line + now.numbers[index] - self.numbers[index]


def _branches(file: SourceFile, is_entered: Callable[[int], bool]) -> Iterator[tuple[int, bool]]:
    """Yields the index of each directive that opens a branch, and whether the branch is entered.

    Branches inside one that is not entered are skipped.
    """
    index = 0
    while index < len(file.directives):
        if index not in file.next_branch:
            index += 1
            continue
        is_live = is_entered(index)
        yield index, is_live
        index = index + 1 if is_live else file.next_branch[index]


def of(file: SourceFile, entered: int) -> LiveLines:
    """Finds the file's live lines. Bit i of `entered` is set if directive i opens a branch that is entered."""
    branches = list(_branches(file, lambda index: bool(entered >> index & 1)))
    lines: list[re.Match[str]] = []
    start = 0
    for index, is_live in branches:
        if not is_live:
            lines += _LINE.finditer(file.code, start, file.directives[index].end)
            start = file.directives[file.next_branch[index]].start
    lines += _LINE.finditer(file.code, start, len(file.code))
    # The original text shows where a line is continued, and so fixes the place of each word in it.
    original_text = "\0".join(file.text[line.start() : line.end()] for line in lines)
    return LiveLines(
        digest=files.digest(encoding.to_bytes("\0".join([original_text, *(line[0] for line in lines)]))),
        choices="".join("1" if is_live else "0" for _, is_live in branches),
        numbers=[file.line_and_column(line.start())[0] for line in lines],
    )


def entered_by(file: SourceFile, choices: str) -> int:
    """Replays `LiveLines.choices` on a text that may have been edited, and returns the bits of the entered branches."""
    remaining_choices = iter(choices)
    branches = _branches(file, lambda _: next(remaining_choices, "1") == "1")
    return sum(1 << index for index, is_live in branches if is_live)
