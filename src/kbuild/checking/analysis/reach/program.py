"""Bundles a unit's expanded text with the indexes and caches that the analysis uses on it."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from typing import Any, Protocol

from kbuild.checking.analysis import syntax
from kbuild.checking.analysis.reach.definitions import Definition, DefinitionKind, Parameter
from kbuild.checking.analysis.reach.namespaces import Namespaces
from kbuild.checking.analysis.reach.outline import Outline
from kbuild.checking.analysis.reach.statements import Statements
from kbuild.checking.analysis.reach.typeset import Type
from kbuild.checking.analysis.reach.values import Value
from kbuild.checking.analysis.reach.variables import Variables
from kbuild.project.sources.memo import Memo

_EXECUTION_SPACES = {"__host__", "__device__", "__global__"}
_STEP_BUDGET = 60_000


class Evaluator(Protocol):
    """Evaluates expressions for `Scope`, which is the type of `scope`.

    Name lookup needs values, and evaluation needs name lookup. This protocol avoids a circular import.
    """

    def value(self, scope: Any, expression: str) -> Value: ...
    def type_of(self, scope: Any, expression: str) -> Type | None: ...


class Program:
    """Holds the state of one analysis of a unit: its text, its caches and its remaining budget of steps."""

    def __init__(
        self,
        outline: Outline,
        unmasked: str,
        evaluator: Evaluator,
        macro: Callable[[str], str | None],
        *,
        has_unread_kernels: bool = False,
    ) -> None:
        """Sets up the analysis of an outlined unit.

        `unmasked` is the outline's text with its literals and attributes intact. `macro` returns the body of a macro
        that was left unexpanded: "" if the body is not known, and None if the name is no macro.
        """
        self.outline = outline
        self.text = outline.text
        self.unmasked = unmasked
        self.evaluator = evaluator
        self.look_up_macro = macro
        self.macro_log: dict[str, str | None] = {}  # the result of each call of `macro`
        self.has_unread_kernels = has_unread_kernels
        self.statements = Statements(outline)
        self.variables = Variables(outline, self.statements, unmasked)
        self.steps_left = _STEP_BUDGET
        self.search_log: dict[re.Pattern[str], bool] = {}  # whether each pattern that was searched for matched
        self.memo = Memo()
        self._parameters: dict[Definition, dict[str, Parameter]] = {}
        self._owners: dict[Definition, Definition | None] = {}

    @functools.cached_property
    def namespaces(self) -> Namespaces:
        return Namespaces(self.outline)

    def macro(self, name: str) -> str | None:
        """Returns the body of an unexpanded macro, and logs the lookup."""
        body = self.macro_log[name] = self.look_up_macro(name)
        return body

    def forget_lookups(self) -> None:
        """Starts new logs of lookups, macros and searches."""
        self.outline.forget_lookups()
        self.macro_log = {}
        self.search_log = {}

    def has_match(self, pattern: re.Pattern[str]) -> bool:
        """Tells whether the pattern matches anywhere in the unit."""
        if pattern not in self.search_log:
            outline = self.outline
            self.search_log[pattern] = any(outline.matches_in(section, pattern) for section in outline.sections)
        return self.search_log[pattern]

    def owner(self, definition: Definition) -> Definition | None:
        """Returns the class that the definition is a member of, or None if there is none or it is ambiguous."""
        if not definition.qualifier:
            return definition.record
        if definition not in self._owners:
            self._owners[definition] = self._class_named_by_qualifier(definition)
        return self._owners[definition]

    def _class_named_by_qualifier(self, member: Definition) -> Definition | None:
        """Finds the class of `A<int>::member`: the specialisation that is spelled alike, or else the primary one."""
        records = [record for record in self.outline.named(member.class_name) if record.kind is DefinitionKind.RECORD]
        last_qualifier = syntax.split_qualified(member.qualifier)[-1]
        arguments = _without_spaces(last_qualifier.partition("<")[2][:-1])
        candidates = [
            record for record in records if record.specialises and _without_spaces(record.specialises) == arguments
        ]
        if not candidates:
            candidates = [record for record in records if record.specialises is None and record is not member]
        if len(candidates) > 1:
            candidates = [record for record in candidates if record.namespace == self.namespaces.namespace_of(member)]
        return candidates[0] if len(candidates) == 1 else None

    def enclosing(self, definition: Definition) -> list[Definition]:
        """Returns the definition and the classes around it, from the inside out."""
        chain = [definition]
        while (owner := self.owner(chain[-1])) and owner not in chain:
            chain.append(owner)
        return chain

    def template_parameters(self, definition: Definition) -> dict[str, Parameter]:
        """Returns the template parameters of the definition and of the classes around it, by name."""
        if definition not in self._parameters:
            parameters = {}
            for template in reversed(self.enclosing(definition)):
                for parameter in template.template_parameters:
                    parameters[parameter.name] = parameter
            self._parameters[definition] = parameters
        return self._parameters[definition]

    def specifiers(self, function: Definition, *, thoroughly: bool = False) -> set[str]:
        """Returns the specifiers of a function together with those of its prototypes.

        Prototypes are slow to find. Unless `thoroughly` is set, they are skipped for an unqualified function that
        states its own execution space, such as `__device__`.
        """
        is_self_contained = not function.qualifier and not _EXECUTION_SPACES.isdisjoint(function.specifiers)
        if function.record:
            return function.specifiers
        if is_self_contained and not thoroughly:
            return function.specifiers
        specifiers = set(function.specifiers)
        for declaration in self.outline.named(function.name):
            is_prototype = (
                declaration.kind is DefinitionKind.PROTOTYPE and declaration.class_name == function.class_name
            )
            if is_prototype and same_parameters(declaration, function):
                specifiers |= declaration.specifiers
        return specifiers


def same_parameters(first: Definition, second: Definition) -> bool:
    """Tells whether two functions spell the types of their parameters alike, ignoring white space."""
    return _parameter_types(first) == _parameter_types(second)


def _parameter_types(function: Definition) -> list[str]:
    return ["".join(parameter.type.split()) for parameter in function.parameters]


def _without_spaces(text: str) -> str:
    return "".join(text.split())
