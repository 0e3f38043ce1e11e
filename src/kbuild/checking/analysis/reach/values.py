"""Models the value of an expression: a `Constant`, a `Term` over run-time inputs, or None if it is unknown.

A witness is a choice of run-time inputs that makes all the conditions on the way to a branch true. No compiler may
drop a branch that has a witness, and a branch is known to be emitted only when one is found.

A value's `kind` is the name of an arithmetic type, or `POINTER`, or `AGGREGATE` for any other type.
"""

from __future__ import annotations

import functools
import itertools
import random
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kbuild.checking.analysis.integers import ARITHMETIC, COMPARISONS
from kbuild.cuda import types

POINTER = "*"
AGGREGATE = "{}"
_MOST_TRIALS = 1500
_RESTARTS = 40
_LARGEST_TERM = 2000
_LARGE_SIZE = 1 << 12
_USUAL_NUMBERS = (0, 1, 2, 32, 128, 1 << 12, 1 << 20, -1)
_MOST_HINTS = 12
_EXACT_IN_A_FLOAT = 1 << 24
_FLOATING = ("float", "double")
_SHIFTS = ("<<", ">>")


class Constant(NamedTuple):
    """Holds a value that the compiler knows."""

    number: int | float
    kind: str = "int"  # an arithmetic type, or POINTER


@dataclass(frozen=True, eq=False)
class Input:
    """Stands for a value that the compiler cannot know, such as a kernel's argument."""

    choices: range  # values that it can certainly take; there may be others
    is_counter: bool  # it counts the trips of a loop, so the search tries every choice
    is_index: bool  # it is no size, so the search starts from 0


@functools.lru_cache(maxsize=1 << 12)
def _interned_input(key: Hashable, choices: range, is_counter: bool, is_index: bool) -> Input:
    """Returns one object for each key, so that inputs can be hashed by identity, which is quick."""
    return Input(choices, is_counter, is_index)


Number = int | float | None


class Trial(dict[Input, int]):
    """Assigns a number to each input, as one candidate for a witness."""

    def __init__(self, numbers: dict[Input, int]) -> None:
        super().__init__(numbers)
        self.results: dict[Callable[[Trial], Number], Number] = {}  # of the memoised terms, for these numbers


class Term:
    """Represents a value that the compiler may or may not know.

    `compute` returns the value in one trial, or None if it is unknown there. `hints` are the constants that the term
    is built from, which the search for a witness tries first. `size` counts the term's operations.
    """

    __slots__ = ("compute", "hints", "inputs", "kind", "size")

    def __init__(self, kind: str, compute: Callable[[Trial], Number], parts: Iterable[Value] = ()) -> None:
        self.kind = kind
        self.compute = compute
        self.inputs: dict[Input, None] = {}
        self.hints: set[int] = set()
        self.size = 1
        for part in parts:
            if isinstance(part, Term):
                self.inputs |= part.inputs
                self.hints |= part.hints
                self.size += part.size
            elif part:
                self.hints.add(int(part.number))


Value = Constant | Term | None
TRUE = Constant(1, "bool")
FALSE = Constant(0, "bool")


@functools.cache
def _range_of(kind: str) -> range:
    bits = 8 * (types.size(kind) or 8)
    if kind == "bool":
        return range(2)
    if kind.startswith("unsigned") or kind == POINTER:
        return range(1 << bits)
    half = 1 << (bits - 1)
    return range(-half, half)


def run_time_input(
    key: Hashable, kind: str, choices: range | None = None, *, is_counter: bool = False, is_index: bool = False
) -> Term:
    """Returns a term for one run-time input. Equal arguments give the same input.

    By default a floating-point or a wide input is tried only with small integers, which it holds exactly.
    """
    if choices is None:
        full_range = _range_of("int" if kind in ("float", "double", AGGREGATE) else kind)
        choices = range(max(full_range.start, -_EXACT_IN_A_FLOAT), min(full_range.stop, _EXACT_IN_A_FLOAT))
    variable = _interned_input(key, choices, is_counter, is_index)
    term = Term(kind, lambda trial: trial[variable])
    term.inputs[variable] = None
    return term


def _as_function(value: Value) -> Callable[[Trial], Number]:
    if isinstance(value, Term):
        return value.compute
    number = None if value is None else value.number
    return lambda _: number


def memoised(value: Value) -> Value:
    """Returns the same value, made to be computed once per trial however many terms it is a part of."""
    if not isinstance(value, Term) or value.size < 4:
        return value
    compute = value.compute

    def compute_once(trial: Trial) -> Number:
        if compute_once not in trial.results:
            trial.results[compute_once] = compute(trial)
        return trial.results[compute_once]

    term = Term(value.kind, compute_once, [value])
    term.size = 1
    return term


