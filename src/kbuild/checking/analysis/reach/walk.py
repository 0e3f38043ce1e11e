"""Finds which positions in a unit the compiler gets to, and by what chain of calls.

The walk follows the relevant functions forwards from the kernels, and binds template and constant arguments on the
way. A name that cannot be resolved leads, with a doubt, to every function of that name. So if the walk never arrives
at a position, nothing reaches that position.
"""

from __future__ import annotations

import functools
import re
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Container, Iterable, Iterator

from kbuild.checking.analysis import syntax
from kbuild.checking.analysis.reach import calls, values
from kbuild.checking.analysis.reach.calls import Callee, Use
from kbuild.checking.analysis.reach.definitions import Definition, DefinitionKind
from kbuild.checking.analysis.reach.flow import OPEN, Flow, Folding, Path
from kbuild.checking.analysis.reach.program import Program
from kbuild.checking.analysis.reach.relevance import SMALL_UNIT, Relevance, Visit
from kbuild.checking.analysis.reach.scope import Scope, scope_at
from kbuild.checking.analysis.settings import Settings

_MOST_VARIANTS = 32
_STEPS_ONCE_ALL_IS_IN_DOUBT = 4000
_WITNESSES_PER_VARIANT = 3
# Matches a name that may declare, construct or call an object.
_OBJECT_USE = re.compile(r"(?<![\w$.>:])[A-Za-z_$][\w$]*(?=\s*(?:<[^;(){}]*>\s*)?[({;])")
_RUNS_NO_CONSTRUCTOR = re.compile(r"[&*]|__shared__|static")
_TOO_LARGE = "the unit is too large to follow"


# Is called for each way in which a position may be reached. It returns True once it needs no more for that position.
Listener = Callable[[int, Scope, Visit], bool]


