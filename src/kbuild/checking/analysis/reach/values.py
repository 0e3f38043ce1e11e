"""What an expression is worth: a constant, a function of run-time inputs, or None where reading cannot tell.

A branch is known to be emitted only when some inputs are found that lead to it. No compiler may drop such a branch.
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
_LARGE = 1 << 12
_USUAL = (0, 1, 2, 32, 128, 1 << 12, 1 << 20, -1)


class Constant(NamedTuple):
    number: int | float
    kind: str = "int"  # an arithmetic type, or POINTER


@dataclass(frozen=True, eq=False)
class Input:
    """Something that the compiler cannot know, with the values that it surely may have."""

    choices: range
    is_counter: bool
    is_index: bool


@functools.lru_cache(maxsize=1 << 12)
def _input(key: Hashable, choices: range, is_counter: bool, is_index: bool) -> Input:
    """One object for each key, which makes it quick to hash."""
    return Input(choices, is_counter, is_index)


Number = int | float | None


class Witness(dict[Input, int]):
    def __init__(self, numbers: dict[Input, int]) -> None:
        super().__init__(numbers)
        self.computed: dict[Callable[[Witness], Number], Number] = {}


class Term:
    """The compiler may or may not know its value. `compute` gives what it is on one run, or None if that is unclear."""

    __slots__ = ("compute", "hints", "inputs", "kind", "size")

    def __init__(self, kind: str, compute: Callable[[Witness], Number], parts: Iterable[Value] = ()) -> None:
        self.kind, self.compute = kind, compute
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
TRUE, FALSE = Constant(1, "bool"), Constant(0, "bool")


@functools.cache
def _range_of(kind: str) -> range:
    bits = 8 * (types.size(kind) or 8)
    if kind == "bool":
        return range(2)
    return range(1 << bits) if kind.startswith("unsigned") or kind == POINTER else range(-1 << bits - 1, 1 << bits - 1)


def free(
    key: Hashable, kind: str, choices: range | None = None, *, is_counter: bool = False, is_index: bool = False
) -> Term:
    """A floating-point or a wide input is tried only with small integers, which it holds exactly."""
    if choices is None:
        whole = _range_of("int" if kind in ("float", "double", AGGREGATE) else kind)
        choices = range(max(whole.start, -1 << 24), min(whole.stop, 1 << 24))
    one = _input(key, choices, is_counter, is_index)
    term = Term(kind, lambda inputs: inputs[one])
    term.inputs[one] = None
    return term


def _computer(value: Value) -> Callable[[Witness], Number]:
    if isinstance(value, Term):
        return value.compute
    number = value and value.number
    return lambda _: number


def shared(value: Value) -> Value:
    """The same value, computed once a trial however many terms it is a part of."""
    if not isinstance(value, Term) or value.size < 4:
        return value
    compute = value.compute

    def remembered(inputs: Witness) -> Number:
        if remembered not in inputs.computed:
            inputs.computed[remembered] = compute(inputs)
        return inputs.computed[remembered]

    term = Term(value.kind, remembered, [value])
    term.size = 1
    return term


def on_some_run(value: Value) -> Value:
    """A value that holds on the run that we follow, and perhaps on no other."""
    return Term(value.kind, _computer(value), [value]) if isinstance(value, Constant) else value


def _applied(kind: str, operation: Callable[..., Number], *operands: Value) -> Value:
    if None in operands:
        return None
    constants = [operand.number for operand in operands if isinstance(operand, Constant)]
    if len(constants) == len(operands):
        number = operation(*constants)
        return None if number is None else Constant(number, kind)
    first, second = _computer(operands[0]), _computer(operands[-1])

    def compute(inputs: Witness) -> Number:
        if (left := first(inputs)) is None or len(operands) == 1:
            return None if left is None else operation(left)
        return None if (right := second(inputs)) is None else operation(left, right)

    term = Term(kind, compute, operands)
    return term if term.size < _LARGEST_TERM else None


def _wrapped(number: int | float, kind: str) -> int | float:
    if kind in ("float", "double"):
        return float(number)
    if kind == "bool":
        return int(bool(number))
    span = _range_of(kind)
    return (int(number) - span.start) % (span.stop - span.start) + span.start


def converted(value: Value, kind: str | None) -> Value:
    if value is None or kind is None or value.kind == kind:
        return value if kind else None
    if AGGREGATE in (kind, value.kind):
        return None
    return _applied(kind, lambda number: _wrapped(number, kind), value)


@functools.cache
def common_kind(left: str, right: str) -> str:
    """The usual arithmetic conversions."""
    for kind in (POINTER, "double", "float"):
        if kind in (left, right):
            return kind
    promoted = [kind if (types.size(kind) or 0) >= 4 else "int" for kind in (left, right)]
    size = max(types.size(kind) or 0 for kind in promoted)
    widest = [kind for kind in promoted if types.size(kind) == size]
    name = max((kind.removeprefix("unsigned ") for kind in widest), key=len)
    return f"unsigned {name}" if any(kind.startswith("unsigned") for kind in widest) else name


def _arithmetic(symbol: str, kind: str, left: int, right: int) -> Number:
    if kind in ("float", "double"):
        if symbol == "/":
            return left / right if right else None
        return ARITHMETIC[symbol](left, right) if symbol in "+-*" else None
    if symbol in ("<<", ">>"):
        if not 0 <= right < 8 * (types.size(kind) or 8):
            return None
        return _wrapped(left << right if symbol == "<<" else left >> right, kind)
    if symbol in "/%":
        if not right:
            return None
        quotient = abs(left) // abs(right) * (1 if (left < 0) == (right < 0) else -1)
        return quotient if symbol == "/" else left - quotient * right
    number = ARITHMETIC[symbol](left, right)
    # The compiler may take signed overflow never to happen.
    return _wrapped(number, kind) if number in _range_of(kind) or _range_of(kind).start == 0 else None


def binary(symbol: str, left: Value, right: Value) -> Value:
    if symbol in ("&&", "||"):
        return both(left, right) if symbol == "&&" else either(left, right)
    if left is None or right is None or AGGREGATE in (left.kind, right.kind):
        return None
    kind = common_kind(left.kind, "int" if symbol in ("<<", ">>") else right.kind)
    if symbol in ("<<", ">>") and right.kind in ("float", "double"):
        return None
    if kind in ("float", "double") and isinstance(left, Constant) and isinstance(right, Constant):
        return None  # rounding is not modelled
    left, right = converted(left, kind), right if symbol in ("<<", ">>") else converted(right, kind)
    if symbol in COMPARISONS:
        return _applied("bool", lambda a, b: int(COMPARISONS[symbol](a, b)), left, right)
    return _applied(kind, functools.partial(_arithmetic, symbol, kind), left, right)


def unary(symbol: str, operand: Value) -> Value:
    if symbol == "!":
        return negated(operand)
    if symbol == "~":
        return binary("^", operand, Constant(-1))
    if isinstance(operand, Constant) and operand.kind in ("float", "double"):
        return Constant(-operand.number if symbol == "-" else operand.number, operand.kind)
    return binary(symbol, Constant(0), operand)


def negated(value: Value) -> Value:
    return None if value and value.kind == AGGREGATE else _applied("bool", lambda number: int(not number), value)


def chosen(condition: Value, yes: Value, no: Value) -> Value:
    if yes and no and yes.kind != no.kind:
        kind = None if AGGREGATE in (yes.kind, no.kind) else common_kind(yes.kind, no.kind)
        yes, no = converted(yes, kind), converted(no, kind)
    if isinstance(condition, Constant):
        return yes if condition.number else no
    if isinstance(yes, Constant) and yes == no:
        return yes
    known = yes or no
    if condition is None or known is None or condition.kind == AGGREGATE:
        return None
    test, if_so, if_not = condition.compute, _computer(yes), _computer(no)

    def compute(inputs: Witness) -> Number:
        holds = test(inputs)
        return None if holds is None else if_so(inputs) if holds else if_not(inputs)

    term = Term(known.kind, compute, (condition, yes, no))
    return term if term.size < _LARGEST_TERM else None


def both(left: Value, right: Value) -> Value:
    left, right = converted(left, "bool"), converted(right, "bool")
    return chosen(right, None, FALSE) if left is None else chosen(left, right, FALSE)


def either(left: Value, right: Value) -> Value:
    left, right = converted(left, "bool"), converted(right, "bool")
    return chosen(right, TRUE, None) if left is None else chosen(left, TRUE, right)


def _first_guess(one: Input) -> int:
    """The first thread of the first block, in a large problem, gets through most code."""
    is_size = one.choices.stop > _LARGE and not one.is_index
    return _LARGE if is_size and _LARGE in one.choices else 0 if 0 in one.choices else one.choices[0]


def _candidates(one: Input, condition: Term, inputs: Witness) -> list[int]:
    if one.is_counter:
        return list(one.choices)
    hints = sorted(condition.hints)[:12]
    around = (hint + step for hint in (*hints, *(inputs[other] for other in condition.inputs)) for step in (0, 1, -1))
    combined = (made for a, b in itertools.combinations_with_replacement(hints, 2) for made in (a * b, a + b))
    numbers = (*around, *_USUAL, one.choices[0], one.choices[-1], *combined)
    return [number for number in dict.fromkeys(numbers) if number in one.choices]


def has_witness(conditions: Sequence[Term]) -> bool:
    """Were inputs found on which all of these hold? The search is short, so False proves nothing."""
    inputs = Witness({one: _first_guess(one) for condition in conditions for one in condition.inputs})
    dice, trials = None, 0

    def progress() -> int:
        nonlocal trials
        trials += 1
        inputs.computed.clear()
        return next((index for index, one in enumerate(conditions) if not one.compute(inputs)), len(conditions))

    def improved(reached: int) -> bool:
        for one in reversed(conditions[reached].inputs):
            before = inputs[one]
            for inputs[one] in _candidates(one, conditions[reached], inputs):  # noqa: B020
                if progress() > reached:
                    return True
            inputs[one] = before
        return False

    for restart in range(_RESTARTS):
        while (reached := progress()) < len(conditions) and trials < _MOST_TRIALS and improved(reached):
            pass
        if reached == len(conditions) or not inputs or trials >= _MOST_TRIALS:
            return reached == len(conditions)
        dice = dice or random.Random(0)
        for one in conditions[reached].inputs if restart % 2 else list(inputs):
            if dice.random() < 0.5:
                inputs[one] = dice.choice(_candidates(one, conditions[reached], inputs))
    return False
