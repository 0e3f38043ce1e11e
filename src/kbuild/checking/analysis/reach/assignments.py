"""The value of a local variable or a parameter at one place, from what the function does to it before that."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Hashable
from typing import NamedTuple

from kbuild.checking.analysis import syntax
from kbuild.checking.analysis.reach import values, variables
from kbuild.checking.analysis.reach.definitions import Definition, Kind
from kbuild.checking.analysis.reach.scope import Scope
from kbuild.checking.analysis.reach.statements import LOOPS, Construct, Statement
from kbuild.checking.analysis.reach.values import POINTER, Constant, Value
from kbuild.checking.analysis.reach.variables import Change, Effect, Local
from kbuild.project.sources.text import words

# A key among the bindings that tells one evaluated call from another.
CALL = "()"
# Another, for the loop whose condition is being evaluated for the first time.
_ENTERING = "for"
_MOST_TRIPS = 16
_BOUND = re.compile(r"[^<>=!&|?]*[<>]=?[^<>=!&|?]*")
_BARRIER = re.compile(r"__sync(?:threads|warp)|asm\s+volatile")
_NUMBERED = re.compile(r"\[\d+\]")
_STEP = re.compile(r"\s*(?:(\+\+|--)\s*@|@\s*(\+\+|--)|@\s*([-+])=([^,]*))\s*")


class _Values(dict[Hashable, Value]):
    """Of each variable at a place, under some bindings."""


class _Variable(NamedTuple):
    name: str
    local: Local | None
    kind: str | None


def is_stored_to(name: str, scope: Scope) -> bool:
    """May the compiler know what is behind this name, from a store before this place?"""
    changes = scope.program.variables.changes(scope.definition, name, scope.local(name))
    stores = [
        change.position for change in changes if change.effect is Effect.STORES and change.position < scope.position
    ]
    return bool(stores) and not _BARRIER.search(scope.program.text, stores[-1], scope.position)


def element_of(name: str, local: Local, part: str, kind: str, scope: Scope) -> Value:
    """`name[1]` of a local array that is only ever used with numbers for subscripts."""
    text = scope.program.text
    if _is_out_of_sight(local.type):
        return None
    uses = (
        use for use in scope.program.variables.uses(scope.definition, name) if local.position < use < scope.position
    )
    if not all(_NUMBERED.match(text, use + len(name)) for use in uses):
        return None
    changes = [one for one in scope.program.variables.changes(scope.definition, name, local) if one.part in (part, "")]
    if not changes or changes[0].position > scope.position or any(one.symbol or not one.part for one in changes):
        return None
    assignments = [one._replace(effect=Effect.ASSIGNS) for one in changes]
    return _of_variable(_Variable(name, local, kind), assignments, scope)


def is_written_anywhere(variable: Definition, scope: Scope) -> bool:
    program = scope.program
    holders = {program.outline.at(position) for position in program.outline.occurrences(variable.name)}
    functions = (
        one for one in holders if one and one.kind is Kind.FUNCTION and one.specifiers & {"__device__", "__global__"}
    )
    return any(program.variables.changes(function, variable.name, None) for function in functions)


def _initial(name: str, local: Local | None, kind: str | None, scope: Scope) -> Value:
    if local is None:
        return (
            values.free((scope.definition, name), kind) if scope.definition.is_kernel and kind else _bound(name, scope)
        )
    if _is_shared_array(local.type):
        return values.free("shared memory", POINTER, range(1024, 1025))
    if local.initialiser is None or "[" in local.type:
        return None
    value = scope.at(local.position).value(local.initialiser)
    return value if "auto" in local.type else values.converted(value, kind)


def _bound(name: str, scope: Scope) -> Value:
    bound = scope.bindings.get(name)
    return bound if isinstance(bound, Constant | values.Term) else None


def _trips(loop: Statement, scope: Scope) -> Value:
    key = (scope.definition, loop.start, scope.bindings.get(CALL))
    return values.free(key, "int", range(_MOST_TRIPS), is_counter=True)


def _counter(name: str, first: Value, loop: Statement, changes: list[Change], scope: Scope) -> Value:
    """A counter that only its `for` changes may have any of its first few values; its condition is among the path's."""
    text = scope.program.text
    parts = text[slice(*loop.header)].split(";")
    step = _STEP.fullmatch(parts[-1].replace(name, "@"))
    is_plain = (
        len(parts) == 3
        and len(changes) == 1
        and _BOUND.fullmatch(parts[1])
        and syntax.NAME.findall(parts[1]).count(name) == 1
    )
    ways_out = (
        at for word in ("break", "return", "goto") for at in scope.program.variables.uses(scope.definition, word)
    )
    if not step or not is_plain or "@" in (step[4] or "") or any(loop.start < at < loop.end for at in ways_out):
        return values.on_some_run(first)
    is_rising = (step[1] or step[2] or step[3])[0] == "+"
    size = scope.at(loop.header[1]).value(step[4]) if step[4] else Constant(1)
    runs_away = ("<" in parts[1]) != (is_rising == parts[1].lstrip().startswith(name))
    if first is None or not isinstance(size, Constant) or size.number <= 0 or runs_away:
        return values.on_some_run(first)
    trips = _trips(loop, scope)
    return values.converted(
        values.binary("+" if is_rising else "-", first, values.binary("*", trips, size)), first.kind
    )


