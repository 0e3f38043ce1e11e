"""Cuts a unit into sections: stretches of text that hold only complete declarations.

Units that have the same text at the same offset share one `Section`, so a common header is parsed once.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kbuild.checking.analysis.reach.definitions import Definition
from kbuild.checking.analysis.segment import Segment
from kbuild.project.sources.memo import Memo

_MOST_OFFSETS = 16


class Run(NamedTuple):
    """Holds the declarations between one `;` of a namespace or a class and the next."""

    end: int
    starts: list[int]  # of each definition, for bisection
    definitions: list[Definition]


class ParsedRuns:
    """Holds the runs that have been parsed so far in one namespace, class or section, in the order of the text."""

    def __init__(self, start: int, end: int) -> None:
        self.start = start
        self.end = end
        self.starts: list[int] = []  # of each run, for bisection
        self.runs: list[Run] = []


class Section:
    """Caches what is known about one section. It does no parsing: the `Outline` of any unit that has it fills it in."""

    def __init__(self, parts: Sequence[Segment], start: int) -> None:
        self._parts = parts
        self.start = start
        self.end = start + sum(len(part.text) for part in parts)
        # By namespace or class. The key None stands for the top level.
        self.scopes: dict[Definition | None, ParsedRuns] = {None: ParsedRuns(self.start, self.end)}
        self.occurrences: dict[str, list[int]] = {}
        self.is_indexed = False  # whether `occurrences` has every word of the section
        self.matches: dict[re.Pattern[str], list[tuple[int, int]]] = {}
        self.definitions_by_position: dict[int, Definition | None] = {}
        self.definitions_by_name: dict[str, list[Definition]] = {}
        self.memo = Memo()

    @functools.cached_property
    def words(self) -> set[str]:
        first, *rest = self._parts
        return first.words.union(*(part.words for part in rest)) if rest else first.words


class _SectionCache(dict[tuple[tuple[Segment, ...], int], Section]):
    """Holds the sections that end with one segment, by their parts and offset. The most recently used comes last."""


def _shared_section(parts: tuple[Segment, ...], start: int) -> Section:
    """Returns the cached section for these parts at this offset, and creates it if there is none."""
    cache = parts[-1].memo.part(_SectionCache)
    section = cache.pop((parts, start), None) or Section(parts, start)
    cache[parts, start] = section
    if len(cache) > _MOST_OFFSETS:
        del cache[next(iter(cache))]
    return section


def split(parts: Sequence[Segment]) -> Iterator[Section]:
    """Groups a unit's segments into sections.

    A section is one segment, unless an `#include` stands inside a declaration or a namespace.
    """
    first_part = depth = offset = 0
    for count, part in enumerate(parts, 1):
        depth = max(depth - len(part.braces.closing_earlier), 0) + len(part.braces.left_open)
        ends_top_level_declaration = depth == 0 and part.ends_a_statement
        if ends_top_level_declaration or count == len(parts):
            section = _shared_section(tuple(parts[first_part:count]), offset)
            yield section
            first_part = count
            offset = section.end
