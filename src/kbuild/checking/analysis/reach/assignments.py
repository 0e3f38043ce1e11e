"""Evaluates a local variable or a parameter at one position, from what the function does to it before that."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Hashable
from typing import NamedTuple

from kbuild.checking.analysis import syntax
from kbuild.checking.analysis.reach import values, variables
from kbuild.checking.analysis.reach.definitions import Definition, DefinitionKind
from kbuild.checking.analysis.reach.scope import Scope
from kbuild.checking.analysis.reach.statements import LOOPS, Construct, Statement
from kbuild.checking.analysis.reach.values import POINTER, Constant, Value
from kbuild.checking.analysis.reach.variables import Change, Effect, Local
from kbuild.project.sources.text import words

# Two keys among the bindings that are no parameters. The first holds the position of the call that is being evaluated,
# which tells one call from another. The second holds the start of the loop whose first test is being evaluated.
CALL_KEY = "()"
_FIRST_TEST_KEY = "for"
_MOST_TRIPS = 16
_ONE_COMPARISON = re.compile(r"[^<>=!&|?]*[<>]=?[^<>=!&|?]*")
_BARRIER = re.compile(r"__sync(?:threads|warp)|asm\s+volatile")
_LITERAL_SUBSCRIPT = re.compile(r"\[\d+\]")
# Matches `++@`, `@--`, `@ += n` and the like, where `@` has replaced the counter's name.
_STEP = re.compile(r"\s*(?:(\+\+|--)\s*@|@\s*(\+\+|--)|@\s*([-+])=([^,]*))\s*")
_SHARED_ARRAY_ADDRESS = range(1024, 1025)


class _ValueCache(dict[Hashable, Value]):
    """Caches the value of each variable, by position and bindings."""


class _Variable(NamedTuple):
    """Identifies the variable, or the element of an array, that is being evaluated."""

    name: str
    local: Local | None  # None for a parameter
    kind: str | None  # as in `values`; None if the type is unknown


def is_stored_to(name: str, scope: Scope) -> bool:
    """Tells whether the compiler may know the memory behind this name, from a store with no barrier after it."""
    changes = scope.program.variables.changes(scope.definition, name, scope.local(name))
    stores = [
        change.position for change in changes if change.effect is Effect.STORES and change.position < scope.position
    ]
    return bool(stores) and not _BARRIER.search(scope.program.text, stores[-1], scope.position)


def value_of_element(name: str, local: Local, part: str, kind: str, scope: Scope) -> Value:
    """Evaluates an element such as `name[1]` of a local array, if all its subscripts so far are literal numbers."""
    program = scope.program
    if _may_change_elsewhere(local.type):
        return None
    for use in program.variables.uses(scope.definition, name):
        if local.position < use < scope.position and not _LITERAL_SUBSCRIPT.match(program.text, use + len(name)):
            return None
    array_changes = program.variables.changes(scope.definition, name, local)
    changes = [change for change in array_changes if change.part in (part, "")]
    if not changes or changes[0].position > scope.position:
        return None
    if any(change.symbol or not change.part for change in changes):
        return None
    assignments = [change._replace(effect=Effect.ASSIGNS) for change in changes]
    return _value_after_changes(_Variable(name, local, kind), assignments, scope)


def is_written_on_device(variable: Definition, scope: Scope) -> bool:
    """Tells whether any device function or kernel may change this global variable."""
    program = scope.program
    users = {program.outline.at(position) for position in program.outline.occurrences(variable.name)}
    for user in users:
        if user is None or user.kind is not DefinitionKind.FUNCTION:
            continue
        if user.specifiers & {"__device__", "__global__"} and program.variables.changes(user, variable.name, None):
            return True
    return False


def _initial_value(variable: _Variable, scope: Scope) -> Value:
    """Evaluates a local's initialiser or a parameter's argument. A kernel's argument is a run-time input."""
    name, local, kind = variable
    if local is None:
        if scope.definition.is_kernel and kind:
            return values.run_time_input((scope.definition, name), kind)
        argument = scope.bindings.get(name)
        return argument if isinstance(argument, Constant | values.Term) else None
    if _is_dynamic_shared_array(local.type):
        return values.run_time_input("shared memory", POINTER, _SHARED_ARRAY_ADDRESS)
    if local.initialiser is None or "[" in local.type:
        return None
    value = scope.at(local.position).value(local.initialiser)
    return value if "auto" in local.type else values.convert(value, kind)


def _trip_number(loop: Statement, scope: Scope) -> Value:
    """Returns the input that stands for how many trips the loop has completed."""
    key = (scope.definition, loop.start, scope.bindings.get(CALL_KEY))
    return values.run_time_input(key, "int", range(_MOST_TRIPS), is_counter=True)


def _has_early_exit(loop: Statement, scope: Scope) -> bool:
    for keyword in ("break", "return", "goto"):
        if any(loop.start < use < loop.end for use in scope.program.variables.uses(scope.definition, keyword)):
            return True
    return False


