"""Finds definitions by place and by name. Only the parts of the text that are asked about are read."""

from __future__ import annotations

import bisect
import dataclasses
import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from kbuild.analysis import syntax
from kbuild.analysis.braces import Braces
from kbuild.analysis.reach import declarators
from kbuild.analysis.reach.definitions import SCOPES, Definition, Kind
from kbuild.analysis.segment import Segment
from kbuild.errors import SourceError

MAX_SCOPE_DEPTH = 100

_MOST_BRACES_IN_A_HEADER = 64
# A search for one word is this much quicker than listing them all. Asking a part costs as much as this many bytes.
_SEARCHES_WORTH_AN_INDEX, _COST_OF_A_PART = 400, 100
_WORD = re.compile(r"[\w$]+", re.ASCII)
_AFTER_DECLARED = re.compile(r"\s*(?:[=;,(){}\[<]|:(?!:)|final\b)")
_AFTER_QUALIFIER = re.compile(r"\s*(?:<|::)")
_STOP = re.compile(r"[;{}]")
_LEAD = re.compile(r'(?:\s+|(?:public|private|protected)\s*:(?!:)|extern\s*"[^"]*"(?=\s*\w)|__extension__\b)*')


class _Scope:
    """What has been read of one pair of braces: whole runs of declarations, each from one `;` to the next."""

    def __init__(self, start: int, end: int) -> None:
        self.start, self.end = start, end
        self.starts: list[int] = []
        self.runs: list[tuple[int, list[int], list[Definition]]] = []  # each one's end, starts and definitions


class Outline:
    def __init__(self, parts: Sequence[Segment]) -> None:
        self.text = text = "".join([part.masked for part in parts])
        self.parts = list(zip(parts, itertools.accumulate((len(part.text) for part in parts), initial=0), strict=False))
        self.braces = Braces([part.braces for part in parts], [start for _, start in self.parts], len(text))
        self._scopes: dict[Definition | None, _Scope] = {}
        self._occurrences: dict[str, list[int]] = {}
        self._searched = 0  # bytes
        self._named: dict[str, list[Definition]] = {}
        self._members: dict[Definition | None, list[Definition]] = {}

    def may_hold(self, word: str) -> bool:
        return any(part.may_hold(word) for part, _ in self.parts)

    @functools.cached_property
    def _index(self) -> dict[str, list[int]]:
        found = defaultdict(list)
        for word in _WORD.finditer(self.text):
            found[word[0]].append(word.start())
        return found

    def occurrences(self, name: str) -> list[int]:
        if self._searched > _SEARCHES_WORTH_AN_INDEX * len(self.text) and _WORD.fullmatch(name):
            return self._index[name]
        if name not in self._occurrences:
            spans = [(start, start + len(part.text)) for part, start in self.parts if part.may_hold(name)]
            self._occurrences[name] = [at for span in spans for at in syntax.occurrences(self.text, name, *span)]
            self._searched += sum(end - start for start, end in spans) + _COST_OF_A_PART * len(self.parts)
        return self._occurrences[name]

    def declaration_at(self, position: int) -> list[Definition]:
        """All that the innermost declaration around this position declares."""
        found: list[Definition] = []
        parent = None
        for _ in range(MAX_SCOPE_DEPTH):
            _, starts, definitions = self._run_at(parent, position)
            last = bisect.bisect_right(starts, position)
            if not last or position >= definitions[last - 1].end:
                return found
            found = definitions[bisect.bisect_left(starts, starts[last - 1]) : last]
            parent = found[0]
            if parent.kind not in SCOPES or not parent.body < position < self.braces.closer(parent.body):
                return found
            found = [parent]
        raise SourceError(f"namespaces and classes nest deeper than the limit of {MAX_SCOPE_DEPTH}")

    def at(self, position: int) -> Definition | None:
        found = self.declaration_at(position)
        before = [definition for definition in found if definition.name_at <= position]
        return before[-1] if before else found[0] if found else None

    def named(self, name: str) -> list[Definition]:
        """Every declaration of this name outside functions, bar namespaces. The caller must not change the list."""
        if name not in self._named:
            found, done = [], 0
            for position in self.occurrences(name):
                if (
                    position >= done
                    and self._may_declare(position, name)
                    and (declared := self.declaration_at(position))
                ):
                    found += [one for one in declared if one.name_at == position and one.name == name]
                    if declared[0].kind is Kind.FUNCTION and position >= declared[0].name_at:
                        done = declared[0].end
            self._named[name] = found
        return self._named[name]

    def _may_declare(self, position: int, name: str) -> bool:
        """A look at its neighbours spares reading the declarations around most uses of a common name."""
        before = self.text[syntax.skip_space_back(self.text, position) - 1]
        return before not in "(<=.+-/[!?|~" and _AFTER_DECLARED.match(self.text, position + len(name)) is not None

    def qualified(self, class_name: str) -> list[Definition]:
        """What is defined as `class_name::member`."""
        if (key := f"{class_name}::") not in self._named:
            heads = (
                at for at in self.occurrences(class_name) if _AFTER_QUALIFIER.match(self.text, at + len(class_name))
            )
            found = (one for at in heads if (one := self.at(at)) and at < one.name_at and one.qualifier)
            self._named[key] = [one for one in dict.fromkeys(found) if one.class_name == class_name]
        return self._named[key]

    def members(self, parent: Definition | None) -> list[Definition]:
        """What stands directly in a class, a namespace or the unit."""
        if parent not in self._members:
            scope, found = self._scope(parent), []
            position = scope.start
            while position < scope.end:
                position, _, definitions = self._run_at(parent, position)
                found += definitions
            self._members[parent] = found
        return self._members[parent]

    def everything(self, parent: Definition | None = None, depth: int = 0) -> Iterator[Definition]:
        for definition in self.members(parent):
            yield definition
            if definition.kind in SCOPES and depth < MAX_SCOPE_DEPTH:
                yield from self.everything(definition, depth + 1)

    def _scope(self, parent: Definition | None) -> _Scope:
        if parent not in self._scopes:
            brace = parent.body if parent else -1
            self._scopes[parent] = _Scope(brace + 1, self.braces.closer(brace))
        return self._scopes[parent]

    def _run_at(self, parent: Definition | None, position: int) -> tuple[int, list[int], list[Definition]]:
        scope = self._scope(parent)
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
