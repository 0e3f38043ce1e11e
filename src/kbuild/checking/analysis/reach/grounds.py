"""Records what an answer about one unit depends on, so that another unit can reuse the answer.

A `Program` learns about its unit only by looking things up. So if each of those lookups finds the same declarations
in another unit, word for word and in the same order, the answer is the same there.
"""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

from kbuild.checking.analysis import syntax
from kbuild.checking.analysis.reach.definitions import DefinitionKind
from kbuild.checking.analysis.reach.outline import Outline
from kbuild.checking.analysis.reach.program import Program
from kbuild.checking.analysis.reach.sections import Section

T = TypeVar("T")
_MOST_OLDER_ANSWERS = 8
_MOST_SECTIONS = 1024


class _Lookups:
    """Holds the lookups that led to one answer, and repeats them in other units."""

    def __init__(self, program: Program) -> None:
        log = program.outline.lookup_log
        self._declared_names = set(log.declared_names)
        self._declared_words = {name.removesuffix("::") for name in log.declared_names}
        self._mentioned_names = set(log.mentioned_names)
        self._patterns = set(log.patterns)
        self._macros = dict(program.macro_log)
        self._searches = dict(program.search_log)
        self._texts_by_section: dict[Section, tuple[str | None, ...]] = {}

    def _hit_positions(self, outline: Outline, section: Section) -> Iterator[int]:
        """Yields the position of everything that the lookups find in the section."""
        for word in self._declared_words & section.words:
            for name in self._declared_names.intersection((word, f"{word}::")):
                yield from (definition.name_at for definition in outline.named_in(section, name))
        for name in self._mentioned_names & section.words:
            yield from outline.occurrences_in(section, name)
        for pattern in self._patterns:
            yield from (start for start, _ in outline.matches_in(section, pattern))

    def _hit_texts(self, program: Program, section: Section) -> Iterator[str]:
        """Yields, for each hit, the heads of the enclosing namespaces and the text of the declaration.

        A hit inside a class yields the whole of the outermost class.
        """
        end = 0
        for position in sorted(self._hit_positions(program.outline, section)):
            if position < end:
                continue
            definition = program.outline.at(position)
            if definition is None:
                continue
            while definition.record:
                definition = definition.record
            end = position if definition.kind is DefinitionKind.NAMESPACE else definition.end
            parent = definition.parent
            while parent:
                yield sys.intern(parent.head)
                parent = parent.parent
            # Include the attributes before the declaration. They are masked, and so look like white space.
            start = syntax.skip_space_back(program.text, (definition.defined_type or definition).start)
            yield sys.intern(program.unmasked[start:end].lstrip())

    def repeat(self, program: Program, common_section: Section | None) -> list[object] | None:
        """Repeats the lookups in a unit, and returns the text that they find.

        Returns None if a macro or a search gives another result than it did at first.
        """
        if list(map(program.look_up_macro, self._macros)) != list(self._macros.values()):
            return None
        if any(program.has_match(pattern) != did_match for pattern, did_match in self._searches.items()):
            return None
        sections = program.outline.sections
        texts = self._texts_by_section
        if len(texts) > _MOST_SECTIONS + len(sections):
            texts.clear()
        for section in sections:
            if section not in texts:
                # The common section is the same in every unit, so only its place in the order matters.
                texts[section] = (None,) if section is common_section else tuple(self._hit_texts(program, section))
        return list(itertools.chain.from_iterable(map(texts.__getitem__, sections)))


class AnswerCache(Generic[T]):
    """Caches the answers that different units gave to one question. `is_kept` selects the answers to cache."""

    def __init__(self, is_kept: Callable[[T], bool] = lambda _: True) -> None:
        self._is_kept = is_kept
        self._entries: list[tuple[_Lookups, list[object] | None, T]] = []  # the newest first

    def get(self, program: Program, ask: Callable[[], T], common_section: Section | None = None) -> T:
        """Returns a cached answer that holds for this program's unit, or else the result of `ask`.

        `program` must be new, and `ask` must use no other program. `common_section` is a section that is part of
        every unit that asks this question.
        """
        for lookups, texts, answer in self._entries:
            if lookups.repeat(program, common_section) == texts:
                return answer
        program.forget_lookups()
        answer = ask()
        if self._is_kept(answer) and not program.outline.was_fully_listed:
            lookups = _Lookups(program)
            entry = (lookups, lookups.repeat(program, common_section), answer)
            self._entries = [entry, *self._entries[:_MOST_OLDER_ANSWERS]]
        return answer