class Walk:
    """Follows the calls of one unit, from the roots to the positions in question."""

    def __init__(
        self,
        program: Program,
        settings: Settings,
        doubt_at: Callable[[int], str],
        skipped_words: Container[str],
        *,
        for_emission: bool,
    ) -> None:
        """Prepares a walk. Without `for_emission`, it finds only which templates are instantiated.

        `doubt_at` returns the reason why the text at a position may not be live, or "". `skipped_words` are the words
        in `#if` branches that were skipped but may be live.
        """
        self._program = program
        self._settings = settings
        self._doubt_at = doubt_at
        self._for_emission = for_emission
        self._flow = Flow(program)
        self._relevance = Relevance(program, self._flow, settings, doubt_at, skipped_words, for_emission=for_emission)

    def path_to(self, scope: Scope, position: int, visit: Visit, *, emitted: bool) -> Path:
        """Returns the path from the visit's root to a position in the visit's function.

        With `emitted`, the position must be in the device code. Without it, being instantiated is enough.
        """
        path = visit.path
        if emitted and not visit.emitted:
            function = scope.definition
            statements = self._program.statements
            if function.kind is not DefinitionKind.FUNCTION or not statements.is_in_device_lambda(function, position):
                return path._replace(is_closed=True)
            path = path.with_doubt("it is in a device lambda, which the host hands on")
        folding = Folding.FULL if self._settings.folds_constants else Folding.DEBUG
        try:
            path = path.then(self._flow.path(scope, position, folding if emitted else Folding.NONE))
        except RecursionError:
            path = path.with_doubt("its function nests too deeply to follow")
        return path.with_doubt(self._doubt_at(position))

    def explore(self, places: Iterable[int], listener: Listener, is_all_in_doubt: Callable[[], bool]) -> None:
        """Calls the listener for each way of reaching each place, taking the ways without a doubt first.

        Each place is a position in a function's body. `is_all_in_doubt` tells whether one more doubt would change
        no verdict.
        """
        program = self._program
        open_places: dict[Definition, list[int]] = defaultdict(list)
        for place in places:
            if function := program.outline.at(place):
                open_places[function].append(place)
        has_all_callers = self._relevance.collect(open_places)
        certain_visits = deque(visit for visit in self._relevance.roots if not visit.path.doubt)
        doubtful_visits = deque(visit for visit in self._relevance.roots if visit.path.doubt)
        visit_counts: dict[Definition, Counter[object]] = defaultdict(Counter)
        while open_places and program.steps_left > 0:
            queue = certain_visits or doubtful_visits
            if not queue:
                break
            if len(program.text) > SMALL_UNIT and is_all_in_doubt():
                # Only a witness could still change the verdict, and one that is not near is seldom found.
                program.steps_left = min(program.steps_left, _STEPS_ONCE_ALL_IS_IN_DOUBT if certain_visits else 0)
            visit = queue.popleft()
            counts = visit_counts[visit.function]
            if len(counts) >= _MOST_VARIANTS:
                visit = visit._replace(bindings={}, path=visit.path.with_doubt("it is used in too many ways to follow"))
            variant = _variant_of(visit)
            counts[variant] += 1
            may_give_witness = visit.emitted and not visit.path.doubt
            if counts[variant] > (_WITNESSES_PER_VARIANT if may_give_witness else 1):
                continue
            scope = Scope(program, visit.function, visit.bindings, visit.function.body)
            if remaining := open_places.get(visit.function):
                remaining[:] = [place for place in remaining if not listener(place, scope.at(place), visit)]
                if not remaining:
                    del open_places[visit.function]
            for next_visit in self._next_visits(visit, scope):
                if next_visit.path.doubt:
                    doubtful_visits.append(next_visit)
                else:
                    certain_visits.append(next_visit)
        if not has_all_callers or program.steps_left <= 0:
            self._report_unexplored(open_places, listener)

    def _report_unexplored(self, open_places: dict[Definition, list[int]], listener: Listener) -> None:
        """Reports, with a doubt, the places that an unfinished walk might still have reached."""
        for function, places in open_places.items():
            if self._relevance.mentions.may_be_used(function):
                visit = Visit(function, {}, emitted=True, path=OPEN.with_doubt(_TOO_LARGE))
                for place in places:
                    listener(place, Scope(self._program, function, {}, place), visit)

    def visits_from_direct_callers(self, place: int) -> Iterator[tuple[Scope, Visit]]:
        """Yields the visits to a place from the direct callers of its function, with their own arguments unknown."""
        function = scope_at(self._program, place).definition
        callers = self._relevance.collect_direct_callers(function)
        visits = [visit for visit in self._relevance.roots if visit.function is function]
        for caller in callers:
            caller_visit = Visit(caller, {}, emitted=False)
            visits += self._next_visits(caller_visit, Scope(self._program, caller, {}, caller.body))
        visits_by_bindings = {tuple(visit.bindings.items()): visit for visit in visits}
        for visit in visits_by_bindings.values():
            yield Scope(self._program, visit.function, visit.bindings, place), visit

    def _next_visits(self, visit: Visit, scope: Scope) -> Iterator[Visit]:
        """Yields a visit for each relevant function that the visited function may call or name."""
        function = visit.function
        text = self._program.text
        for position, name in sorted(self._relevance.uses.get(function, {}).items()):
            if not self._is_discarded(scope, position, visit):
                use = calls.use_at(text, position, name)
                yield from self._visits_to(calls.callees(use, scope.at(position)), use, position, scope, visit)
        if self._relevance.follows_objects:
            for match in _OBJECT_USE.finditer(text, function.body, function.end):
                use, callees = self._implicit_callees(match, scope.at(match.end()))
                yield from self._visits_to(callees, use, match.start(), scope, visit)

    def _is_discarded(self, scope: Scope, position: int, visit: Visit) -> bool:
        """Tells whether an `if constexpr` discards the position. This costs less than looking up the name there."""
        return visit.function.is_generic and self.path_to(scope, position, visit, emitted=False).is_closed

    def _implicit_callees(self, match: re.Match[str], scope: Scope) -> tuple[Use, list[Callee]]:
        """Returns the call that a match of `_OBJECT_USE` makes, and the constructors or `operator()`s it may run."""
        text = self._program.text
        name = match[0]
        use = calls.use_at(text, match.start(), name)
        local = scope.local(name)
        declaration = local if local and local.position == match.start() else None
        arguments = use.arguments
        if declaration or not scope.is_local_name(name) or scope.is_template_parameter(name):
            if declaration:
                if _RUNS_NO_CONSTRUCTOR.search(declaration.type):
                    return use, []
                type_text = declaration.type
            else:
                type_text = name if use.template_arguments is None else f"{name}<{use.template_arguments}>"
            instance = scope.instance(scope.type(type_text))
            member_name = instance.record.name if instance else ""
            if arguments is None and text.startswith("{", use.end):
                arguments = syntax.split_arguments(text[use.end + 1 : syntax.closing(text, use.end)])
            if not arguments:
                arguments = [] if declaration else None
        else:
            instance = scope.instance(scope.type_of(name))
            member_name = "operator ()"
        if instance is None or arguments is None:
            return use, []
        call = Use(member_name, joint=".", arguments=arguments)
        lookup = scope.members(instance, member_name)
        callees = calls.resolve_overloads(lookup, call, scope) if lookup.definitions else []
        return call, callees

    def _visits_to(self, callees: list[Callee], use: Use, position: int, scope: Scope, visit: Visit) -> Iterator[Visit]:
        """Yields a visit for each relevant callee that the use at this position may emit or instantiate."""
        path_to_use = functools.cache(lambda emitted: self.path_to(scope, position, visit, emitted=emitted))
        is_only_named = use.arguments is None or position < visit.function.body
        for callee in callees:
            function = callee.definition
            if function not in self._relevance.functions:
                continue
            emitted = self._for_emission and not function.is_kernel and self._relevance.may_run_on_device(function)
            if emitted and is_only_named:
                path = path_to_use(emitted=False).with_doubt(f"`{function.name}` is handed on, and not called")
            elif emitted and not path_to_use(emitted=True).is_closed:
                path = path_to_use(emitted=True)
            elif function.is_generic:
                emitted = False
                path = path_to_use(emitted=False)
            else:
                continue
            if path.is_closed:
                continue
            path = path.with_doubt(callee.doubt or self._doubt_at(function.name_at))
            bindings = callee.bindings
            if function.is_kernel:
                # A kernel that is instantiated is emitted, whatever the run-time conditions of its launch.
                yield Visit(
                    function, bindings, emitted=True, path=Path(doubt=path.doubt), chain=(f"kernel {function}",)
                )
                continue
            if not emitted:
                path = Path(doubt=path.doubt)
            elif use.arguments is not None:
                call_scope = scope.at(position)
                bindings = calls.bind_arguments(callee, use.arguments, call_scope, numbers_only=bool(path.doubt))
            yield Visit(function, bindings, emitted, path, (*visit.chain, str(function)), (scope, position, visit))


def _variant_of(visit: Visit) -> object:
    """Returns a key that is equal for visits of a function that differ only in their run-time values.

    Only constants and types can close a path, so such visits differ only in their witnesses.
    """
    known_bindings = frozenset(
        (name, binding) for name, binding in visit.bindings.items() if not isinstance(binding, values.Term | None)
    )
    return known_bindings, visit.emitted
