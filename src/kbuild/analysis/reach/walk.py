"""Finds which places in a unit the compiler gets to, and by what chain of calls.

It first works backwards by name, to the few functions that could lead to one of the places. Then it follows those
forwards from the kernels, binding template and constant arguments on the way. A mention that it cannot resolve leads,
with a doubt, to every function of that name, so a place that it never comes to is one that nothing reaches.
"""

from __future__ import annotations

import functools
import re
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Container, Iterable, Iterator
from typing import NamedTuple

from kbuild.analysis.reach import calls, syntax, values
from kbuild.analysis.reach.calls import Callee, Use
from kbuild.analysis.reach.definitions import Definition, Kind, Parameter
from kbuild.analysis.reach.flow import OPEN, Flow, Folding, Path
from kbuild.analysis.reach.mentions import Mentions
from kbuild.analysis.reach.program import Program
from kbuild.analysis.reach.scope import Scope
from kbuild.analysis.reach.statements import Form
from kbuild.analysis.reach.typeset import Bindings
from kbuild.analysis.settings import Settings

_MOST_VARIANTS = 32
_WITNESSES_PER_VARIANT = 3
_MOST_RELEVANT = 1500
_MOST_MENTIONS = 1000
SMALL_UNIT = 100_000
_NOT_EXPORTED = {"static", "inline", "__inline__", "__forceinline__", "constexpr"}
# CCCL's macros, which may stand for `__device__`, are not expanded.
_FOR_THE_DEVICE = re.compile(r"__device__|constexpr$|_*(?:CCCL|CUB|THRUST|LIBCUDACXX)_")
_APPLIED = re.compile(r"(?<![\w$.>:])[A-Za-z_$][\w$]*(?=\s*(?:<[^;(){}]*>\s*)?[({;])")
TOO_LARGE = "the unit is too large to follow"


class Visit(NamedTuple):
    function: Definition
    bindings: Bindings
    emitted: bool  # False where it is only instantiated, as from host code
    path: Path = OPEN
    chain: tuple[str, ...] = ()
    call: tuple[Scope, int, Visit] | None = None  # the place that led here, and the visit that it is in


# Called for each way in which a place may be reached. It returns True once it needs to hear of no more.
Listener = Callable[[int, Scope, Visit], bool]


