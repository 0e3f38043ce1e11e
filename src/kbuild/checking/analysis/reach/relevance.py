"""Searches the call graph backwards from some functions, for the few functions that could lead to them.

The search also finds the roots, which are the visits that the forward walk starts from: kernels, exported device
functions, host functions, and, with a doubt, any function whose callers cannot be listed.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator
from typing import NamedTuple

from kbuild.checking.analysis.reach import calls
from kbuild.checking.analysis.reach.definitions import Definition, DefinitionKind, Parameter
from kbuild.checking.analysis.reach.flow import OPEN, Flow, Path
from kbuild.checking.analysis.reach.mentions import NOT_USERS, Mentions
from kbuild.checking.analysis.reach.program import Program
from kbuild.checking.analysis.reach.scope import Scope, scope_at
from kbuild.checking.analysis.reach.statements import UNEXPANDED_MACRO
from kbuild.checking.analysis.reach.typeset import Bindings
from kbuild.checking.analysis.settings import Settings

_MOST_RELEVANT = 1500
_MOST_MENTIONS = 1000
# In characters. Only a unit up to this size gets the costlier parts of the analysis.
SMALL_UNIT = 100_000
_NOT_EXPORTED = {"static", "inline", "__inline__", "__forceinline__", "constexpr"}
# CCCL's macros, which may stand for `__device__`, are not expanded.
_FOR_THE_DEVICE = re.compile(r"__device__|constexpr$|_*(?:CCCL|CUB|THRUST|LIBCUDACXX)_")
# A host library's macros are not expanded either, and one before the return type may also stand for `__device__`.
_MACRO_FIRST = re.compile(rf"(?<![\w:<]){UNEXPANDED_MACRO.pattern}\s+[A-Za-z_]")
_UNEVALUATED = {"concept", "static_assert"}


class Visit(NamedTuple):
    """Describes one way in which the compiler gets to a function."""

    function: Definition
    bindings: Bindings
    emitted: bool  # False where it is only instantiated, as from host code
    path: Path = OPEN  # from the root to the start of the function
    chain: tuple[str, ...] = ()  # the functions from the root to this one, for messages
    call: tuple[Scope, int, Visit] | None = None  # the caller's scope, the call's position and the caller's visit


class Relevance:
    """Collects the functions and the roots that a `Walk` has to follow. `Walk` describes the arguments."""

    def __init__(
        self,
        program: Program,
        flow: Flow,
        settings: Settings,
        doubt_at: Callable[[int], str],
        skipped_words: Container[str],
        *,
        for_emission: bool,
    ) -> None:
        self._program = program
        self._flow = flow
        self._settings = settings
        self._doubt_at = doubt_at
        self._skipped_words = skipped_words
        self._for_emission = for_emission
        self.mentions = Mentions(program, self._is_root, skipped_words)
        self.functions: set[Definition] = set()
        # For each function, the positions where it may name one of `functions`, with the name.
        self.uses: dict[Definition, dict[int, str]] = defaultdict(dict)
        self.roots: list[Visit] = []
        self.follows_objects = False  # whether the walk must look for calls of constructors and `operator()`
        self._uses_by_name: dict[str, dict[Definition, list[Scope]]] = {}

    def _is_exported(self, function: Definition) -> bool:
        """Tells whether this device function is emitted even without a caller, as under `-rdc=true`."""
        if not self._settings.keeps_visible_functions or function.record or function.is_anonymous:
            return False
        if not self._has_device_specifier(function):
            return False
        return self._program.specifiers(function, thoroughly=True).isdisjoint(_NOT_EXPORTED)

    def _has_device_specifier(self, function: Definition) -> bool:
        return any(map(_FOR_THE_DEVICE.match, self._program.specifiers(function)))

    def may_run_on_device(self, function: Definition) -> bool:
        return self._has_device_specifier(function) or bool(_MACRO_FIRST.search(function.head))

    def _is_root(self, function: Definition) -> bool:
        """Tells whether the function matters even if nothing calls it."""
        if function.is_generic:
            return False
        if not self._for_emission or function.is_kernel or "__device__" not in self._program.specifiers(function):
            return True
        return self._is_exported(function) or self._program.text.find("<<<", function.body, function.end) >= 0

    def _add_root(self, function: Definition, doubt: str = "") -> None:
        path = OPEN.with_doubt(doubt or self._doubt_at(function.name_at))
        if function.is_kernel:
            visit = Visit(function, {}, emitted=True, path=path, chain=(f"kernel {function}",))
        elif doubt:
            visit = Visit(function, {}, emitted=self.may_run_on_device(function), path=path, chain=(str(function),))
        elif self._for_emission and self._is_exported(function):
            visit = Visit(function, {}, emitted=True, path=path, chain=(f"exported {function}",))
        else:
            visit = Visit(function, {}, emitted=False, path=path)
        self.roots.append(visit)

    def _uses_of(self, function: Definition) -> list[Scope]:
        """Returns the places that may name the function, whatever the arguments of the templates around them."""
        name = function.name
        program = self._program
        if name not in self._uses_by_name:
            uses = self._uses_by_name[name] = defaultdict(list)
            for position in program.outline.occurrences(name):
                scope = scope_at(program, position)
                user = scope.definition
                if user.name_at == position or user.kind in NOT_USERS or not self.mentions.may_be_used(user):
                    continue
                use = calls.use_at(program.text, position, name)
                if calls.may_name_a_function(use, scope):
                    for definition in calls.look_up(use, scope).definitions:
                        uses[definition].append(scope)
        return self._uses_by_name[name][function]

    def collect(self, targets: Iterable[Definition]) -> bool:
        """Gathers the functions that could lead to the targets. Returns False if there are too many."""
        pending = [target for target in targets if self.mentions.may_be_used(target)]
        while pending and len(self.functions) < _MOST_RELEVANT:
            function = pending.pop()
            if function not in self.functions:
                self.functions.add(function)
                pending += self._trace_back(function)
        return not pending

    def collect_direct_callers(self, target: Definition) -> list[Definition]:
        """Does one step of `collect`, and returns the functions that may call the target."""
        self.functions.add(target)
        return list(dict.fromkeys(self._trace_back(target))) if self.mentions.may_be_used(target) else []

    def _trace_back(self, function: Definition) -> Iterator[Definition]:
        """Yields the functions that may call this one, and adds a root for each other way of getting to it."""
        if self._is_root(function):
            self._add_root(function)
            # The callers of a kernel or a host function add nothing, unless it is a template.
            if function.is_kernel or not self._for_emission or not self.may_run_on_device(function):
                return
        if function.name in self._skipped_words:
            self._add_root(function, "a branch of an `#if` that could not be evaluated names it")
        if function.is_implicit or "virtual" in self._program.specifiers(function):
            self._add_root(function, f"`{function}` may be called without being named")
            yield from self._start_following_objects()
        if self.may_run_on_device(function) and self.mentions.may_be_called_by_library(function):
            self._add_root(function, f"a kernel of a library that was not read may call `{function}`")
        if len(self._program.outline.occurrences(function.name)) > _MOST_MENTIONS:
            self._add_root(function, f"`{function.name}` is too common a name to follow")
            return
        for scope in self._uses_of(function):
            user = scope.definition
            if user.kind is DefinitionKind.FUNCTION:
                self.uses[user][scope.position] = function.name
                yield user
            elif user.specifiers.isdisjoint(_UNEVALUATED) and not self._flow.is_unevaluated(scope.position):
                self._add_roots_for_outside_use(function, scope)
        if function.class_name and function.is_generic:
            self._add_roots_for_class_instantiations(function)

    def _start_following_objects(self) -> list[Definition]:
        """Returns every function that may be used, the first time that it is called for a small unit.

        A functor is called by whichever template it is passed to, so its callers cannot be found by name.
        """
        if self.follows_objects or len(self._program.text) > SMALL_UNIT:
            return []
        self.follows_objects = True
        return [
            definition
            for definition in self._program.outline.all_definitions()
            if definition.kind is DefinitionKind.FUNCTION and self.mentions.may_be_used(definition)
        ]

    def _add_roots_for_outside_use(self, function: Definition, scope: Scope) -> None:
        """Adds the roots for a use outside any function.

        An explicit instantiation, or a table of function pointers on the device, is certain. Any other use is a doubt.
        """
        user = scope.definition
        use = calls.use_at(self._program.text, scope.position, function.name)
        is_table = use.arguments is None and _is_visible_device_variable(user)
        is_exported = self._settings.keeps_visible_functions and self.may_run_on_device(function)
        is_plain_instantiation = user.kind is DefinitionKind.INSTANTIATION and not is_exported
        is_understood = is_table or is_plain_instantiation
        if user.is_generic or not is_understood:
            self._add_root(function, f"`{function.name}` is named outside any function")
            return
        # In an explicit instantiation, the parentheses hold parameters and not arguments.
        parameter_types = [scope.type(Parameter.parse(text).type) for text in use.arguments or ()]
        lookup = calls.look_up(use._replace(arguments=None), scope)
        for callee in calls.resolve_overloads(lookup, use, scope, parameter_types):
            if callee.definition is function:
                path = OPEN.with_doubt(callee.doubt or self._doubt_at(scope.position))
                label = f"kernel {function}" if function.is_kernel else f"exported {user.name or function}"
                self.roots.append(Visit(function, callee.bindings, function.is_kernel or is_table, path, (label,)))

    def _add_roots_for_class_instantiations(self, function: Definition) -> None:
        """Adds a root for each `template struct X<1>;` of the function's class, which instantiates every member."""
        for user, position in self.mentions.users(function.class_name):
            if user.kind is DefinitionKind.INSTANTIATION and re.match(r"(?:struct|class)\b", user.signature):
                scope = Scope(self._program, user, {}, position)
                instance = scope.instance(scope.type(user.signature))
                if instance is None or function.qualifier or self._settings.keeps_visible_functions:
                    self._add_root(function, f"`{function.class_name}` is instantiated explicitly")
                elif instance.record is function.record and not function.template:
                    path = OPEN.with_doubt(self._doubt_at(position))
                    self.roots.append(Visit(function, instance.bindings, emitted=False, path=path))


def _is_visible_device_variable(definition: Definition) -> bool:
    """Tells whether this is a `__device__` variable with external linkage, which the compiler must keep."""
    return (
        definition.kind is DefinitionKind.VARIABLE
        and "__device__" in definition.specifiers
        and definition.specifiers.isdisjoint(("static", "const", "constexpr"))
        and not definition.is_anonymous
    )