def on_some_run(value: Value) -> Value:
    """Turns a constant into a term, for a value that holds on the run that we follow but perhaps on no other.

    The result can be part of a witness, but cannot prove a branch dead.
    """
    return Term(value.kind, _as_function(value), [value]) if isinstance(value, Constant) else value


def _apply(kind: str, operation: Callable[..., Number], *operands: Value) -> Value:
    """Applies an operation to one or two operands. The result is a constant if they all are."""
    if None in operands:
        return None
    constants = [operand.number for operand in operands if isinstance(operand, Constant)]
    if len(constants) == len(operands):
        number = operation(*constants)
        return None if number is None else Constant(number, kind)
    compute_left = _as_function(operands[0])
    compute_right = _as_function(operands[-1])

    def compute(trial: Trial) -> Number:
        left = compute_left(trial)
        if left is None:
            return None
        if len(operands) == 1:
            return operation(left)
        right = compute_right(trial)
        return None if right is None else operation(left, right)

    term = Term(kind, compute, operands)
    return term if term.size < _LARGEST_TERM else None


def _convert_number(number: int | float, kind: str) -> int | float:
    """Converts a number as C++ does. An integer wraps around."""
    if kind in _FLOATING:
        return float(number)
    if kind == "bool":
        return int(bool(number))
    span = _range_of(kind)
    return (int(number) - span.start) % (span.stop - span.start) + span.start


def convert(value: Value, kind: str | None) -> Value:
    """Converts a value to this kind. The result is unknown if the value or the kind is."""
    if value is None or not kind:
        return None
    if value.kind == kind:
        return value
    if AGGREGATE in (kind, value.kind):
        return None
    return _apply(kind, lambda number: _convert_number(number, kind), value)


@functools.cache
def common_kind(left: str, right: str) -> str:
    """Returns the kind that the usual arithmetic conversions give two operands."""
    for kind in (POINTER, "double", "float"):
        if kind in (left, right):
            return kind
    promoted = [kind if (types.size(kind) or 0) >= 4 else "int" for kind in (left, right)]
    size = max(types.size(kind) or 0 for kind in promoted)
    widest = [kind for kind in promoted if types.size(kind) == size]
    name = max((kind.removeprefix("unsigned ") for kind in widest), key=len)  # `long long` outranks `long`
    return f"unsigned {name}" if any(kind.startswith("unsigned") for kind in widest) else name


def _arithmetic(symbol: str, kind: str, left: int, right: int) -> Number:
    """Computes `left symbol right` as C++ does. Returns None if the result is undefined."""
    if kind in _FLOATING:
        if symbol == "/":
            return left / right if right else None
        return ARITHMETIC[symbol](left, right) if symbol in "+-*" else None
    if symbol in _SHIFTS:
        if not 0 <= right < 8 * (types.size(kind) or 8):
            return None
        return _convert_number(left << right if symbol == "<<" else left >> right, kind)
    if symbol in "/%":
        if not right:
            return None
        # C++ rounds towards zero, and Python rounds down.
        quotient = abs(left) // abs(right)
        if (left < 0) != (right < 0):
            quotient = -quotient
        return quotient if symbol == "/" else left - quotient * right
    number = ARITHMETIC[symbol](left, right)
    span = _range_of(kind)
    if number not in span and span.start != 0:
        return None  # the compiler may assume that signed overflow never happens
    return _convert_number(number, kind)


def binary(symbol: str, left: Value, right: Value) -> Value:
    """Applies a binary operator of C++."""
    if symbol == "&&":
        return logical_and(left, right)
    if symbol == "||":
        return logical_or(left, right)
    if left is None or right is None or AGGREGATE in (left.kind, right.kind):
        return None
    is_shift = symbol in _SHIFTS
    kind = common_kind(left.kind, "int" if is_shift else right.kind)
    if is_shift and right.kind in _FLOATING:
        return None
    if kind in _FLOATING and isinstance(left, Constant) and isinstance(right, Constant):
        return None  # rounding is not modelled
    left = convert(left, kind)
    if not is_shift:
        right = convert(right, kind)
    if symbol in COMPARISONS:
        return _apply("bool", lambda a, b: int(COMPARISONS[symbol](a, b)), left, right)
    return _apply(kind, functools.partial(_arithmetic, symbol, kind), left, right)


def unary(symbol: str, operand: Value) -> Value:
    """Applies `!`, `~`, `-` or `+`."""
    if symbol == "!":
        return logical_not(operand)
    if symbol == "~":
        return binary("^", operand, Constant(-1))
    if isinstance(operand, Constant) and operand.kind in _FLOATING:
        return Constant(-operand.number if symbol == "-" else operand.number, operand.kind)
    return binary(symbol, Constant(0), operand)


