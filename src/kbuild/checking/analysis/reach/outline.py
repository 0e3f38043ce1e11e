"""Finds definitions by place and by name. Only the parts of the text that are asked about are read."""

from __future__ import annotations

import bisect
import dataclasses
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kbuild.checking.analysis import syntax
from kbuild.checking.analysis.braces import Braces
from kbuild.checking.analysis.reach import declarators, sections
from kbuild.checking.analysis.reach.definitions import SCOPES, Definition, Kind
from kbuild.checking.analysis.reach.sections import Declarations, Section
from kbuild.checking.analysis.segment import Segment
from kbuild.errors import SourceError

MAX_SCOPE_DEPTH = 100

_MOST_BRACES_IN_A_HEADER = 64
# A search for one word is this much quicker than listing them all.
_SEARCHES_WORTH_AN_INDEX = 400
_WORD = re.compile(r"[\w$]+", re.ASCII)
_AFTER_DECLARED = re.compile(r"\s*(?:[=;,(){}\[<]|:(?!:)|final\b)")
_AFTER_QUALIFIER = re.compile(r"\s*(?:<|::)")
_STOP = re.compile(r"[;{}]")
_LEAD = re.compile(r'(?:\s+|(?:public|private|protected)\s*:(?!:)|extern\s*"[^"]*"(?=\s*\w)|__extension__\b)*')


class Asked(NamedTuple):
    """What has been looked up."""

    declared: set[str]  # `X::` stands for the members of X that are defined outside it
    mentioned: set[str]
    matched: set[re.Pattern[str]]


