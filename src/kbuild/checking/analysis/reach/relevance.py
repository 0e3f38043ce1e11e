"""Works backwards from some functions, to the few that could lead to them and the roots that a walk starts from."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator
from typing import NamedTuple

from kbuild.checking.analysis.reach import calls
from kbuild.checking.analysis.reach.definitions import Definition, Kind, Parameter
from kbuild.checking.analysis.reach.flow import OPEN, Flow, Path
from kbuild.checking.analysis.reach.mentions import NO_USES, Mentions
from kbuild.checking.analysis.reach.program import Program
from kbuild.checking.analysis.reach.scope import Scope, scope_at
from kbuild.checking.analysis.reach.statements import UNEXPANDED
from kbuild.checking.analysis.reach.typeset import Bindings
from kbuild.checking.analysis.settings import Settings

_MOST_RELEVANT = 1500
_MOST_MENTIONS = 1000
SMALL_UNIT = 100_000
_NOT_EXPORTED = {"static", "inline", "__inline__", "__forceinline__", "constexpr"}
# CCCL's macros, which may stand for `__device__`, are not expanded.
_FOR_THE_DEVICE = re.compile(r"__device__|constexpr$|_*(?:CCCL|CUB|THRUST|LIBCUDACXX)_")
# Nor are a host library's, and one that stands before the return type may do so too.
_MACRO_FIRST = re.compile(rf"(?<![\w:<]){UNEXPANDED.pattern}\s+[A-Za-z_]")
_UNEVALUATED = {"concept", "static_assert"}


class Visit(NamedTuple):
    function: Definition
    bindings: Bindings
    emitted: bool  # False where it is only instantiated, as from host code
    path: Path = OPEN
    chain: tuple[str, ...] = ()
    call: tuple[Scope, int, Visit] | None = None  # the place that led here, and the visit that it is in


class Relevance:
    def __init__(
        self,
        program: Program,
        flow: Flow,
        settings: Settings,
        doubt_at: Callable[[int], str],
        hidden: Container[str],
        *,
        for_emission: bool,
    ) -> None:
        self._program = program
        self._flow = flow
        self._settings = settings
        self._doubt_at = doubt_at
        self._hidden = hidden
        self._for_emission = for_emission
        self.mentions = Mentions(program, self._is_root, hidden)
        self.functions: set[Definition] = set()
        # In each function, the places where it may name one of those.
        self.uses: dict[Definition, dict[int, str]] = defaultdict(dict)
        self.roots: list[Visit] = []
        self.follows_objects = False
        self._meanings: dict[str, dict[Definition, list[Scope]]] = {}

    def _is_exported(self, function: Definition) -> bool:
        if not self._settings.keeps_visible_functions or function.record or function.is_anonymous:
            return False
        return (
            self._is_for_the_device(function)
            and not self._program.specifiers(function, thoroughly=True) & _NOT_EXPORTED
        )

    def _is_for_the_device(self, function: Definition) -> bool:
        return any(map(_FOR_THE_DEVICE.match, self._program.specifiers(function)))

    def may_run_on_device(self, function: Definition) -> bool:
        return self._is_for_the_device(function) or bool(_MACRO_FIRST.search(function.head))

    def _is_root(self, function: Definition) -> bool:
        if function.is_generic:
            return False
        if not self._for_emission or function.is_kernel or "__device__" not in self._program.specifiers(function):
            return True
        return self._is_exported(function) or self._program.text.find("<<<", function.body, function.end) >= 0

    def _root(self, function: Definition, doubt: str = "") -> None:
        path = OPEN.doubting(doubt or self._doubt_at(function.name_at))
        if function.is_kernel:
            self.roots.append(Visit(function, {}, True, path, (f"kernel {function}",)))
        elif doubt:
            self.roots.append(Visit(function, {}, self.may_run_on_device(function), path, (str(function),)))
        elif self._for_emission and self._is_exported(function):
            self.roots.append(Visit(function, {}, True, path, (f"exported {function}",)))
        else:
            self.roots.append(Visit(function, {}, False, path))

    def _uses_of(self, function: Definition) -> list[Scope]:
        """The places that may name it, whatever the arguments of the templates that they stand in."""
        name, program = function.name, self._program
        if name not in self._meanings:
            meanings = self._meanings[name] = defaultdict(list)
            for position in program.outline.occurrences(name):
                scope = scope_at(program, position)
                holder = scope.definition
                if holder.name_at == position or holder.kind in NO_USES or not self.mentions.may_be_used(holder):
                    continue
                use = calls.use_at(program.text, position, name)
                if calls.may_name_a_function(use, scope):
                    for meant in calls.in_view(use, scope).definitions:
                        meanings[meant].append(scope)
        return self._meanings[name][function]

    def collect(self, holders: Iterable[Definition]) -> bool:
        """Gathers the functions that could lead to the holders. Returns False if there are too many."""
        pending = [holder for holder in holders if self.mentions.may_be_used(holder)]
        while pending and len(self.functions) < _MOST_RELEVANT:
            if (function := pending.pop()) not in self.functions:
                self.functions.add(function)
                pending += self._leading_to(function)
        return not pending

    def callers_of(self, holder: Definition) -> list[Definition]:
        """Goes back by one step only."""
        self.functions.add(holder)
        return list(dict.fromkeys(self._leading_to(holder))) if self.mentions.may_be_used(holder) else []

    def _leading_to(self, function: Definition) -> Iterator[Definition]:
        if self._is_root(function):
            self._root(function)
            # Nothing more can come of who calls a kernel, or a host function, that is no template.
            if function.is_kernel or not self._for_emission or not self.may_run_on_device(function):
                return
        if function.name in self._hidden:
            self._root(function, "a branch of an `#if` that could not be evaluated names it")
        if function.is_implicit or "virtual" in self._program.specifiers(function):
            self._root(function, f"`{function}` may be called without being named")
            yield from self._for_objects()
        if self.may_run_on_device(function) and self.mentions.is_handed_over(function):
            self._root(function, f"a kernel of a library that was not read may call `{function}`")
        if len(self._program.outline.occurrences(function.name)) > _MOST_MENTIONS:
            self._root(function, f"`{function.name}` is too common a name to follow")
            return
        for scope in self._uses_of(function):
            if scope.definition.kind is Kind.FUNCTION:
                self.uses[scope.definition][scope.position] = function.name
                yield scope.definition
            elif not scope.definition.specifiers & _UNEVALUATED and not self._flow.is_unevaluated(scope.position):
                self._named_outside_code(function, scope)
        if function.class_name and function.is_generic:
            self._instantiated_with_its_class(function)

    def _for_objects(self) -> list[Definition]:
        """A functor is called by whichever template it is handed to, so in a small unit every function is followed."""
        if self.follows_objects or len(self._program.text) > SMALL_UNIT:
            return []
        self.follows_objects = True
        functions = (one for one in self._program.outline.everything() if one.kind is Kind.FUNCTION)
        return [one for one in functions if self.mentions.may_be_used(one)]

    def _named_outside_code(self, function: Definition, scope: Scope) -> None:
        """An explicit instantiation, or a device table of pointers, is a witness. Anything else is a doubt."""
        user, use = scope.definition, calls.use_at(self._program.text, scope.position, function.name)
        is_visible = "__device__" in user.specifiers and user.specifiers.isdisjoint(("static", "const", "constexpr"))
        is_table = user.kind is Kind.VARIABLE and is_visible and use.arguments is None and not user.is_anonymous
        is_exported = self._settings.keeps_visible_functions and self.may_run_on_device(function)
        if user.is_generic or not (is_table or (user.kind is Kind.INSTANTIATION and not is_exported)):
            self._root(function, f"`{function.name}` is named outside any function")
            return
        given = [scope.type(Parameter.parse(text).type) for text in use.arguments or ()]
        for callee in calls.choose(calls.in_view(use._replace(arguments=None), scope), use, scope, given):
            if callee.definition is function:
                path = OPEN.doubting(callee.doubt or self._doubt_at(scope.position))
                chain = (f"kernel {function}",) if function.is_kernel else (f"exported {user.name or function}",)
                self.roots.append(Visit(function, callee.bindings, function.is_kernel or is_table, path, chain))

    def _instantiated_with_its_class(self, function: Definition) -> None:
        """`template struct X<1>;` instantiates every member."""
        for user, position in self.mentions.holders(function.class_name):
            if user.kind is Kind.INSTANTIATION and re.match(r"(?:struct|class)\b", user.signature):
                scope = Scope(self._program, user, {}, position)
                instance = scope.instance(scope.type(user.signature))
                if instance is None or function.qualifier or self._settings.keeps_visible_functions:
                    self._root(function, f"`{function.class_name}` is instantiated explicitly")
                elif instance.record is function.record and not function.template:
                    self.roots.append(
                        Visit(function, instance.bindings, False, OPEN.doubting(self._doubt_at(position)))
                    )
