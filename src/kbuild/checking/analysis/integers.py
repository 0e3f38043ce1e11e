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
ALTERNATIVE_TOKENS = {"and": "&&", "or": "||", "not": "!", "not_eq": "!=", "bitand": "&", "bitor": "|", "xor": "^"}
ALTERNATIVE_TOKENS["compl"] = "~"
_LEVELS = ("||", "&&", "|", "^", "&", "== !=", "< > <= >=", "<< >>", "+ -", "* / %")
PRECEDENCE = {symbol: level for level, symbols in enumerate(_LEVELS) for symbol in symbols.split()}
COMPARISONS = {"==": operator.eq, "!=": operator.ne, "<": operator.lt, ">": operator.gt}
COMPARISONS |= {"<=": operator.le, ">=": operator.ge}
ARITHMETIC: dict[str, Callable[[int, int], int]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "&": operator.and_,
    "|": operator.or_,
    "^": operator.xor,
}
_WORD = 1 << 64


class Unknown(enum.Enum):
    UNKNOWN = "the compiler knows the value; we do not"


UNKNOWN = Unknown.UNKNOWN
Value = int | Unknown


class Unsigned(int):
    pass


class MalformedError(Exception):
    pass


def is_name(token: str) -> bool:
    return token[:1].isalpha() or token[:1] in ("_", "$")


def _wrapped(value: int, unsigned: bool) -> int:
    return Unsigned(value % _WORD) if unsigned else (value + _WORD // 2) % _WORD - _WORD // 2


def literal(token: str) -> Value:
    if token[0] == "'":
        body = token[1:-1]
        return ord(body) if len(body) == 1 else _ESCAPES.get(body[1:], UNKNOWN) if body[:1] == "\\" else UNKNOWN
    match = _INTEGER.fullmatch(token.replace("'", ""))
    if match is None:
        return UNKNOWN
    value = int(match[1], 8 if match[1][0] == "0" and match[1].isdigit() else 0)
    return _wrapped(value, "u" in match[2].lower() or value >= _WORD // 2)


def _logical(symbol: str, left: Value, right: Value) -> Value:
    decisive = symbol == "||"
    if any(isinstance(side, int) and bool(side) == decisive for side in (left, right)):
        return int(decisive)
    return UNKNOWN if UNKNOWN in (left, right) else int(not decisive)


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
    quotient = abs(left) // abs(right) * (1 if (left < 0) == (right < 0) else -1)
    return _wrapped(quotient if symbol == "/" else left - quotient * right, unsigned)


class Parser:
    """The operators and literals. A subclass says what names mean."""

    def __init__(self, tokens: Sequence[str]) -> None:
        self.tokens = [ALTERNATIVE_TOKENS.get(token, token) for token in tokens]
        self.position = 0

    def value(self) -> Value:
        try:
            result = self.conditional()
        except (MalformedError, RecursionError):
            return UNKNOWN
        return UNKNOWN if self.peek() else result

    def peek(self) -> str:
        return self.tokens[self.position] if self.position < len(self.tokens) else ""

    def take(self, expected: str = "") -> str:
        token = self.peek()
        if not token or (expected and token != expected):
            raise MalformedError
        self.position += 1
        return token

    def conditional(self) -> Value:
        condition = self._operators(0)
        if self.peek() != "?":
            return condition
        self.take()
        yes = self.conditional()
        self.take(":")
        no = self.conditional()
        if isinstance(condition, Unknown):
            return yes if yes == no else condition
        chosen = yes if condition else no
        unsigned = isinstance(yes, Unsigned) or isinstance(no, Unsigned)
        return chosen if isinstance(chosen, Unknown) else _wrapped(chosen, unsigned)

    def _operators(self, lowest: int) -> Value:
        left = self.unary()
        while (level := PRECEDENCE.get(self.peek(), -1)) >= lowest:
            left = _binary(self.take(), left, self._operators(level + 1))
        return left

    def unary(self) -> Value:
        if self.peek() not in ("!", "~", "-", "+"):
            return self.primary()
        symbol, operand = self.take(), self.unary()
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
        raise NotImplementedError
