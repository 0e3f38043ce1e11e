"""The lines of a header that some unit reads: all but comments, blank lines and the branches that none enters."""

from __future__ import annotations

import bisect
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from kbuild.project.sources.text import SourceFile
from kbuild.system import encoding, files

_LINE = re.compile(r"^.*\S", re.M)


class LiveLines(NamedTuple):
    digest: str
    choices: str  # for each branch that is met on the way, "1" if it is entered
    numbers: list[int]

    def moved(self, line: int, now: LiveLines) -> int:
        """Where a line stands in another text with the same digest."""
        index = max(bisect.bisect_right(self.numbers, line) - 1, 0)
        return line + now.numbers[index] - self.numbers[index]


def _branches(file: SourceFile, is_entered: Callable[[int], bool]) -> Iterator[tuple[int, bool]]:
    index = 0
    while index < len(file.directives):
        is_live = index not in file.next_branch or is_entered(index)
        if index in file.next_branch:
            yield index, is_live
        index = index + 1 if is_live else file.next_branch[index]


def of(file: SourceFile, entered: int) -> LiveLines:
    """`entered` has a bit for each directive that opens a branch which is entered."""
    branches, edges = list(_branches(file, lambda index: bool(entered >> index & 1))), [0]
    for index in (index for index, is_live in branches if not is_live):
        edges += [file.directives[index].end, file.directives[file.next_branch[index]].start]
    spans = zip(edges[::2], [*edges[1::2], len(file.code)], strict=True)
    lines = [line for span in spans for line in _LINE.finditer(file.code, *span)]
    # The text as it is written tells where a line is continued, and so the place of each word in it.
    written = "\0".join(file.text[line.start() : line.end()] for line in lines)
    return LiveLines(
        files.digest(encoding.to_bytes("\0".join([written, *(line[0] for line in lines)]))),
        "".join("01"[is_live] for _, is_live in branches),
        [file.line_and_column(line.start())[0] for line in lines],
    )


def entered_by(file: SourceFile, choices: str) -> int:
    """The branches that the same choices enter in a text that may have been edited."""
    left = iter(choices)
    return sum(1 << index for index, is_live in _branches(file, lambda _: next(left, "1") == "1") if is_live)
