"""Finds a unit's definitions by position and by name. It parses only the parts of the text that are asked about."""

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
from kbuild.checking.analysis.reach.definitions import SCOPES, Definition, DefinitionKind
from kbuild.checking.analysis.reach.sections import ParsedRuns, Run, Section
from kbuild.checking.analysis.segment import Segment
from kbuild.errors import SourceError

MAX_SCOPE_DEPTH = 100

_MOST_BRACES_IN_A_HEADER = 64
# Indexing every word of a section costs about as much as this many searches for one word.
_SEARCHES_WORTH_AN_INDEX = 400
_WORD = re.compile(r"[\w$]+", re.ASCII)
_AFTER_DECLARED = re.compile(r"\s*(?:[=;,(){}\[<]|:(?!:)|final\b)")
_AFTER_QUALIFIER = re.compile(r"\s*(?:<|::)")
_STOP = re.compile(r"[;{}]")
_LEAD = re.compile(r'(?:\s+|(?:public|private|protected)\s*:(?!:)|extern\s*"[^"]*"(?=\s*\w)|__extension__\b)*')


class LookupLog(NamedTuple):
    """Records what has been looked up in an outline, so that `grounds` can repeat the lookups in another unit."""

    declared_names: set[str]  # `X::` stands for the members of X that are defined outside the class
    mentioned_names: set[str]
    patterns: set[re.Pattern[str]]


