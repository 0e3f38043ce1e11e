"""Cuts a unit into sections of whole declarations. Units that hold a section at one offset share what is read of it."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator, Sequence

from kbuild.checking.analysis.reach.definitions import Definition
from kbuild.checking.analysis.segment import Segment
from kbuild.project.sources.memo import Memo

_MOST_OFFSETS = 16


class Declarations:
    """What has been read of one pair of braces: whole runs of declarations, each from one `;` to the next."""

    def __init__(self, start: int, end: int) -> None:
        self.start, self.end = start, end
        self.starts: list[int] = []
        self.runs: list[tuple[int, list[int], list[Definition]]] = []  # each one's end, starts and definitions


class Section:
    """It holds no text of its own: the outline of any unit that has it fills it in."""

    def __init__(self, parts: Sequence[Segment], start: int) -> None:
        self._parts = parts
        self.start, self.end = start, start + sum(len(part.text) for part in parts)
        self.scopes: dict[Definition | None, Declarations] = {None: Declarations(self.start, self.end)}
        self.occurrences: dict[str, list[int]] = {}
        self.is_indexed = False  # then `occurrences` has all its words
        self.matches: dict[re.Pattern[str], list[tuple[int, int]]] = {}
        self.holders: dict[int, Definition | None] = {}
        self.named: dict[str, list[Definition]] = {}
        self.memo = Memo()

    @functools.cached_property
    def words(self) -> set[str]:
        first, *others = self._parts
        return first.words.union(*(part.words for part in others)) if others else first.words


class _EndingHere(dict[tuple[tuple[Segment, ...], int], Section]):
    """The sections that end with one segment, by their parts and their offset, the latest last."""


def _shared(parts: tuple[Segment, ...], start: int) -> Section:
    known = parts[-1].memo.part(_EndingHere)
    known[parts, start] = section = known.pop((parts, start), None) or Section(parts, start)
    if len(known) > _MOST_OFFSETS:
        del known[next(iter(known))]
    return section


def of(parts: Sequence[Segment]) -> Iterator[Section]:
    """A section is one part, unless an `#include` stands inside a declaration or a namespace."""
    first = depth = start = 0
    for end, part in enumerate(parts, 1):
        depth = max(depth - len(part.braces.closing_earlier), 0) + len(part.braces.left_open)
        if end == len(parts) or (not depth and part.ends_a_statement):
            yield (section := _shared(tuple(parts[first:end]), start))
            first, start = end, section.end