def _assigned(variable: _Variable, change: Change, innermost: Statement, scope: Scope) -> Value:
    program, there = scope.program, scope.at(change.position)
    if change.effect is Effect.ASM_OUTPUT and variable.kind:
        return values.free((scope.definition, change.position, scope.bindings.get(CALL)), variable.kind, is_index=True)
    start = max(program.statements.start_of(change.position), innermost.start + (innermost.form is Construct.BLOCK))
    end = program.statements.end_of(change.position)
    is_alone = program.text[start : change.position].strip() in ("", "++", "--")
    if change.effect is not Effect.ASSIGNS or not is_alone or scope.position < end:
        return None
    result = there.value(change.expression)
    if change.symbol:
        result = values.binary(change.symbol, value_of(variable.name, variable.local, there), result)
    return values.converted(result, variable.kind)


def _after(variable: _Variable, change: Change, around_use: list[Statement], scope: Scope) -> Value:
    """The value that the change leaves, or the one before it if its branch was not taken."""
    program = scope.program
    around = program.statements.around(scope.definition, change.position)
    result = _assigned(variable, change, around[-1], scope)
    for statement, inner in reversed(list(itertools.pairwise(around))):
        if inner in around_use:
            break
        if (
            statement.form in (Construct.IF, Construct.CONSTEXPR, Construct.FOR, Construct.WHILE)
            and statement not in around_use
        ):
            condition = condition_of(statement, scope)
            if statement.form is Construct.WHILE or (
                statement.form is Construct.FOR and not _is_gathered(result, change)
            ):
                result = None  # known only on a run that makes no trip
            is_first = inner is statement.branches[0]
            # The first branch may have assigned to it as well.
            there = scope.at(statement.start if is_first else statement.branches[0].end - 1)
            other = value_of(variable.name, variable.local, there)
            result = values.chosen(condition, result, other) if is_first else values.chosen(condition, other, result)
        elif statement.form is not Construct.BLOCK or inner.form in (Construct.LAMBDA, Construct.BRACES):
            return None
    return result


def _is_gathered(result: Value, change: Change) -> bool:
    """A loop that takes in run-time values can end with what one trip gives."""
    is_run_time = isinstance(result, values.Term) and any(not one.is_counter for one in result.inputs)
    return is_run_time and change.symbol in ("", "+")