class Outline:
    """Indexes, on demand, the declarations that a unit has outside function bodies.

    The methods that end in `_in` search one section, and leave no entry in the lookup log.
    """

    def __init__(self, parts: Sequence[Segment]) -> None:
        self.text = text = "".join([part.masked for part in parts])
        starts = list(itertools.accumulate((len(part.text) for part in parts), initial=0))[:-1]
        self.braces = Braces([part.braces for part in parts], starts, len(text))
        self.sections = list(sections.split(parts or [Segment("")]))
        self.forget_lookups()
        self._section_starts = [section.start for section in self.sections]
        self._occurrences: dict[str, list[int]] = {}
        self._named: dict[str, list[Definition]] = {}
        self._members: dict[Definition | None, list[Definition]] = {}

    def forget_lookups(self) -> None:
        """Starts a new lookup log."""
        self.lookup_log = LookupLog(set(), set(), set())
        self.was_fully_listed = False  # if so, an answer may depend on any declaration

    def section_at(self, position: int) -> Section:
        return self.sections[max(bisect.bisect_right(self._section_starts, position) - 1, 0)]

    def occurrences(self, name: str) -> list[int]:
        """Returns the positions at which the name stands as a whole word."""
        self.lookup_log.mentioned_names.add(name)
        if name not in self._occurrences:
            positions: list[int] = []
            for section in self.sections:
                if name in section.words:
                    positions += self.occurrences_in(section, name)
            self._occurrences[name] = positions
        return self._occurrences[name]

    def occurrences_in(self, section: Section, name: str) -> list[int]:
        index = section.occurrences
        if name not in index and not section.is_indexed:
            if len(index) < _SEARCHES_WORTH_AN_INDEX:
                index[name] = list(syntax.occurrences(self.text, name, section.start, section.end))
            else:
                index.clear()
                section.is_indexed = True
                for word in _WORD.finditer(self.text, section.start, section.end):
                    index.setdefault(word[0], []).append(word.start())
        return index.get(name, [])

    def matches(self, pattern: re.Pattern[str]) -> list[tuple[int, int]]:
        """Returns the start and the end of each match of the pattern."""
        self.lookup_log.patterns.add(pattern)
        return [span for section in self.sections for span in self.matches_in(section, pattern)]

    def matches_in(self, section: Section, pattern: re.Pattern[str]) -> list[tuple[int, int]]:
        if pattern not in section.matches:
            matches = pattern.finditer(self.text, section.start, section.end)
            section.matches[pattern] = [match.span() for match in matches]
        return section.matches[pattern]

    def declaration_at(self, position: int) -> list[Definition]:
        """Returns everything that the innermost declaration around this position declares, as in `int a, b;`."""
        declared: list[Definition] = []
        parent = None
        section = self.section_at(position)
        for _ in range(MAX_SCOPE_DEPTH):
            _, starts, definitions = self._run_at(section, parent, position)
            stop = bisect.bisect_right(starts, position)
            if stop == 0 or position >= definitions[stop - 1].end:
                return declared
            declared = definitions[bisect.bisect_left(starts, starts[stop - 1]) : stop]
            parent = declared[0]
            if parent.kind not in SCOPES or not parent.body < position < self._runs_of(section, parent).end:
                return declared
            declared = [parent]
        raise SourceError(f"namespaces and classes nest deeper than the limit of {MAX_SCOPE_DEPTH}")

    def at(self, position: int) -> Definition | None:
        """Returns the innermost definition that contains this position."""
        cache = self.section_at(position).definitions_by_position
        if position not in cache:
            declared = self.declaration_at(position)
            named_before = [definition for definition in declared if definition.name_at <= position]
            if named_before:
                cache[position] = named_before[-1]
            else:
                cache[position] = declared[0] if declared else None
        return cache[position]

    def named(self, name: str) -> list[Definition]:
        """Returns each declaration of this name outside functions, except namespaces. Do not change the list."""
        self.lookup_log.declared_names.add(name)
        if name not in self._named:
            word = name.removesuffix("::")
            definitions: list[Definition] = []
            for section in self.sections:
                if word in section.words:
                    definitions += self.named_in(section, name)
            self._named[name] = definitions
        return self._named[name]

    def out_of_class_members(self, class_name: str) -> list[Definition]:
        """Returns the definitions that are written as `class_name::member`."""
        return self.named(f"{class_name}::")

    def named_in(self, section: Section, name: str) -> list[Definition]:
        if name not in section.definitions_by_name:
            word = name.removesuffix("::")
            find = self._declarations_of if word == name else self._definitions_qualified_by
            section.definitions_by_name[name] = find(word, self.occurrences_in(section, word))
        return section.definitions_by_name[name]

    def _declarations_of(self, name: str, positions: list[int]) -> list[Definition]:
        """Returns the definitions that the name's occurrences at these positions declare."""
        definitions: list[Definition] = []
        skip_until = 0
        for position in positions:
            if position < skip_until or not self._may_declare(position, name):
                continue
            declared = self.declaration_at(position)
            if not declared:
                continue
            for definition in declared:
                if definition.name_at == position and definition.name == name:
                    definitions.append(definition)
            if declared[0].kind is DefinitionKind.FUNCTION and position >= declared[0].name_at:
                skip_until = declared[0].end
        return definitions

    def _may_declare(self, position: int, name: str) -> bool:
        """Tells from the neighbouring characters whether this occurrence could be a declaration.

        This spares parsing the declarations around most uses of a common name.
        """
        before = self.text[syntax.skip_space_back(self.text, position) - 1]
        return before not in "(<=.+-/[!?|~" and _AFTER_DECLARED.match(self.text, position + len(name)) is not None

    def _definitions_qualified_by(self, class_name: str, positions: list[int]) -> list[Definition]:
        """Returns the definitions in which an occurrence at one of these positions qualifies the name."""
        candidates: dict[Definition, None] = {}
        for position in positions:
            if _AFTER_QUALIFIER.match(self.text, position + len(class_name)):
                definition = self.at(position)
                if definition and position < definition.name_at and definition.qualifier:
                    candidates[definition] = None
        return [definition for definition in candidates if definition.class_name == class_name]

    def members(self, parent: Definition | None) -> list[Definition]:
        """Returns the definitions directly inside a class or a namespace. For None, returns the top-level ones."""
        if parent is None:
            self.was_fully_listed = True
        if parent not in self._members:
            members = []
            searched_sections = [self.section_at(parent.body)] if parent else self.sections
            for section in searched_sections:
                scope = self._runs_of(section, parent)
                position = scope.start
                while position < scope.end:
                    run = self._run_at(section, parent, position)
                    members += run.definitions
                    position = run.end
            self._members[parent] = members
        return self._members[parent]

    def all_definitions(self, parent: Definition | None = None, depth: int = 0) -> Iterator[Definition]:
        """Yields every definition inside the parent, or in the unit, including the nested ones."""
        for definition in self.members(parent):
            yield definition
            if definition.kind in SCOPES and depth < MAX_SCOPE_DEPTH:
                yield from self.all_definitions(definition, depth + 1)

    def _runs_of(self, section: Section, parent: Definition | None) -> ParsedRuns:
        if parent and parent not in section.scopes:
            section.scopes[parent] = ParsedRuns(parent.body + 1, self.braces.closer(parent.body))
        return section.scopes[parent]

    def _run_at(self, section: Section, parent: Definition | None, position: int) -> Run:
        """Returns the parent's run that contains this position, and parses it on first use."""
        scope = self._runs_of(section, parent)
        index = bisect.bisect_right(scope.starts, position)
        parsed_end = scope.runs[index - 1].end if index else scope.start
        if position < parsed_end:
            return scope.runs[index - 1]
        # The run starts after the last `;` that is not inside nested braces.
        semicolon = self.text.rfind(";", parsed_end, position)
        while semicolon >= 0 and (brace := self.braces.open_at(semicolon)) >= scope.start:
            semicolon = self.text.rfind(";", parsed_end, brace)
        start = max(semicolon + 1, parsed_end)
        definitions, end = self._parse_run(parent, start, scope.end)
        scope.starts.insert(index, start)
        scope.runs.insert(index, Run(end, [definition.start for definition in definitions], definitions))
        return scope.runs[index]

    def _parse_run(self, parent: Definition | None, start: int, end: int) -> tuple[list[Definition], int]:
        """Parses declarations from `start` to the next `;` at this level. Returns them and the end of the run."""
        text = self.text
        position = start
        brace_count = 0
        definitions: list[Definition] = []
        open_type = None  # a class or an enum whose declaration has not reached its `;` yet
        while stop := _STOP.search(text, position, end):
            position = self.braces.closer(stop.start()) + 1 if stop[0] == "{" else stop.end()
            if lead := _LEAD.match(text, start, stop.start()):
                start = lead.end()
            definition = Definition(DefinitionKind.OTHER, "", start, position, parent)
            if stop[0] == ";":
                if open_type:
                    # `struct X { } x, *y;` is one declaration.
                    typedef = "typedef" if "typedef" in open_type.specifiers else ""
                    type_name = open_type.name or "__unnamed"
                    blank = dataclasses.replace(definition, head=f"{typedef} {type_name}", defined_type=open_type)
                    definitions += declarators.read_declarators(text, blank, start, stop.start())
                elif start < stop.start():
                    definitions += declarators.read_statement(text, definition, stop.start())
                return definitions, position
            if stop[0] == "{":
                brace_count += 1
                if open_type or brace_count > _MOST_BRACES_IN_A_HEADER:
                    continue
                if not declarators.read_block(text, definition, stop.start()):
                    continue
                definitions.append(definition)
                if definition.kind is DefinitionKind.ENUM:
                    definitions += declarators.read_enumerators(text, definition, position - 1)
                open_type = definition if definition.kind in (DefinitionKind.RECORD, DefinitionKind.ENUM) else None
            start = position
            brace_count = 0
        return definitions, end