def logical_not(value: Value) -> Value:
    if value is None or value.kind == AGGREGATE:
        return None
    return _apply("bool", lambda number: int(not number), value)


def select(condition: Value, if_true: Value, if_false: Value) -> Value:
    """Returns `condition ? if_true : if_false`. If one side is unknown, the result is still known on the other."""
    if if_true and if_false and if_true.kind != if_false.kind:
        kind = None if AGGREGATE in (if_true.kind, if_false.kind) else common_kind(if_true.kind, if_false.kind)
        if_true = convert(if_true, kind)
        if_false = convert(if_false, kind)
    if isinstance(condition, Constant):
        return if_true if condition.number else if_false
    if isinstance(if_true, Constant) and if_true == if_false:
        return if_true
    known_side = if_true or if_false
    if condition is None or known_side is None or condition.kind == AGGREGATE:
        return None
    compute_condition = condition.compute
    compute_true = _as_function(if_true)
    compute_false = _as_function(if_false)

    def compute(trial: Trial) -> Number:
        holds = compute_condition(trial)
        if holds is None:
            return None
        return compute_true(trial) if holds else compute_false(trial)

    term = Term(known_side.kind, compute, (condition, if_true, if_false))
    return term if term.size < _LARGEST_TERM else None


def logical_and(left: Value, right: Value) -> Value:
    """Returns `left && right`, which is false where one side is false, even if the other is unknown."""
    left = convert(left, "bool")
    right = convert(right, "bool")
    return select(right, None, FALSE) if left is None else select(left, right, FALSE)


def logical_or(left: Value, right: Value) -> Value:
    """Returns `left || right`, which is true where one side is true, even if the other is unknown."""
    left = convert(left, "bool")
    right = convert(right, "bool")
    return select(right, TRUE, None) if left is None else select(left, TRUE, right)


def _first_guess(variable: Input) -> int:
    """Returns the number to try first. The first thread of the first block, in a large problem, reaches most code."""
    is_size = variable.choices.stop > _LARGE_SIZE and not variable.is_index
    if is_size and _LARGE_SIZE in variable.choices:
        return _LARGE_SIZE
    return 0 if 0 in variable.choices else variable.choices[0]


def _candidates(variable: Input, condition: Term, trial: Trial) -> list[int]:
    """Returns the numbers to try for one input of a condition, the most promising first."""
    if variable.is_counter:
        return list(variable.choices)
    hints = sorted(condition.hints)[:_MOST_HINTS]
    current_numbers = [trial[operand] for operand in condition.inputs]
    numbers: list[int] = []
    for number in hints + current_numbers:
        numbers += (number, number + 1, number - 1)
    numbers += (*_USUAL_NUMBERS, variable.choices[0], variable.choices[-1])
    for left, right in itertools.combinations_with_replacement(hints, 2):
        numbers += (left * right, left + right)
    return [number for number in dict.fromkeys(numbers) if number in variable.choices]


def has_witness(conditions: Sequence[Term]) -> bool:
    """Searches for inputs that make all the conditions true. The search is short, so False proves nothing.

    It changes one input at a time to satisfy the first condition that fails, and restarts at random when stuck.
    """
    trial = Trial({variable: _first_guess(variable) for condition in conditions for variable in condition.inputs})
    generator = None
    trial_count = 0

    def count_satisfied() -> int:
        """Returns how many conditions hold before the first that fails."""
        nonlocal trial_count
        trial_count += 1
        trial.results.clear()
        for index, condition in enumerate(conditions):
            if not condition.compute(trial):
                return index
        return len(conditions)

    def improve(satisfied: int) -> bool:
        """Changes one input so that more conditions hold. Returns False if no candidate does that."""
        failing = conditions[satisfied]
        for variable in reversed(failing.inputs):
            previous = trial[variable]
            for number in _candidates(variable, failing, trial):
                trial[variable] = number
                if count_satisfied() > satisfied:
                    return True
            trial[variable] = previous
        return False

    for restart in range(_RESTARTS):
        satisfied = count_satisfied()
        while satisfied < len(conditions) and trial_count < _MOST_TRIALS and improve(satisfied):
            satisfied = count_satisfied()
        if satisfied == len(conditions):
            return True
        if not trial or trial_count >= _MOST_TRIALS:
            return False
        generator = generator or random.Random(0)
        failing = conditions[satisfied]
        # Restarts alternate between changing any input and changing only those of the failing condition.
        variables = failing.inputs if restart % 2 else list(trial)
        for variable in variables:
            if generator.random() < 0.5:
                trial[variable] = generator.choice(_candidates(variable, failing, trial))
    return False