class Walk:
    def __init__(
        self,
        program: Program,
        settings: Settings,
        doubt_at: Callable[[int], str],
        hidden: Container[str],
        *,
        for_emission: bool,
    ) -> None:
        """Without `for_emission`, the question is only which templates are instantiated."""
        self._program = program
        self._settings = settings
        self._doubt_at = doubt_at
        self._hidden = hidden
        self._for_emission = for_emission
        self._flow = Flow(program)
        self._mentions = Mentions(program, self._is_root, hidden)
        self._relevant: set[Definition] = set()
        self._names: dict[Definition, set[str]] = defaultdict(set)  # the relevant names that each function mentions
        self._roots: list[Visit] = []
        self._follows_objects = False

    def _is_exported(self, function: Definition) -> bool:
        is_hidden = function.record or function.is_anonymous or self._program.specifiers(function) & _NOT_EXPORTED
        return self._settings.keeps_visible_functions and not is_hidden and self._may_run_on_device(function)

    def _may_run_on_device(self, function: Definition) -> bool:
        return any(map(_FOR_THE_DEVICE.match, self._program.specifiers(function)))

    def _is_root(self, function: Definition) -> bool:
        if function.is_generic:
            return False
        if not self._for_emission or function.is_kernel or "__device__" not in self._program.specifiers(function):
            return True
        return self._is_exported(function) or self._program.text.find("<<<", function.body, function.end) >= 0

    def path_to(self, scope: Scope, position: int, visit: Visit, *, emitted: bool) -> Path:
        """`emitted` asks whether the place is in the device code, and not just instantiated."""
        path = visit.path
        if emitted and not visit.emitted:
            if not self.is_in_device_lambda(scope.definition, position):
                return path._replace(is_closed=True)
            path = path.doubting("it is in a device lambda, which the host hands on")
        folding = Folding.FULL if self._settings.folds_constants else Folding.DEBUG
        try:
            path = path.then(self._flow.path(scope, position, folding if emitted else Folding.NONE))
        except RecursionError:
            path = path.doubting("its function nests too deeply to follow")
        return path.doubting(self._doubt_at(position))

    def is_in_device_lambda(self, function: Definition, position: int) -> bool:
        text = self._program.text
        if function.kind is not Kind.FUNCTION or text.find("__device__", function.body, position) < 0:
            return False
        around = self._program.statements.around(function, position)
        return any(one.form is Form.LAMBDA and "__device__" in text[slice(*one.header)] for one in around)

    def _root(self, function: Definition, doubt: str = "") -> None:
        path = OPEN.doubting(doubt or self._doubt_at(function.name_at))
        if function.is_kernel:
            self._roots.append(Visit(function, {}, True, path, (f"kernel {function}",)))
        elif doubt:
            self._roots.append(Visit(function, {}, self._may_run_on_device(function), path, (str(function),)))
        elif self._for_emission and self._is_exported(function):
            self._roots.append(Visit(function, {}, True, path, (f"exported {function}",)))
        else:
            self._roots.append(Visit(function, {}, False, path))

    def _collect(self, holders: Iterable[Definition]) -> bool:
        """Find the relevant functions and the roots among them. False if there are too many."""
        pending = [holder for holder in holders if self._mentions.may_be_used(holder)]
        by_name: dict[str, list[Definition]] = {}
        while pending:
            function = pending.pop()
            if function in self._relevant:
                continue
            self._relevant.add(function)
            if len(self._relevant) > _MOST_RELEVANT:
                return False
            if self._is_root(function):
                self._root(function)
                # Nothing more can come of who calls a kernel, or a host function, that is no template.
                if function.is_kernel or not self._for_emission or not self._may_run_on_device(function):
                    continue
            if function.name in self._hidden:
                self._root(function, "a branch of an `#if` that could not be evaluated names it")
            if function.is_implicit or "virtual" in self._program.specifiers(function):
                self._root(function, f"`{function}` may be called without being named")
                pending += self._for_objects()
            if len(self._program.outline.occurrences(function.name)) > _MOST_MENTIONS:
                self._root(function, f"`{function.name}` is too common a name to follow")
                continue
            if function.name not in by_name:
                by_name[function.name] = users = [
                    holder for holder, _ in self._mentions.holders(function.name) if self._mentions.may_be_used(holder)
                ]
                for user in users:
                    self._names[user].add(function.name)
                pending += [user for user in users if user.kind is Kind.FUNCTION]
            for user in by_name[function.name]:
                if user.kind is not Kind.FUNCTION:
                    self._mentioned_outside_code(function, user)
            if function.class_name and function.is_generic:
                self._instantiated_with_its_class(function)
        return True

    def _for_objects(self) -> list[Definition]:
        """A functor is called by whichever template it is handed to, so in a small unit every function is followed."""
        if self._follows_objects or len(self._program.text) > SMALL_UNIT:
            return []
        self._follows_objects = True
        functions = (one for one in self._program.outline.everything() if one.kind is Kind.FUNCTION)
        return [one for one in functions if self._mentions.may_be_used(one)]

    def _mentioned_outside_code(self, function: Definition, user: Definition) -> None:
        program, name = self._program, function.name
        positions = [at for at in syntax.occurrences(program.text, name, user.start, user.end) if at != user.name_at]
        is_table = user.kind is Kind.VARIABLE and "__device__" in user.specifiers and "static" not in user.specifiers
        if function.class_name and not user.record:
            # Outside classes, only a qualifier or an object can name a member.
            positions = [at for at in positions if calls.use_at(program.text, at, name).joint]
        is_unevaluated = user.specifiers & {"concept", "static_assert"}
        positions = [at for at in positions if not is_unevaluated and not self._flow.is_unevaluated(at)]
        if not any(self._may_mean(function, Scope(program, user, {}, at)) for at in positions):
            return
        if user.is_generic or not (user.kind is Kind.INSTANTIATION or is_table):
            self._root(function, f"`{name}` is named outside any function")
            return
        scope, use = Scope(program, user, {}, positions[0]), calls.use_at(program.text, positions[0], name)
        given = [scope.type(Parameter.parse(text).type) for text in use.arguments or ()]
        for callee in calls.choose(calls.in_view(use._replace(arguments=None), scope), use, scope, given):
            if callee.definition is function:
                path = OPEN.doubting(callee.doubt or self._doubt_at(positions[0]))
                if is_table and (use.arguments is not None or "const" in user.head):
                    path = path.doubting(f"`{name}` is named outside any function")
                chain = (f"kernel {function}",) if function.is_kernel else (f"exported {user.name or function}",)
                is_exported = self._settings.keeps_visible_functions and self._may_run_on_device(function)
                if is_exported and not is_table and not function.is_kernel:
                    path = path.doubting("an explicit instantiation may be exported")
                self._roots.append(
                    Visit(function, callee.bindings, function.is_kernel or is_table or is_exported, path, chain)
                )

    def _may_mean(self, function: Definition, scope: Scope) -> bool:
        use = calls.use_at(self._program.text, scope.position, function.name)
        return function in calls.in_view(use._replace(arguments=use.arguments and ["?"]), scope).definitions

    def _instantiated_with_its_class(self, function: Definition) -> None:
        """`template struct X<1>;` instantiates every member."""
        for user, position in self._mentions.holders(function.class_name):
            if user.kind is Kind.INSTANTIATION and re.match(r"(?:struct|class)\b", user.signature):
                scope = Scope(self._program, user, {}, position)
                instance = scope.instance(scope.type(user.signature))
                if instance is None or function.qualifier or self._settings.keeps_visible_functions:
                    self._root(function, f"`{function.class_name}` is instantiated explicitly")
                elif instance.record is function.record and not function.template:
                    self._roots.append(
                        Visit(function, instance.bindings, False, OPEN.doubting(self._doubt_at(position)))
                    )

    def explore(self, places: Iterable[int], listener: Listener, is_all_in_doubt: Callable[[], bool]) -> None:
        """Each place is in a function's body. `is_all_in_doubt` says that one more doubt would change no verdict."""
        wanted: dict[Definition, list[int]] = defaultdict(list)
        for place in places:
            if holder := self._program.outline.at(place):
                wanted[holder].append(place)
        is_whole = self._collect(wanted)
        sure = deque(visit for visit in self._roots if not visit.path.doubt)
        doubtful = deque(visit for visit in self._roots if visit.path.doubt)
        seen: dict[Definition, Counter[object]] = defaultdict(Counter)
        while (sure or doubtful) and any(wanted.values()) and self._program.steps_left > 0:
            if not sure and len(self._program.text) > SMALL_UNIT and is_all_in_doubt():
                is_whole = False
                break
            visit = (sure or doubtful).popleft()
            variants = seen[visit.function]
            if len(variants) >= _MOST_VARIANTS:
                visit = visit._replace(bindings={}, path=visit.path.doubting("it is used in too many ways to follow"))
            # Only constants can close a path, so visits that agree on those differ only in their witnesses.
            state = (
                frozenset(item for item in visit.bindings.items() if not isinstance(item[1], values.Term | None)),
                visit.emitted,
            )
            variants[state] += 1
            if variants[state] > (1 if visit.path.doubt or not visit.emitted else _WITNESSES_PER_VARIANT):
                continue
            scope = Scope(self._program, visit.function, visit.bindings, visit.function.body)
            if here := wanted.get(visit.function):
                here[:] = [place for place in here if not listener(place, scope.at(place), visit)]
            for following in self._following(visit, scope):
                (doubtful if following.path.doubt else sure).append(following)
        if not is_whole or self._program.steps_left <= 0:
            for holder, left in wanted.items():
                visit = Visit(holder, {}, True, OPEN.doubting(TOO_LARGE))
                for place in left if self._mentions.may_be_used(holder) else ():
                    listener(place, Scope(self._program, holder, {}, place), visit)

    def _following(self, visit: Visit, scope: Scope) -> Iterator[Visit]:
        function, text = visit.function, self._program.text
        for name in sorted(self._names.get(function, ())):
            for position in syntax.occurrences(text, name, function.start, function.end):
                if position != function.name_at and not self._is_dead(scope, position, visit):
                    use = calls.use_at(text, position, name)
                    yield from self._entered(calls.callees(use, scope.at(position)), use, position, scope, visit)
        for applied in _APPLIED.finditer(text, function.body, function.end) if self._follows_objects else ():
            use, found = self._of_object(applied, scope.at(applied.end()))
            yield from self._entered(found, use, applied.start(), scope, visit)

    def _is_dead(self, scope: Scope, position: int, visit: Visit) -> bool:
        """Looking a name up costs more than seeing that an `if constexpr` discards it."""
        return visit.function.is_generic and self.path_to(scope, position, visit, emitted=False).is_closed

    def _of_object(self, applied: re.Match[str], scope: Scope) -> tuple[Use, list[Callee]]:
        """The constructor or the `operator()` that a name before a bracket runs."""
        text, name = self._program.text, applied[0]
        use, local = calls.use_at(text, applied.start(), name), scope.local(name)
        is_declared = local is not None and local.position == applied.start()
        if is_declared or not scope.is_local_name(name) or scope.is_template_parameter(name):
            spelled = name if use.template_arguments is None else f"{name}<{use.template_arguments}>"
            if local and is_declared and re.search(r"[&*]|__shared__|static", local.type):
                return use, []
            instance = scope.instance(scope.type(local.type if local and is_declared else spelled))
            if text.startswith("{", use.end) and use.arguments is None:
                use = use._replace(arguments=syntax.split_arguments(text[use.end + 1 : syntax.closing(text, use.end)]))
            member = instance.record.name if instance else ""
            use = use._replace(arguments=use.arguments or ([] if is_declared or use.arguments == [] else None))
        else:
            instance, member = scope.instance(scope.type_of(name)), "operator ()"
        if instance is None or use.arguments is None:
            return use, []
        use = Use(member, ".", "", None, use.arguments)
        found = scope.members(instance, member)
        return use, calls.choose(found, use, scope) if found.definitions else []

    def _entered(self, found: list[Callee], use: Use, position: int, scope: Scope, visit: Visit) -> Iterator[Visit]:
        path_to = functools.cache(lambda emitted: self.path_to(scope, position, visit, emitted=emitted))
        for callee in found:
            function = callee.definition
            if function not in self._relevant:
                continue
            is_named_only = use.arguments is None or position < visit.function.body
            emitted = self._for_emission and not function.is_kernel and self._may_run_on_device(function)
            if emitted and is_named_only:
                path = path_to(False).doubting(f"`{function.name}` is handed on, and not called")
            elif emitted and not path_to(True).is_closed:
                path = path_to(True)
            elif function.is_generic:
                emitted, path = False, path_to(False)
            else:
                continue
            if path.is_closed:
                continue
            path = path.doubting(callee.doubt or self._doubt_at(function.name_at))
            bindings = callee.bindings
            if function.is_kernel:
                yield Visit(function, bindings, True, Path(doubt=path.doubt), (f"kernel {function}",))
                continue
            if emitted and use.arguments is not None:
                bindings = calls.with_arguments(
                    callee, use.arguments, scope.at(position), numbers_only=bool(path.doubt)
                )
            path = path if emitted else Path(doubt=path.doubt)
            yield Visit(function, bindings, emitted, path, (*visit.chain, str(function)), (scope, position, visit))