def _constant_step(name: str, loop: Statement, scope: Scope) -> tuple[str, Value] | None:
    """Returns the sign and the size of the step of a simple `for`, such as `for (...; i < n; i += 2)`.

    Returns None unless the counter moves by a constant towards its bound, and nothing else leaves the loop.
    """
    parts = scope.program.text[slice(*loop.header)].split(";")
    if len(parts) != 3:
        return None
    _, condition, step_text = parts
    if not _ONE_COMPARISON.fullmatch(condition) or syntax.NAME.findall(condition).count(name) != 1:
        return None
    step = _STEP.fullmatch(step_text.replace(name, "@"))
    if step is None:
        return None
    prefix, postfix, compound, amount = step.groups("")
    if "@" in amount or _has_early_exit(loop, scope):
        return None
    sign = (prefix or postfix or compound)[0]
    size = scope.at(loop.header[1]).value(amount) if amount else Constant(1)
    if not isinstance(size, Constant) or size.number <= 0:
        return None
    is_counter_on_left = condition.lstrip().startswith(name)
    has_upper_bound = is_counter_on_left if "<" in condition else not is_counter_on_left
    sign_towards_bound = "+" if has_upper_bound else "-"
    return (sign, size) if sign == sign_towards_bound else None


def _value_of_counter(name: str, first: Value, loop: Statement, changes: list[Change], scope: Scope) -> Value:
    """Evaluates a loop counter that starts at `first`.

    If only the loop's step changes it, it may have any of its first few values. The loop's condition is not applied
    here, since it is among the conditions of the path. Any other counter is known only on the first trip.
    """
    step = _constant_step(name, loop, scope) if len(changes) == 1 else None
    if first is None or step is None:
        return values.on_some_run(first)
    sign, size = step
    distance = values.binary("*", _trip_number(loop, scope), size)
    return values.convert(values.binary(sign, first, distance), first.kind)


def _assigned_value(variable: _Variable, change: Change, innermost: Statement, scope: Scope) -> Value:
    """Returns the value that a change stores, if it is an asm output or a statement of its own that has finished."""
    program = scope.program
    if change.effect is Effect.ASM_OUTPUT and variable.kind:
        key = (scope.definition, change.position, scope.bindings.get(CALL_KEY))
        return values.run_time_input(key, variable.kind, is_index=True)
    content_start = innermost.start + 1 if innermost.form is Construct.BLOCK else innermost.start
    start = max(program.statements.start_of(change.position), content_start)
    end = program.statements.end_of(change.position)
    starts_statement = program.text[start : change.position].strip() in ("", "++", "--")
    if change.effect is not Effect.ASSIGNS or not starts_statement or scope.position < end:
        return None
    change_scope = scope.at(change.position)
    result = change_scope.value(change.expression)
    if change.symbol:
        result = values.binary(change.symbol, value_of(variable.name, variable.local, change_scope), result)
    return values.convert(result, variable.kind)


def _value_after_change(variable: _Variable, change: Change, around_use: list[Statement], scope: Scope) -> Value:
    """Returns the value that the change leaves, or the earlier value on a run that skips the change's branch."""
    around_change = scope.program.statements.around(scope.definition, change.position)
    result = _assigned_value(variable, change, around_change[-1], scope)
    for statement, child in reversed(list(itertools.pairwise(around_change))):
        if child in around_use:
            break
        is_conditional = statement.form in (Construct.IF, Construct.CONSTEXPR, Construct.FOR, Construct.WHILE)
        if is_conditional and statement not in around_use:
            condition = condition_of(statement, scope)
            if statement.form in LOOPS and not _may_end_with_one_trip(statement, result, change):
                result = None  # known only on a run that makes no trip
            if child is statement.branches[0]:
                skipped_value = value_of(variable.name, variable.local, scope.at(statement.start))
                result = values.select(condition, result, skipped_value)
            else:
                # The change is in the `else`, and the first branch may have assigned to the variable as well.
                skipped_value = value_of(variable.name, variable.local, scope.at(statement.branches[0].end - 1))
                result = values.select(condition, skipped_value, result)
        elif statement.form is not Construct.BLOCK or child.form in (Construct.LAMBDA, Construct.BRACES):
            return None
    return result


def _may_end_with_one_trip(loop: Statement, result: Value, change: Change) -> bool:
    """Tells whether a loop can leave the result of one trip, as a `for` that assigns or sums run-time values can."""
    if loop.form is not Construct.FOR or change.symbol not in ("", "+"):
        return False
    return isinstance(result, values.Term) and any(not operand.is_counter for operand in result.inputs)


