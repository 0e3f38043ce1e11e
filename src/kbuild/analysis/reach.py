"""Finds which places in a unit end up in device code, and by what chain of calls.

It first works backwards by name, to the few definitions that could lead to one of the places. Then it follows
only those forwards from the kernels, binding template and constant arguments on the way.
"""

from __future__ import annotations

import functools
import re
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from kbuild.analysis import calls, syntax
from kbuild.analysis.calls import Callee, Use
from kbuild.analysis.flow import Flow, Gate, both
from kbuild.analysis.semantics import Bindings, Program, Scope
from kbuild.analysis.settings import Settings
from kbuild.analysis.source import words
from kbuild.analysis.structure import Definition

_MOST_VARIANTS = 24
_FEW_NAMES = 16
_STEPS_PER_USE = 20
_SMALL_UNIT = 2000
_NOT_EXPORTED = {"static", "inline", "__inline__", "__forceinline__", "constexpr"}


class Visit(NamedTuple):
    definition: Definition
    bindings: Bindings
    emitted: bool  # False in host code, which instantiates templates and emits nothing
    doubt: str
    chain: tuple[str, ...]


# Called for each way in which a place is reached. It returns True once it needs to hear of no more.
Listener = Callable[[int, Scope, Visit], bool]


class Reach:
    def __init__(self, program: Program, settings: Settings) -> None:
        self._program = program
        self._structure = program.structure
        self._settings = settings
        self._flow = Flow(program)
        self._words: dict[Definition, set[str]] = {}

    def words_in(self, definition: Definition) -> set[str]:
        if definition not in self._words:
            end = definition.body if definition.kind == "record" else definition.end
            self._words[definition] = words(self._program.text[definition.start : end])
        return self._words[definition]

    def _names_of(self, definition: Definition) -> Iterator[str]:
        """The names whose mention may bring this definition in."""
        if definition.owner and (definition.is_implicit or definition.kind == "variable"):
            yield definition.owner.name
        if definition.name.startswith("operator ") and not definition.owner:
            kinds = (syntax.NAME.findall(syntax.flattened(parameter.type)) for parameter in definition.parameters)
            yield from (names[-1] for names in kinds if names)
        yield definition.name

    def _relevant(self, holders: Iterable[Definition]) -> tuple[set[Definition], dict[str, list[Definition]]]:
        relevant, pending = set(), list(holders)
        by_name: dict[str, list[Definition]] = defaultdict(list)
        definitions = [d for d in self._structure.definitions if d.kind != "prototype"]
        while pending:
            definition = pending.pop()
            if definition in relevant:
                continue
            relevant.add(definition)
            if definition.is_kernel and not definition.is_generic:
                continue
            for name in self._names_of(definition):
                if name not in by_name:
                    pending += self._users_of(name, len(by_name))
                by_name[name].append(definition)
            if definition.is_implicit and len(definitions) < _SMALL_UNIT:
                # A functor is called by whichever template it is handed to.
                pending += [d for d in definitions if d.kind == "function" and d.is_generic and d not in relevant]
        return relevant, by_name

    @functools.cached_property
    def _users(self) -> dict[str, list[Definition]]:
        """For each name that may bring a definition in, the definitions that mention it."""
        definitions = [d for d in self._structure.definitions if d.kind != "prototype"]
        mentionable = {name for definition in definitions for name in self._names_of(definition)}
        users = defaultdict(list)
        for definition in definitions:
            for word in self.words_in(definition) & mentionable:
                users[word].append(definition)
        return users

    def _users_of(self, name: str, asked_before: int) -> Iterable[Definition]:
        """Searching the text is quicker for the first few names, and an index for the rest."""
        if asked_before >= _FEW_NAMES or len(self._structure.definitions) >= _SMALL_UNIT:
            return self._users.get(name, ())
        found = (self._structure.at(position) for position in syntax.occurrences(self._program.text, name))
        heirs = (d for d in self._structure.definitions if d.kind == "record" and name in self.words_in(d))
        return [definition for definition in {*found, *heirs} if definition and definition.kind != "prototype"]

    def _roots(self, relevant: set[Definition]) -> Iterator[Visit]:
        for definition in self._structure.definitions:
            if definition not in relevant or definition.is_generic or definition.kind in ("record", "alias"):
                continue
            if definition.kind == "statement":
                instantiates = definition.head.startswith("template")
                emitted = instantiates and self._settings.keeps_visible_functions
                if not definition.head.startswith(("extern", "using", "friend")):
                    yield Visit(definition, {}, emitted or "asm" in definition.head[:7], "", ())
                continue
            on_device = bool(definition.specifiers & {"__device__", "__constant__"})
            hidden = definition.in_class or "" in definition.scope or definition.specifiers & _NOT_EXPORTED
            if definition.is_kernel:
                yield Visit(definition, {}, True, "", (f"kernel {definition}",))
            elif on_device and (
                definition.kind == "variable" or (self._settings.keeps_visible_functions and not hidden)
            ):
                yield Visit(definition, {}, True, "", (f"exported {definition}",))
            else:
                yield Visit(definition, {}, False, "", ())

    def explore(self, places: Iterable[int], listener: Listener) -> None:
        wanted: dict[Definition, list[int]] = defaultdict(list)
        for place in places:
            if holder := self._structure.at(place):
                wanted[holder].append(place)
        relevant, by_name = self._relevant(wanted)
        pending = deque(self._roots(relevant))
        seen: dict[Definition, set[object]] = defaultdict(set)
        # In a library such as CUTLASS, what is in doubt anyway is followed by name alone, and each name once.
        is_large = len(self._structure.definitions) >= _SMALL_UNIT
        followed: set[tuple[str, bool]] = set()
        while pending and (is_large or any(wanted.values())):
            visit = pending.popleft()
            variants = seen[visit.definition]
            if len(variants) >= _MOST_VARIANTS or self._program.steps_left < 0:
                visit = visit._replace(bindings={}, doubt=visit.doubt or "it is used in too many ways to follow")
            state = (frozenset(visit.bindings.items()), visit.emitted)
            if (state, False) in variants or (state, bool(visit.doubt)) in variants:
                continue
            variants.add((state, bool(visit.doubt)))
            scope = Scope(self._program, visit.definition, visit.bindings, visit.definition.body)
            if here := wanted.get(visit.definition):
                here[:] = [place for place in here if not listener(place, scope.at(place), visit)]
            if visit.doubt and (is_large or self._program.steps_left < 0):
                references = self._by_name_alone(visit, self.words_in(visit.definition), by_name, followed)
            else:
                references = self._references(visit, scope, by_name, followed if is_large else None)
            for following in references:
                if following.definition in relevant:
                    pending.append(following)

    def gate(self, scope: Scope, position: int, emitted: bool) -> Gate:
        if position < scope.definition.body:
            return ""
        if self._program.steps_left < 0:
            return "the unit is too large to follow"
        return self._flow.gate(scope, position, emitted and self._settings.folds_constants)

    def _by_name_alone(
        self, visit: Visit, names: Iterable[str], by_name: dict[str, list[Definition]], followed: set[tuple[str, bool]]
    ) -> Iterator[Visit]:
        for name in sorted(name for name in names if name in by_name and (name, visit.emitted) not in followed):
            followed.add((name, visit.emitted))
            for other in by_name[name]:
                chain = (f"kernel {other}",) if other.is_kernel else (*visit.chain, str(other))
                yield Visit(other, {}, visit.emitted or other.is_kernel, visit.doubt, chain)

    def _references(
        self, visit: Visit, scope: Scope, by_name: dict[str, list[Definition]], followed: set[tuple[str, bool]] | None
    ) -> Iterator[Visit]:
        definition, text = visit.definition, self._program.text
        bound = {
            name: stem
            for name, kind in visit.bindings.items()
            if isinstance(kind, str) and (stem := re.split(r"[<*]", kind)[0]) in by_name
        }
        end = definition.body if definition.kind == "record" else definition.end
        names = by_name.keys() | bound.keys()
        for name in sorted(names if len(names) < _FEW_NAMES else names & self.words_in(definition)):
            implicit = [d for d in by_name[bound.get(name, name)] if d.kind != "function" or d.is_implicit]
            named = name in by_name and any(d.kind == "function" and d.name == name for d in by_name[name])
            if followed is not None and len(by_name[bound.get(name, name)]) > _MOST_VARIANTS:
                doubtful = visit._replace(doubt=f"`{name}` has too many definitions to tell apart")
                is_mentioned = name in self.words_in(definition)
                yield from self._by_name_alone(doubtful, [bound.get(name, name)] * is_mentioned, by_name, followed)
                continue
            settled: set[tuple[Definition, object]] = set()
            for position in syntax.occurrences(text, name, definition.start, end):
                if position < definition.body and name == definition.name:
                    continue
                use, here = calls.use_at(text, position, name), scope.at(position)
                found = self._through_type(use, here, implicit) if implicit else []
                if named and not self._structure.of_kind(name, "record"):
                    found += calls.callees(use, here)
                self._program.steps_left -= _STEPS_PER_USE + len(found)
                for callee in found:
                    state = (callee.definition, frozenset(callee.bindings.items()))
                    kernel = callee.definition.is_kernel
                    if state in settled:
                        continue
                    doubt = both(
                        both(visit.doubt, self.gate(here, position, visit.emitted and not kernel)), callee.doubt
                    )
                    if doubt is not None:
                        settled |= {state} if doubt == visit.doubt else set()
                        chain = (f"kernel {callee.definition}",) if kernel else (*visit.chain, str(callee.definition))
                        yield Visit(callee.definition, callee.bindings, visit.emitted or kernel, doubt, chain)

    def _through_type(self, use: Use, scope: Scope, candidates: list[Definition]) -> list[Callee]:
        """What the mention of a class, an alias or a variable may run: constructors, operators and the like."""
        text = self._program.text
        spelled = use.name + ("" if use.template_arguments is None else f"<{use.template_arguments}>")
        instance = scope.instance(scope.type(spelled))
        declared = syntax.NAME.match(text, syntax.skip_space(text, use.end))
        if declared is None and (parameter := re.compile(r"\s*&+\s*([\w$]+)").match(text, use.end)):
            declared = syntax.NAME.match(text, parameter.start(1))
        after = syntax.skip_space(text, declared.end() if declared else use.end)
        made_with = use.arguments if use.arguments is not None else [] if declared else None
        if use.arguments is None and text.startswith(("(", "{"), after):
            closer = syntax.closing(text, after)
            made_with, after = syntax.split_arguments(text[after + 1 : closer]), syntax.skip_space(text, closer + 1)
        invoked: list[int] = [after] if text.startswith("(", after) and not declared else []
        if declared:
            uses = syntax.occurrences(text, declared[0], declared.end(), scope.definition.end)
            invoked += [
                end for at in uses if text.startswith("(", end := syntax.skip_space(text, at + len(declared[0])))
            ]
        found = []
        for candidate in candidates:
            if (
                instance
                and candidate.owner
                and candidate.owner.name == instance[0].name
                and candidate.owner is not instance[0]
            ):
                continue
            bindings = instance[1] if instance and candidate.owner is instance[0] else {}
            found.append(Callee(candidate, bindings, f"`{candidate}` may be used without being named"))
        if instance is None:
            return found
        record, bindings = instance
        members = [Callee(member, bindings) for member in record.members if member.kind == "function"]
        if made_with is not None and scope.position >= scope.definition.body:
            constructors = [member for member in members if member.definition.name == record.name]
            found += calls.choose(constructors, use._replace(template_arguments=None, arguments=made_with), scope)
            found += [member for member in members if member.definition.name == f"~{record.name}"]
        for paren in invoked:
            call = calls.use_at(text, paren, "")._replace(name="operator ()")
            gate = self.gate(scope.at(paren), paren, True)
            operators = [member for member in members if member.definition.name == call.name]
            for callee in calls.choose(operators, call, scope.at(paren)) if gate is not None else ():
                found.append(callee._replace(doubt=callee.doubt or gate or ""))
        return found
