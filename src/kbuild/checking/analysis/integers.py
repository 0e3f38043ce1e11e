"""Evaluates the integer expression of an `#if`."""

from __future__ import annotations

import enum
import operator
import re
from collections.abc import Callable, Sequence

from kbuild.project.sources.text import CHARACTER, STRING

TOKEN = re.compile(
    rf"{STRING}|{CHARACTER}|\.?[0-9](?:[eEpP][+-]|'\w|[\w.])*|[A-Za-z_$][\w$]*"
    r"|<<|>>|<=|>=|==|!=|&&|\|\||::|->|##|\.\.\.|\+\+|--|\S"
)
_INTEGER = re.compile(r"(0[xX][0-9a-fA-F]{1,16}|0[bB][01]{1,64}|0[0-7]{0,22}|[1-9][0-9]{0,19})([uUlL]{0,3})")
_ESCAPES = {"n": 10, "t": 9, "r": 13, "0": 0, "\\": 92, "'": 39}
ALTERNATIVE_TOKENS = {
    "and": "&&",
    "or": "||",
    "not": "!",
    "not_eq": "!=",
    "bitand": "&",
    "bitor": "|",
    "xor": "^",
    "compl": "~",
}
# The binary operators, from the loosest to the tightest.
_LEVELS = ("||", "&&", "|", "^", "&", "== !=", "< > <= >=", "<< >>", "+ -", "* / %")
PRECEDENCE = {symbol: level for level, symbols in enumerate(_LEVELS) for symbol in symbols.split()}
COMPARISONS = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    ">": operator.gt,
    "<=": operator.le,
    ">=": operator.ge,
}
ARITHMETIC: dict[str, Callable[[int, int], int]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "&": operator.and_,
    "|": operator.or_,
    "^": operator.xor,
}
_WORD = 1 << 64  # the preprocessor computes modulo this number


class Unknown(enum.Enum):
    """Gives `UNKNOWN` a type of its own."""

    UNKNOWN = "the compiler knows the value; we do not"


UNKNOWN = Unknown.UNKNOWN
Value = int | Unknown


class Unsigned(int):
    """Marks a value as having an unsigned type."""


class MalformedError(Exception):
    """Signals that the tokens do not form an expression."""


def is_name(token: str) -> bool:
    return token[:1].isalpha() or token[:1] in ("_", "$")


def _wrapped(value: int, unsigned: bool) -> int:
    """Wraps a value into the range of a 64-bit integer."""
    return Unsigned(value % _WORD) if unsigned else (value + _WORD // 2) % _WORD - _WORD // 2


def _character_value(body: str) -> Value:
    if len(body) == 1:
        return ord(body)
    if body.startswith("\\"):
        return _ESCAPES.get(body[1:], UNKNOWN)
    return UNKNOWN


def literal(token: str) -> Value:
    """Returns the value of an integer or character literal, or `UNKNOWN` for any other literal."""
    if token[0] == "'":
        return _character_value(token[1:-1])
    match = _INTEGER.fullmatch(token.replace("'", ""))
    if match is None:
        return UNKNOWN
    digits, suffix = match.groups()
    is_octal = digits[0] == "0" and digits.isdigit()
    value = int(digits, 8 if is_octal else 0)
    return _wrapped(value, "u" in suffix.lower() or value >= _WORD // 2)


def _logical(symbol: str, left: Value, right: Value) -> Value:
    """Evaluates `&&` or `||`. One known operand may decide the result, even if the other is unknown."""
    deciding_value = symbol == "||"
    if any(isinstance(side, int) and bool(side) == deciding_value for side in (left, right)):
        return int(deciding_value)
    return UNKNOWN if UNKNOWN in (left, right) else int(not deciding_value)


def _binary(symbol: str, left: Value, right: Value) -> Value:
    if symbol in ("&&", "||"):
        return _logical(symbol, left, right)
    if isinstance(left, Unknown) or isinstance(right, Unknown):
        if symbol in ("*", "&") and 0 in (left, right):
            return 0
        return UNKNOWN
    if symbol in ("<<", ">>"):
        if not 0 <= right < 64:
            return UNKNOWN
        return _wrapped(left << right if symbol == "<<" else left >> right, isinstance(left, Unsigned))
    unsigned = isinstance(left, Unsigned) or isinstance(right, Unsigned)
    left, right = _wrapped(left, unsigned), _wrapped(right, unsigned)
    if symbol in COMPARISONS:
        return int(COMPARISONS[symbol](left, right))
    if symbol in ARITHMETIC:
        return _wrapped(ARITHMETIC[symbol](left, right), unsigned)
    if right == 0:
        return UNKNOWN
    # C rounds a quotient towards zero, and Python rounds it down.
    quotient = abs(left) // abs(right)
    if (left < 0) != (right < 0):
        quotient = -quotient
    return _wrapped(quotient if symbol == "/" else left - quotient * right, unsigned)


class Parser:
    """Evaluates operators and literals by recursive descent. A subclass says what names mean."""

    def __init__(self, tokens: Sequence[str]) -> None:
        self.tokens = [ALTERNATIVE_TOKENS.get(token, token) for token in tokens]
        self.position = 0

    def value(self) -> Value:
        """Returns the value of the whole expression, or `UNKNOWN` if it is malformed."""
        try:
            result = self.conditional()
        except (MalformedError, RecursionError):
            return UNKNOWN
        return UNKNOWN if self.peek() else result

    def peek(self) -> str:
        return self.tokens[self.position] if self.position < len(self.tokens) else ""

    def take(self, expected: str = "") -> str:
        token = self.peek()
        is_unexpected = expected and token != expected
        if not token or is_unexpected:
            raise MalformedError
        self.position += 1
        return token

    def conditional(self) -> Value:
        condition = self._operators(0)
        if self.peek() != "?":
            return condition
        self.take()
        if_true = self.conditional()
        self.take(":")
        if_false = self.conditional()
        if isinstance(condition, Unknown):
            return if_true if if_true == if_false else condition
        chosen = if_true if condition else if_false
        unsigned = isinstance(if_true, Unsigned) or isinstance(if_false, Unsigned)
        return chosen if isinstance(chosen, Unknown) else _wrapped(chosen, unsigned)

    def _operators(self, lowest: int) -> Value:
        """Evaluates a chain of binary operators whose precedence is at least `lowest`."""
        left = self.unary()
        while (level := PRECEDENCE.get(self.peek(), -1)) >= lowest:
            left = _binary(self.take(), left, self._operators(level + 1))
        return left

    def unary(self) -> Value:
        if self.peek() not in ("!", "~", "-", "+"):
            return self.primary()
        symbol = self.take()
        operand = self.unary()
        if isinstance(operand, Unknown) or symbol == "+":
            return operand
        if symbol == "!":
            return int(not operand)
        return _wrapped(~operand if symbol == "~" else -operand, isinstance(operand, Unsigned))

    def primary(self) -> Value:
        token = self.take()
        if token == "(":
            result = self.conditional()
            self.take(")")
            return result
        if token in ("true", "false"):
            return int(token == "true")
        if is_name(token):
            return self.name(token)
        if token[0] in "0123456789.'\"":
            return literal(token)
        raise MalformedError

    def name(self, token: str) -> Value:
        """Returns the value of an identifier, and consumes any tokens that belong with it."""
        raise NotImplementedError
