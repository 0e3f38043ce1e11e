"""Parses a C++ expression into a small tree. What it does not understand is None."""

from __future__ import annotations

import bisect
import functools
import re
from typing import NamedTuple, Union

from kbuild.checking.analysis import syntax
from kbuild.checking.analysis.integers import ALTERNATIVE_TOKENS, PRECEDENCE, TOKEN, MalformedError, is_name
from kbuild.cuda import types

_LONGEST = 3000
_CASTS = re.compile(r"(?:static|reinterpret|const)_cast\s*<(.*)>", re.S)
_TYPE_LIKE = re.compile(r"[\w\s:]+(?:<\s*>)?[\w\s:]*[*&\s]*(?:const\s*|__restrict__\s*)*")
_AFTER_TEMPLATE_ARGUMENTS = re.compile(r"\s*(?:$|[({),?:;=*/%^]|!=|&&|\|\||and\b|or\b|<<<|[-+<>&|]\s)")


class Literal(NamedTuple):
    text: str


class Name(NamedTuple):
    text: str  # with its qualifiers and template arguments


class Unary(NamedTuple):
    symbol: str
    operand: Node


class Infix(NamedTuple):
    symbol: str
    left: Node
    right: Node


class Ternary(NamedTuple):
    condition: Node
    yes: Node
    no: Node


class Cast(NamedTuple):
    type: str
    operand: Node


class Member(NamedTuple):
    holder: Node
    name: str  # with its template arguments


class Element(NamedTuple):
    """`*p` and `p->x` are element "0"."""

    holder: Node
    subscript: str


class Call(NamedTuple):
    """Or the making of a temporary, with parentheses or braces."""

    callee: Node
    arguments: tuple[str, ...]


Node = Union[Literal, Name, Unary, Infix, Ternary, Cast, Member, Element, Call, None]  # noqa: UP007


class _Parser:
    def __init__(self, text: str) -> None:
        matches = list(TOKEN.finditer(text))
        self._text = text
        self._tokens = [ALTERNATIVE_TOKENS.get(match[0], match[0]) for match in matches] + ["", ""]
        self._starts = [match.start() for match in matches] + [len(text)] * 2
        self._index = 0

    @property
    def next(self) -> str:
        return self._tokens[self._index]

    def _take(self, expected: str = "") -> str:
        token = self.next
        if not token or (expected and token != expected):
            raise MalformedError
        self._index += 1
        return token

    def _skip_to(self, closer: int) -> str:
        """Move past the bracket at `closer`, and return what stands before it."""
        inside = self._text[self._starts[self._index] + 1 : closer]
        self._index = bisect.bisect_right(self._starts, closer, hi=len(self._starts) - 2)
        return inside

    def _enclosed(self) -> str:
        return self._skip_to(syntax.closing(self._text, self._starts[self._index]))

    def conditional(self) -> Node:
        condition = self._operators(0)
        if self.next != "?":
            return condition
        self._take()
        yes = self.conditional()
        self._take(":")
        return Ternary(condition, yes, self.conditional())

    def _operators(self, lowest: int) -> Node:
        left = self._unary()
        while (level := PRECEDENCE.get(self.next, -1)) >= lowest:
            left = Infix(self._take(), left, self._operators(level + 1))
        return left

    def _unary(self) -> Node:
        if self.next in ("!", "~", "-", "+", "&", "*"):
            symbol, operand = self._take(), self._unary()
            return Element(operand, "0") if symbol == "*" else Unary(symbol, operand)
        if self.next != "(":
            return self._postfix(self._primary())
        inside = self._enclosed().strip()
        starts_operand = is_name(self.next) or self.next[:1].isdigit() or self.next in ("(", "!", "~")
        if _TYPE_LIKE.fullmatch(syntax.flattened(inside)):
            bare = types.without_qualifiers(inside)
            if starts_operand or bare.endswith("*") or (types.built_in(bare) and self.next):
                return Cast(inside, self._unary())
        return self._postfix(parse(inside))

    def _primary(self) -> Node:
        if self.next in ("true", "false", "nullptr", "NULL") or self.next[:1] in tuple("0123456789.'\""):
            return Literal(self._take())
        start = self._starts[self._index]
        self._index += self.next == "::"
        name = self._name(start)
        while self.next == "::" or (name in ("unsigned", "signed", "long", "unsigned long") and is_name(self.next)):
            self._index += self.next == "::"
            name = self._name(start)
        if (cast := _CASTS.fullmatch(name)) and self.next == "(":
            return Cast(cast[1], parse(self._enclosed()))
        return Name(name)

    def _name(self, start: int) -> str:
        self._index += self.next in ("template", "typename")
        if not is_name(self._take()):
            raise MalformedError
        if self.next == "<" and (closer := syntax.closing_angle(self._text, self._starts[self._index])) is not None:
            inside = syntax.flattened(self._text[self._starts[self._index] + 1 : closer])
            compares = re.search(r"&&|\|\||\?|\b(?:and|or)\b", inside) or self._text.startswith(">>", closer)
            if not compares and _AFTER_TEMPLATE_ARGUMENTS.match(self._text, closer + 1):
                self._skip_to(closer)
        return self._text[start : self._starts[self._index]].strip()

    def _postfix(self, node: Node) -> Node:
        while True:
            if self.next == "[":
                node = Element(node, self._enclosed().strip())
            elif self.next in ("(", "{"):
                node = Call(node, tuple(syntax.split_arguments(self._enclosed())))
            elif self.next in (".", "->"):
                holder = node if self._take() == "." else Element(node, "0")
                node = Member(holder, self._name(self._starts[self._index]).removeprefix("template").strip())
            else:
                return node


@functools.lru_cache(maxsize=1 << 14)
def parse(text: str) -> Node:
    if len(text) > _LONGEST:
        return None
    parser = _Parser(text)
    try:
        node = parser.conditional()
    except MalformedError:
        return None
    return None if parser.next else node