class Outline:
    def __init__(self, parts: Sequence[Segment]) -> None:
        self.text = text = "".join([part.masked for part in parts])
        starts = list(itertools.accumulate((len(part.text) for part in parts), initial=0))[:-1]
        self.braces = Braces([part.braces for part in parts], starts, len(text))
        self.sections = list(sections.of(parts or [Segment("")]))
        self.forget_lookups()
        self._section_starts = [section.start for section in self.sections]
        self._occurrences: dict[str, list[int]] = {}
        self._named: dict[str, list[Definition]] = {}
        self._members: dict[Definition | None, list[Definition]] = {}

    def forget_lookups(self) -> None:
        self.asked = Asked(set(), set(), set())
        self.is_read_whole = False

    def section_at(self, position: int) -> Section:
        return self.sections[max(bisect.bisect_right(self._section_starts, position) - 1, 0)]

    def occurrences(self, name: str) -> list[int]:
        self.asked.mentioned.add(name)
        if name not in self._occurrences:
            holding = [section for section in self.sections if name in section.words]
            self._occurrences[name] = [at for section in holding for at in self.occurrences_in(section, name)]
        return self._occurrences[name]

    def occurrences_in(self, section: Section, name: str) -> list[int]:
        known = section.occurrences
        if name not in known and not section.is_indexed:
            if len(known) < _SEARCHES_WORTH_AN_INDEX:
                known[name] = list(syntax.occurrences(self.text, name, section.start, section.end))
            else:
                known.clear()
                section.is_indexed = True
                for word in _WORD.finditer(self.text, section.start, section.end):
                    known.setdefault(word[0], []).append(word.start())
        return known.get(name, [])

    def matches(self, pattern: re.Pattern[str]) -> list[tuple[int, int]]:
        self.asked.matched.add(pattern)
        return [span for section in self.sections for span in self.matches_in(section, pattern)]

    def matches_in(self, section: Section, pattern: re.Pattern[str]) -> list[tuple[int, int]]:
        if pattern not in section.matches:
            section.matches[pattern] = [one.span() for one in pattern.finditer(self.text, section.start, section.end)]
        return section.matches[pattern]

    def declaration_at(self, position: int) -> list[Definition]:
        """All that the innermost declaration around this position declares."""
        found: list[Definition] = []
        parent, section = None, self.section_at(position)
        for _ in range(MAX_SCOPE_DEPTH):
            _, starts, definitions = self._run_at(section, parent, position)
            last = bisect.bisect_right(starts, position)
            if not last or position >= definitions[last - 1].end:
                return found
            found = definitions[bisect.bisect_left(starts, starts[last - 1]) : last]
            parent = found[0]
            if parent.kind not in SCOPES or not parent.body < position < self._scope(section, parent).end:
                return found
            found = [parent]
        raise SourceError(f"namespaces and classes nest deeper than the limit of {MAX_SCOPE_DEPTH}")

    def at(self, position: int) -> Definition | None:
        known = self.section_at(position).holders
        if position not in known:
            found = self.declaration_at(position)
            before = [definition for definition in found if definition.name_at <= position]
            known[position] = before[-1] if before else found[0] if found else None
        return known[position]

    def named(self, name: str) -> list[Definition]:
        """Every declaration of this name outside functions, bar namespaces. The caller must not change the list."""
        self.asked.declared.add(name)
        if name not in self._named:
            word = name.removesuffix("::")
            holding = [section for section in self.sections if word in section.words]
            self._named[name] = [one for section in holding for one in self.named_in(section, name)]
        return self._named[name]

    def qualified(self, class_name: str) -> list[Definition]:
        """What is defined as `class_name::member`."""
        return self.named(f"{class_name}::")

    def named_in(self, section: Section, name: str) -> list[Definition]:
        if name not in section.named:
            word = name.removesuffix("::")
            read = self._declaring if word == name else self._qualified_by
            section.named[name] = read(word, self.occurrences_in(section, word))
        return section.named[name]

    def _declaring(self, name: str, positions: list[int]) -> list[Definition]:
        found, done = [], 0
        for position in positions:
            if position >= done and self._may_declare(position, name) and (declared := self.declaration_at(position)):
                found += [one for one in declared if one.name_at == position and one.name == name]
                if declared[0].kind is Kind.FUNCTION and position >= declared[0].name_at:
                    done = declared[0].end
        return found

    def _may_declare(self, position: int, name: str) -> bool:
        """A look at its neighbours spares reading the declarations around most uses of a common name."""
        before = self.text[syntax.skip_space_back(self.text, position) - 1]
        return before not in "(<=.+-/[!?|~" and _AFTER_DECLARED.match(self.text, position + len(name)) is not None

    def _qualified_by(self, class_name: str, positions: list[int]) -> list[Definition]:
        heads = (at for at in positions if _AFTER_QUALIFIER.match(self.text, at + len(class_name)))
        found = (one for at in heads if (one := self.at(at)) and at < one.name_at and one.qualifier)
        return [one for one in dict.fromkeys(found) if one.class_name == class_name]

    def members(self, parent: Definition | None) -> list[Definition]:
        """What stands directly in a class, a namespace or the unit."""
        self.is_read_whole |= parent is None
        if parent not in self._members:
            found = []
            for section in [self.section_at(parent.body)] if parent else self.sections:
                scope = self._scope(section, parent)
                position = scope.start
                while position < scope.end:
                    position, _, definitions = self._run_at(section, parent, position)
                    found += definitions
            self._members[parent] = found
        return self._members[parent]

    def everything(self, parent: Definition | None = None, depth: int = 0) -> Iterator[Definition]:
        for definition in self.members(parent):
            yield definition
            if definition.kind in SCOPES and depth < MAX_SCOPE_DEPTH:
                yield from self.everything(definition, depth + 1)

    def _scope(self, section: Section, parent: Definition | None) -> Declarations:
        if parent and parent not in section.scopes:
            section.scopes[parent] = Declarations(parent.body + 1, self.braces.closer(parent.body))
        return section.scopes[parent]

    def _run_at(
        self, section: Section, parent: Definition | None, position: int
    ) -> tuple[int, list[int], list[Definition]]:
        scope = self._scope(section, parent)
        index = bisect.bisect_right(scope.starts, position)
        known_end = scope.runs[index - 1][0] if index else scope.start
        if position < known_end:
            return scope.runs[index - 1]
        start = position
        while (start := self.text.rfind(";", known_end, start)) >= 0 and (
            brace := self.braces.open_at(start)
        ) >= scope.start:
            start = brace
        start = max(start + 1, known_end)
        definitions, end = self._read_run(parent, start, scope.end)
        scope.starts.insert(index, start)
        scope.runs.insert(index, (end, [definition.start for definition in definitions], definitions))
        return scope.runs[index]

    def _read_run(self, parent: Definition | None, start: int, end: int) -> tuple[list[Definition], int]:
        text, position, braces = self.text, start, 0
        found: list[Definition] = []
        of_type = None
        while stop := _STOP.search(text, position, end):
            position = self.braces.closer(stop.start()) + 1 if stop[0] == "{" else stop.end()
            start = lead.end() if (lead := _LEAD.match(text, start, stop.start())) else start
            definition = Definition(Kind.OTHER, "", start, position, parent)
            if stop[0] == ";":
                if of_type:
                    # `struct X { } x, *y;` is one declaration.
                    head = f"{'typedef' if 'typedef' in of_type.specifiers else ''} {of_type.name or '__unnamed'}"
                    blank = dataclasses.replace(definition, head=head, of_type=of_type)
                    found += declarators.declarators(text, blank, start, stop.start())
                elif start < stop.start():
                    found += declarators.read_statement(text, definition, stop.start())
                return found, position
            if stop[0] == "{":
                braces += 1
                if of_type or braces > _MOST_BRACES_IN_A_HEADER:
                    continue
                if not declarators.read_block(text, definition, stop.start()):
                    continue
                found.append(definition)
                if definition.kind is Kind.ENUM:
                    found += declarators.enumerators(text, definition, position - 1)
                of_type = definition if definition.kind in (Kind.RECORD, Kind.ENUM) else None
            start, braces = position, 0
        return found, end
