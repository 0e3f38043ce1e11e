"""The value of a local variable or a parameter at one place, from what the function does to it before that."""

from __future__ import annotations

import re

from kbuild.analysis.reach import syntax, values, variables
from kbuild.analysis.reach.definitions import Definition, Kind
from kbuild.analysis.reach.scope import Scope
from kbuild.analysis.reach.statements import LOOPS, Form, Statement
from kbuild.analysis.reach.values import POINTER, Constant, Value
from kbuild.analysis.reach.variables import Change, Effect, Local
from kbuild.analysis.source import words

# A key among the bindings that tells one evaluated call from another.
CALL = "()"
# Another, for the loop whose condition is being evaluated for the first time.
ENTERING = "for"
_MOST_TRIPS = 16
_BOUND = re.compile(r"[^<>=!&|?]*[<>]=?[^<>=!&|?]*")
_WAY_OUT = re.compile(r"\b(?:break|return|goto)\b")


def is_stored_to(name: str, scope: Scope) -> bool:
    """May the compiler know what is behind this name, from a store before this place?"""
    changes = scope.program.variables.changes(scope.definition, name, scope.local(name))
    return any(change.effect is Effect.STORES and change.position < scope.position for change in changes)


def is_written_anywhere(variable: Definition, scope: Scope) -> bool:
    program = scope.program
    holders = {program.outline.at(position) for position in program.outline.occurrences(variable.name)}
    functions = (one for one in holders if one and one.kind is Kind.FUNCTION and one.specifiers & {"__device__", "__global__"})
    return any(program.variables.changes(function, variable.name, None) for function in functions)


def _initial(name: str, local: Local | None, kind: str | None, scope: Scope) -> Value:
    if local is None:
        return values.free((scope.definition, name), kind) if scope.definition.is_kernel and kind else _bound(name, scope)
    if "extern" in local.type and "__shared__" in local.type:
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
    step = re.fullmatch(rf"\s*(?:(\+\+|--)\s*{name}|{name}\s*(\+\+|--)|{name}\s*([-+])=([^,]*))\s*", parts[-1])
    is_plain = len(parts) == 3 and len(changes) == 1 and _BOUND.fullmatch(parts[1]) and len(re.findall(rf"\b{name}\b", parts[1])) == 1
    if not step or not is_plain or _WAY_OUT.search(text, loop.header[1], loop.end) or scope.position < loop.header[0]:
        return values.on_some_run(first)
    is_rising = (step[1] or step[2] or step[3])[0] == "+"
    size = scope.at(loop.header[1]).value(step[4]) if step[4] else Constant(1)
    runs_away = ("<" in parts[1]) != (is_rising == parts[1].lstrip().startswith(name))
    if first is None or not isinstance(size, Constant) or size.number <= 0 or runs_away:
        return values.on_some_run(first)
    trips = _trips(loop, scope)
    return values.converted(values.binary("+" if is_rising else "-", first, values.binary("*", trips, size)), first.kind)


def _after(name: str, local: Local | None, kind: str | None, change: Change, scope: Scope) -> Value:
    """The value that the change leaves, or the one before it if its branch was not taken."""
    program, there = scope.program, scope.at(change.position)
    around_use = list(program.statements.around(scope.definition, scope.position))
    around = list(program.statements.around(scope.definition, change.position))
    statement_start = program.statements.start_of(change.position)
    end = program.statements.end_of(change.position)
    if change.effect is Effect.ASM_OUTPUT and kind:
        result: Value = values.free((scope.definition, change.position, scope.bindings.get(CALL)), kind)
    else:
        start = max(statement_start, around[-1].start + (around[-1].form is Form.BLOCK))
        is_alone = program.text[start : change.position].strip() in ("", "++", "--") and "," not in syntax.flattened(program.text[change.position : end])
        if change.effect is not Effect.ASSIGNS or not is_alone or scope.position < end:
            return None
        result = there.value(change.expression)
        result = values.binary(change.symbol, value_of(name, local, there), result) if change.symbol else result
        result = values.converted(result, kind)
    for statement, inner in reversed(list(zip(around, around[1:], strict=False))):
        if inner in around_use:
            break
        if statement.form in (Form.IF, Form.CONSTEXPR) and statement not in around_use:
            condition = scope.at(statement.header[1]).value(program.text[slice(*statement.header)])
            is_first = inner is statement.branches[0]
            # The first branch may have assigned to it as well.
            other = value_of(name, local, scope.at(statement.start if is_first else statement.branches[0].end))
            result = values.chosen(condition, result, other) if is_first else values.chosen(condition, other, result)
        elif statement.form is not Form.BLOCK or inner.form in (Form.LAMBDA, Form.BRACES):
            return None
    return result


def _reaching(name: str, local: Local | None, kind: str | None, before: list[Change], around: list[Statement], scope: Scope) -> Value:
    if not before:
        return _initial(name, local, kind, scope)
    if any(one.form is Form.SWITCH and one.start < before[-1].position for one in around):
        return None
    return values.on_some_run(_after(name, local, kind, before[-1], scope))


def value_of(name: str, local: Local | None, scope: Scope) -> Value:
    """Of this local or, without one, of the parameter."""
    parameter = scope.parameter(name)
    spelled = local.type if local else parameter.type if parameter else ""
    if not spelled or scope.is_spent():
        return None
    qualifiers = words(spelled.rpartition("*")[2])
    if "volatile" in qualifiers or ("static" in words(spelled) and not qualifiers & {"const", "constexpr"}) or (local and "&" in spelled):
        return None
    known = scope.type_of(name)
    kind = known.kind if known else None
    changes = [] if qualifiers & {"const", "constexpr"} else scope.program.variables.changes(scope.definition, name, local)
    if kind == POINTER:
        changes = [change for change in changes if change.effect is not Effect.STORES]
    if not changes:
        return _initial(name, local, kind, scope)
    if any(change.effect in (Effect.ESCAPES, Effect.STORES) and change.position < scope.position for change in changes):
        return None
    around = list(scope.program.statements.around(scope.definition, scope.position))
    declared_at = local.position if local else 0
    if any(one.form is Form.LAMBDA and one.start > declared_at for one in around) or scope.program.variables.uses(scope.definition, "goto"):
        return None
    # A loop's step comes after its body, and the run that we follow is in the first trip of each loop.
    steps = [range(scope.program.text.rfind(";", *one.header), one.header[1]) for one in around if one.form is Form.FOR]
    before = [one for one in changes if one.position < scope.position and not any(one.position in step for step in steps)]
    if not before and local and local.statement and variables.is_loop_counter(local):
        if scope.bindings.get(ENTERING) == Constant(local.statement.start):
            return _initial(name, local, kind, scope)
        value = _counter(name, _initial(name, local, kind, scope), local.statement, changes, scope)
    else:
        value = _reaching(name, local, kind, before, around, scope)
    for loop in around:
        if loop.form in LOOPS and loop.start > declared_at and any(loop.start < one.position < loop.end for one in changes):
            value = values.chosen(values.binary("==", _trips(loop, scope), Constant(0)), value, None)
    return value
