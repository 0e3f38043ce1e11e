"""What an answer about a unit rests on, so that another unit can take it without reading for itself.

A program learns of a unit only by looking things up. So wherever each of those lookups finds the same declarations,
word for word and in the same order, the answer is the same.
"""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

from kbuild.checking.analysis import syntax
from kbuild.checking.analysis.reach.definitions import Kind
from kbuild.checking.analysis.reach.outline import Outline
from kbuild.checking.analysis.reach.program import Program
from kbuild.checking.analysis.reach.sections import Section

T = TypeVar("T")
_MOST_GROUNDS = 8
_MOST_SECTIONS = 1024


class _Lookups:
    def __init__(self, program: Program) -> None:
        declared, mentioned, matched = program.outline.asked
        self._declared, self._mentioned, self._matched = set(declared), set(mentioned), set(matched)
        self._words = {name.removesuffix("::") for name in declared}
        self._found: dict[Section, tuple[str | None, ...]] = {}
        self._macros, self._held = dict(program.macros), dict(program.held)

    def _places(self, outline: Outline, section: Section) -> Iterator[int]:
        for word in self._words & section.words:
            for name in self._declared.intersection((word, f"{word}::")):
                yield from (one.name_at for one in outline.named_in(section, name))
        for name in self._mentioned & section.words:
            yield from outline.occurrences_in(section, name)
        for pattern in self._matched:
            yield from (start for start, _ in outline.matches_in(section, pattern))

    def _read(self, program: Program, section: Section) -> Iterator[str]:
        done = 0
        for position in sorted(self._places(program.outline, section)):
            if position >= done and (found := program.outline.at(position)):
                while found.record:
                    found = found.record
                done, parent = position if found.kind is Kind.NAMESPACE else found.end, found.parent
                while parent:
                    yield sys.intern(parent.head)
                    parent = parent.parent
                # The attributes before it are masked, and so look like white space.
                start = syntax.skip_space_back(program.text, (found.of_type or found).start)
                yield sys.intern(program.unmasked[start:done].lstrip())

    def found_by(self, program: Program, own: Section | None) -> list[object] | None:
        """Repeats the lookups in another unit. Returns None if a macro or a search gives another result."""
        if list(map(program.look_up_macro, self._macros)) != list(self._macros.values()):
            return None
        if any(program.holds(pattern) != is_held for pattern, is_held in self._held.items()):
            return None
        if len(self._found) > _MOST_SECTIONS + len(program.outline.sections):
            self._found.clear()
        for section in (one for one in program.outline.sections if one not in self._found):
            self._found[section] = (None,) if section is own else tuple(self._read(program, section))
        return list(itertools.chain.from_iterable(map(self._found.__getitem__, program.outline.sections)))


class Answers(Generic[T]):
    """To one question, as the units that were asked it gave them."""

    def __init__(self, is_kept: Callable[[T], bool] = lambda _: True) -> None:
        self._is_kept = is_kept
        self._known: list[tuple[_Lookups, list[object] | None, T]] = []

    def get(self, program: Program, ask: Callable[[], T], own: Section | None = None) -> T:
        """`program` must be new, and `ask` must use no other. `own` is a section that every unit that asks holds."""
        for lookups, found, answer in self._known:
            if lookups.found_by(program, own) == found:
                return answer
        program.forget_lookups()
        answer = ask()
        if self._is_kept(answer) and not program.outline.is_read_whole:
            lookups = _Lookups(program)
            self._known = [(lookups, lookups.found_by(program, own), answer), *self._known[:_MOST_GROUNDS]]
        return answer
