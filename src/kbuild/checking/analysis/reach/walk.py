"""Finds which places in a unit the compiler gets to, and by what chain of calls.

It follows the relevant functions forwards from the kernels, binding template and constant arguments on the way. A
mention that it cannot resolve leads, with a doubt, to every function of that name, so a place that it never comes to
is one that nothing reaches.
"""

from __future__ import annotations

import functools
import re
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Container, Iterable, Iterator

from kbuild.checking.analysis import syntax
from kbuild.checking.analysis.reach import calls, values
from kbuild.checking.analysis.reach.calls import Callee, Use
from kbuild.checking.analysis.reach.definitions import Definition, Kind
from kbuild.checking.analysis.reach.flow import OPEN, Flow, Folding, Path
from kbuild.checking.analysis.reach.program import Program
from kbuild.checking.analysis.reach.relevance import SMALL_UNIT, Relevance, Visit
from kbuild.checking.analysis.reach.scope import Scope, scope_at
from kbuild.checking.analysis.settings import Settings

_MOST_VARIANTS = 32
_LAST_STEPS = 4000
_WITNESSES_PER_VARIANT = 3
_APPLIED = re.compile(r"(?<![\w$.>:])[A-Za-z_$][\w$]*(?=\s*(?:<[^;(){}]*>\s*)?[({;])")
TOO_LARGE = "the unit is too large to follow"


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
        self._for_emission = for_emission
        self._flow = Flow(program)
        self._relevance = Relevance(program, self._flow, settings, doubt_at, hidden, for_emission=for_emission)

    def path_to(self, scope: Scope, position: int, visit: Visit, *, emitted: bool) -> Path:
        """`emitted` asks whether the place is in the device code, and not just instantiated."""
        path = visit.path
        if emitted and not visit.emitted:
            function, statements = scope.definition, self._program.statements
            if function.kind is not Kind.FUNCTION or not statements.is_in_device_lambda(function, position):
                return path._replace(is_closed=True)
            path = path.doubting("it is in a device lambda, which the host hands on")
        folding = Folding.FULL if self._settings.folds_constants else Folding.DEBUG
        try:
            path = path.then(self._flow.path(scope, position, folding if emitted else Folding.NONE))
        except RecursionError:
            path = path.doubting("its function nests too deeply to follow")
        return path.doubting(self._doubt_at(position))

    def explore(self, places: Iterable[int], listener: Listener, is_all_in_doubt: Callable[[], bool]) -> None:
        """Each place is in a function's body. `is_all_in_doubt` says that one more doubt would change no verdict."""
        wanted: dict[Definition, list[int]] = defaultdict(list)
        for place in places:
            if holder := self._program.outline.at(place):
                wanted[holder].append(place)
        is_whole = self._relevance.collect(wanted)
        sure = deque(visit for visit in self._relevance.roots if not visit.path.doubt)
        doubtful = deque(visit for visit in self._relevance.roots if visit.path.doubt)
        seen: dict[Definition, Counter[object]] = defaultdict(Counter)
        while (sure or doubtful) and wanted and self._program.steps_left > 0:
            if len(self._program.text) > SMALL_UNIT and is_all_in_doubt():
                # Only a witness could change the verdict now, and one that is not near is seldom found.
                self._program.steps_left = min(self._program.steps_left, _LAST_STEPS if sure else 0)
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
                if not here:
                    del wanted[visit.function]
            for following in self._following(visit, scope):
                (doubtful if following.path.doubt else sure).append(following)
        if not is_whole or self._program.steps_left <= 0:
            for holder, left in wanted.items():
                visit = Visit(holder, {}, True, OPEN.doubting(TOO_LARGE))
                if self._relevance.mentions.may_be_used(holder):
                    for place in left:
                        listener(place, Scope(self._program, holder, {}, place), visit)

    def last_steps_to(self, place: int) -> Iterator[tuple[Scope, Visit]]:
        """The visits of a place from the functions that name its own, whatever the arguments of those."""
        holder = scope_at(self._program, place).definition
        callers = self._relevance.callers_of(holder)
        visits = [visit for visit in self._relevance.roots if visit.function is holder]
        for caller in callers:
            visit = Visit(caller, {}, False)
            visits += self._following(visit, Scope(self._program, caller, {}, caller.body))
        for visit in {tuple(visit.bindings.items()): visit for visit in visits}.values():
            yield Scope(self._program, visit.function, visit.bindings, place), visit

    def _following(self, visit: Visit, scope: Scope) -> Iterator[Visit]:
        function, text = visit.function, self._program.text
        for position, name in sorted(self._relevance.uses.get(function, {}).items()):
            if not self._is_dead(scope, position, visit):
                use = calls.use_at(text, position, name)
                yield from self._entered(calls.callees(use, scope.at(position)), use, position, scope, visit)
        if self._relevance.follows_objects:
            for applied in _APPLIED.finditer(text, function.body, function.end):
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
            if function not in self._relevance.functions:
                continue
            is_named_only = use.arguments is None or position < visit.function.body
            emitted = self._for_emission and not function.is_kernel and self._relevance.may_run_on_device(function)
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