def condition_of(statement: Statement, scope: Scope) -> Value:
    start, end = statement.header
    parts = scope.program.text[start:end].split(";")
    if statement.form is not Construct.FOR:
        return scope.at(end).value(parts[-1])
    if len(parts) != 3 or not parts[1].strip():
        return values.TRUE if len(parts) == 3 else None
    scope = scope.at(start + len(parts[0]) + 1)
    first = scope._replace(bindings={**scope.bindings, _ENTERING: Constant(statement.start)}).value(parts[1])
    return first if isinstance(first, Constant) and not first.number else scope.value(parts[1])


def _of_variable(variable: _Variable, changes: list[Change], scope: Scope) -> Value:
    """A variable that changes. The run that we follow is in the first trip of each loop that changes it."""
    name, local, kind = variable
    program, declared_at = scope.program, local.position if local else 0
    around = program.statements.around(scope.definition, scope.position)
    if any(one.form is Construct.LAMBDA and one.start > declared_at for one in around):
        return None
    # A loop's step comes after its body.
    steps = [range(program.text.rfind(";", *one.header), one.header[1]) for one in around if one.form is Construct.FOR]
    before = [
        one for one in changes if one.position < scope.position and not any(one.position in step for step in steps)
    ]
    if any(one.effect in (Effect.ESCAPES, Effect.STORES) for one in before) or program.variables.uses(
        scope.definition, "goto"
    ):
        return None
    if before and any(one.form is Construct.SWITCH and one.start < before[-1].position for one in around):
        return None
    if before:
        value = values.on_some_run(_after(variable, before[-1], around, scope))
    elif local and local.statement and variables.is_loop_counter(local):
        value = _initial(name, local, kind, scope)
        if scope.bindings.get(_ENTERING) == Constant(local.statement.start):
            return value
        value = _counter(name, value, local.statement, changes, scope)
    else:
        value = _initial(name, local, kind, scope)
    for loop in around:
        if (
            loop.form in LOOPS
            and loop.start > declared_at
            and any(loop.start < one.position < loop.end for one in changes)
        ):
            value = values.chosen(values.binary("==", _trips(loop, scope), Constant(0)), value, None)
    return value


def value_of(name: str, local: Local | None, scope: Scope) -> Value:
    """Evaluates this local or, without one, the parameter."""
    parameter = None if local else scope.parameter(name)
    spelled = local.type if local else parameter.type if parameter else ""
    if not spelled or _is_out_of_sight(spelled) or (local and "&" in spelled) or scope.is_spent():
        return None
    changes = [] if _is_constant(spelled) else scope.program.variables.changes(scope.definition, name, local)
    if "*" in spelled or _is_shared_array(spelled):
        changes = [change for change in changes if change.effect is not Effect.STORES]
    # Only the counter of the loop that is being entered has another value then.
    is_entering = local and local.statement and scope.bindings.get(_ENTERING) == Constant(local.statement.start)
    if _ENTERING in scope.bindings and not is_entering:
        scope = scope._replace(bindings={key: bound for key, bound in scope.bindings.items() if key != _ENTERING})
    key = (
        scope.definition,
        name,
        local and local.position,
        bool(changes) and scope.position,
        *scope.bindings.items(),
    )
    known = scope.program.memo.part(_Values)
    if key not in known:
        kind = scope.type_of(name)
        variable = _Variable(name, local, kind.kind if kind else None)
        known[key] = values.shared(_of_variable(variable, changes, scope) if changes else _initial(*variable, scope))
    return known[key]


@functools.lru_cache(maxsize=1024)
def _is_constant(spelled: str) -> bool:
    return "constexpr" in spelled or "const" in words(spelled.rpartition("*")[2])


@functools.lru_cache(maxsize=1024)
def _is_out_of_sight(spelled: str) -> bool:
    """May other threads, or earlier calls, have changed it?"""
    is_lasting = not {"static", "__shared__"}.isdisjoint(words(spelled)) and "extern" not in spelled
    return "volatile" in words(spelled.rpartition("*")[2]) or (is_lasting and not _is_constant(spelled))


def _is_shared_array(spelled: str) -> bool:
    return "__shared__" in spelled and "extern" in spelled
