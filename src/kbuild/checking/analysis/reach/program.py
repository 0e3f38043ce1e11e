"""A unit's expanded text, with the readers that look things up in it."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from typing import Any, Protocol

from kbuild.checking.analysis import syntax
from kbuild.checking.analysis.reach.definitions import Definition, Kind, Parameter
from kbuild.checking.analysis.reach.namespaces import Namespaces
from kbuild.checking.analysis.reach.outline import Outline
from kbuild.checking.analysis.reach.statements import Statements
from kbuild.checking.analysis.reach.typeset import Type
from kbuild.checking.analysis.reach.values import Value
from kbuild.checking.analysis.reach.variables import Variables
from kbuild.project.sources.memo import Memo

_SPACES = {"__host__", "__device__", "__global__"}
_STEPS = 60_000


class Evaluator(Protocol):
    """Looking a name up needs values, and a value needs its names looked up. `scope` is a `Scope`."""

    def value(self, scope: Any, expression: str) -> Value: ...
    def type_of(self, scope: Any, expression: str) -> Type | None: ...


class Program:
    def __init__(
        self,
        outline: Outline,
        unmasked: str,
        evaluator: Evaluator,
        macro: Callable[[str], str | None],
        *,
        has_unread_kernels: bool = False,
    ) -> None:
        """`macro` gives the body of a macro that was left in the text: "" if that is not known."""
        self.outline = outline
        self.text = outline.text
        self.unmasked = unmasked
        self.evaluator = evaluator
        self.look_up_macro = macro
        self.macros: dict[str, str | None] = {}  # those that were asked for
        self.has_unread_kernels = has_unread_kernels
        self.statements = Statements(outline)
        self.variables = Variables(outline, self.statements, unmasked)
        self.steps_left = _STEPS
        self.held: dict[re.Pattern[str], bool] = {}
        self.memo = Memo()
        self._parameters: dict[Definition, dict[str, Parameter]] = {}
        self._owners: dict[Definition, Definition | None] = {}

    @functools.cached_property
    def namespaces(self) -> Namespaces:
        return Namespaces(self.outline)

    def macro(self, name: str) -> str | None:
        body = self.macros[name] = self.look_up_macro(name)
        return body

    def forget_lookups(self) -> None:
        self.outline.forget_lookups()
        self.macros, self.held = {}, {}

    def holds(self, pattern: re.Pattern[str]) -> bool:
        """Tells whether the pattern stands anywhere in the unit."""
        if pattern not in self.held:
            self.held[pattern] = any(self.outline.matches_in(section, pattern) for section in self.outline.sections)
        return self.held[pattern]

    def owner(self, definition: Definition) -> Definition | None:
        """The class that it is a member of. None also where that is one of several."""
        if not definition.qualifier:
            return definition.record
        if definition not in self._owners:
            records = [one for one in self.outline.named(definition.class_name) if one.kind is Kind.RECORD]
            written = "".join(syntax.split_qualified(definition.qualifier)[-1].partition("<")[2][:-1].split())
            exact = [one for one in records if one.specialises and "".join(one.specialises.split()) == written]
            records = exact or [one for one in records if one.specialises is None and one is not definition]
            if len(records) > 1:
                records = [one for one in records if one.namespace == self.namespaces.of(definition)]
            self._owners[definition] = records[0] if len(records) == 1 else None
        return self._owners[definition]

    def enclosing(self, definition: Definition) -> list[Definition]:
        """The definition and the classes around it, from the inside out."""
        found = [definition]
        while (owner := self.owner(found[-1])) and owner not in found:
            found.append(owner)
        return found

    def template_parameters(self, definition: Definition) -> dict[str, Parameter]:
        """Its own, and those of the classes around it."""
        if definition not in self._parameters:
            holders = reversed(self.enclosing(definition))
            self._parameters[definition] = {one.name: one for holder in holders for one in holder.template_parameters}
        return self._parameters[definition]

    def specifiers(self, function: Definition, *, thoroughly: bool = False) -> set[str]:
        """Returns its specifiers and its prototypes'.

        Those are slow to find, and by default skipped if it names its space.
        """
        is_plain = not function.qualifier and not _SPACES.isdisjoint(function.specifiers)
        if function.record or (is_plain and not thoroughly):
            return function.specifiers
        twins = (
            one.specifiers
            for one in self.outline.named(function.name)
            if one.kind is Kind.PROTOTYPE and one.class_name == function.class_name and same_parameters(one, function)
        )
        return function.specifiers.union(*twins)


def same_parameters(one: Definition, other: Definition) -> bool:
    spellings = [["".join(parameter.type.split()) for parameter in function.parameters] for function in (one, other)]
    return spellings[0] == spellings[1]