def condition_of(statement: Statement, scope: Scope) -> Value:
    """Evaluates the condition of a control statement, or the selector of a `switch`."""
    start, end = statement.header
    parts = scope.program.text[start:end].split(";")
    if statement.form is not Construct.FOR:
        return scope.at(end).value(parts[-1])
    if len(parts) != 3:
        return None
    initialisation, condition, _ = parts
    if not condition.strip():
        return values.TRUE
    scope = scope.at(start + len(initialisation) + 1)
    # A loop whose first test is certain to fail is dead, whatever its counter would be later.
    first_test_scope = scope._replace(bindings={**scope.bindings, _FIRST_TEST_KEY: Constant(statement.start)})
    first_test = first_test_scope.value(condition)
    if isinstance(first_test, Constant) and not first_test.number:
        return first_test
    return scope.value(condition)


def _changes_before(changes: list[Change], around: list[Statement], scope: Scope) -> list[Change]:
    """Selects the changes that run before the scope's position. The step of an enclosing `for` runs after it."""
    earlier = [change for change in changes if change.position < scope.position]
    for statement in around:
        if statement.form is Construct.FOR:
            start, end = statement.header
            step_start = scope.program.text.rfind(";", start, end)
            earlier = [change for change in earlier if not step_start <= change.position < end]
    return earlier


def _value_after_changes(variable: _Variable, changes: list[Change], scope: Scope) -> Value:
    """Evaluates a variable that changes, on a run that is in the first trip of each loop that changes it."""
    name, local, _ = variable
    program = scope.program
    declared_at = local.position if local else 0
    around = program.statements.around(scope.definition, scope.position)
    if any(statement.form is Construct.LAMBDA and statement.start > declared_at for statement in around):
        return None
    earlier = _changes_before(changes, around, scope)
    if any(change.effect in (Effect.ESCAPES, Effect.STORES) for change in earlier):
        return None
    if program.variables.uses(scope.definition, "goto"):
        return None
    if earlier:
        last = earlier[-1]
        if any(statement.form is Construct.SWITCH and statement.start < last.position for statement in around):
            return None
        value = values.on_some_run(_value_after_change(variable, last, around, scope))
    elif local and local.statement and variables.is_loop_counter(local):
        value = _initial_value(variable, scope)
        if _is_in_first_test(local, scope):
            return value
        value = _value_of_counter(name, value, local.statement, changes, scope)
    else:
        value = _initial_value(variable, scope)
    for loop in around:
        if loop.form not in LOOPS or loop.start <= declared_at:
            continue
        if any(loop.start < change.position < loop.end for change in changes):
            is_first_trip = values.binary("==", _trip_number(loop, scope), Constant(0))
            value = values.select(is_first_trip, value, None)
    return value


def _is_in_first_test(local: Local | None, scope: Scope) -> bool:
    """Tells whether the local is declared by the loop whose first test is being evaluated."""
    if local is None or local.statement is None:
        return False
    return scope.bindings.get(_FIRST_TEST_KEY) == Constant(local.statement.start)


def value_of(name: str, local: Local | None, scope: Scope) -> Value:
    """Evaluates this local or, if `local` is None, the parameter of this name."""
    if local:
        type_text = local.type
        if "&" in type_text:
            return None
    else:
        parameter = scope.parameter(name)
        type_text = parameter.type if parameter else ""
    if not type_text or _may_change_elsewhere(type_text) or not scope.take_step():
        return None
    changes = [] if _is_constant(type_text) else scope.program.variables.changes(scope.definition, name, local)
    if "*" in type_text or _is_dynamic_shared_array(type_text):
        changes = [change for change in changes if change.effect is not Effect.STORES]
    # In a loop's first test, only that loop's counter has a special value. Other variables share their cache entries.
    if _FIRST_TEST_KEY in scope.bindings and not _is_in_first_test(local, scope):
        bindings = dict(scope.bindings)
        del bindings[_FIRST_TEST_KEY]
        scope = scope._replace(bindings=bindings)
    declared_at = local.position if local else None
    used_at = scope.position if changes else None  # a variable that never changes has one value everywhere
    key = (scope.definition, name, declared_at, used_at, *scope.bindings.items())
    cache = scope.program.memo.part(_ValueCache)
    if key not in cache:
        declared_type = scope.type_of(name)
        variable = _Variable(name, local, declared_type.kind if declared_type else None)
        value = _value_after_changes(variable, changes, scope) if changes else _initial_value(variable, scope)
        cache[key] = values.memoised(value)
    return cache[key]


@functools.lru_cache(maxsize=1024)
def _is_constant(type_text: str) -> bool:
    return "constexpr" in type_text or "const" in words(type_text.rpartition("*")[2])


@functools.lru_cache(maxsize=1024)
def _may_change_elsewhere(type_text: str) -> bool:
    """Tells whether other threads, or earlier calls, may have changed a variable of this type."""
    if "volatile" in words(type_text.rpartition("*")[2]):
        return True
    outlives_call = not words(type_text).isdisjoint(("static", "__shared__")) and "extern" not in type_text
    return outlives_call and not _is_constant(type_text)


def _is_dynamic_shared_array(type_text: str) -> bool:
    return "__shared__" in type_text and "extern" in type_text
