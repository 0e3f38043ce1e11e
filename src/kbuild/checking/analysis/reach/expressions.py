"""Parses a C++ expression into a small tree. A part that the parser does not understand becomes None."""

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
_LOGICAL_OPERATOR = re.compile(r"&&|\|\||\?|\b(?:and|or)\b")
_LITERAL_STARTS = tuple("0123456789.'\"")
_INCOMPLETE_TYPE_NAMES = ("unsigned", "signed", "long", "unsigned long")  # another word may belong to the name


class Literal(NamedTuple):
    """Represents a number, a character, a string, a boolean or a null pointer."""

    text: str


class Name(NamedTuple):
    """Represents the name of a variable, a function or a type."""

    text: str  # with its qualifiers and template arguments


class Unary(NamedTuple):
    """Represents a prefix operator other than `*`."""

    symbol: str
    operand: Node


class Infix(NamedTuple):
    """Represents a binary operator."""

    symbol: str
    left: Node
    right: Node


class Ternary(NamedTuple):
    """Represents `condition ? if_true : if_false`."""

    condition: Node
    if_true: Node
    if_false: Node


class Cast(NamedTuple):
    """Represents a C-style cast or a named cast."""

    type: str
    operand: Node


class Member(NamedTuple):
    """Represents `holder.name`."""

    holder: Node
    name: str  # with its template arguments


class Element(NamedTuple):
    """Represents `holder[subscript]`. `*p` is parsed as `p[0]`, and `p->x` as `p[0].x`."""

    holder: Node
    subscript: str


class Call(NamedTuple):
    """Represents a call, or the construction of a temporary with parentheses or braces."""

    callee: Node
    arguments: tuple[str, ...]


Node = Union[Literal, Name, Unary, Infix, Ternary, Cast, Member, Element, Call, None]  # noqa: UP007


class _Parser:
    """Parses one expression by recursive descent. Raises `MalformedError` on what it does not understand."""

    def __init__(self, text: str) -> None:
        matches = list(TOKEN.finditer(text))
        self._text = text
        # Two empty tokens mark the end, so that looking ahead needs no bounds check.
        self._tokens = [ALTERNATIVE_TOKENS.get(match[0], match[0]) for match in matches] + ["", ""]
        self._starts = [match.start() for match in matches] + [len(text)] * 2
        self._index = 0

    @property
    def next(self) -> str:
        """Returns the next token without consuming it. It is empty at the end of the text."""
        return self._tokens[self._index]

    def _take(self, expected: str = "") -> str:
        token = self.next
        if not token:
            raise MalformedError
        if expected and token != expected:
            raise MalformedError
        self._index += 1
        return token

    def _take_optional(self, *tokens: str) -> None:
        if self._tokens[self._index] in tokens:
            self._index += 1

    def _take_until(self, closer: int) -> str:
        """Consumes the next bracket up to its closer, at `closer`, and returns the text between the two."""
        inside = self._text[self._starts[self._index] + 1 : closer]
        self._index = bisect.bisect_right(self._starts, closer, hi=len(self._starts) - 2)
        return inside

    def _take_bracketed(self) -> str:
        return self._take_until(syntax.closing(self._text, self._starts[self._index]))

    def conditional(self) -> Node:
        condition = self._binary(0)
        if self.next != "?":
            return condition
        self._take()
        if_true = self.conditional()
        self._take(":")
        return Ternary(condition, if_true, self.conditional())

    def _binary(self, lowest: int) -> Node:
        """Parses a chain of binary operators whose precedence is at least `lowest`."""
        left = self._unary()
        while (level := PRECEDENCE.get(self.next, -1)) >= lowest:
            left = Infix(self._take(), left, self._binary(level + 1))
        return left

    def _unary(self) -> Node:
        if self.next in ("!", "~", "-", "+", "&", "*"):
            symbol = self._take()
            operand = self._unary()
            return Element(operand, "0") if symbol == "*" else Unary(symbol, operand)
        if self.next != "(":
            return self._postfix(self._primary())
        inside = self._take_bracketed().strip()
        if self._is_cast(inside):
            return Cast(inside, self._unary())
        return self._postfix(parse(inside))

    def _is_cast(self, inside: str) -> bool:
        """Tells whether the parentheses just consumed, with this text inside, are a C-style cast."""
        if not _TYPE_LIKE.fullmatch(syntax.flattened(inside)):
            return False
        following = self.next
        if is_name(following) or following[:1].isdigit() or following in ("(", "!", "~"):
            return True
        # What follows may be a binary operator, as in `(a) - b`, so the text must be a type for certain.
        bare_type = types.without_qualifiers(inside)
        if bare_type.endswith("*"):
            return True
        return bool(types.built_in(bare_type) and following)

    def _primary(self) -> Node:
        if self.next in ("true", "false", "nullptr", "NULL") or self.next[:1] in _LITERAL_STARTS:
            return Literal(self._take())
        start = self._starts[self._index]
        while True:
            self._take_optional("::")
            name = self._name(start)
            continues_type = name in _INCOMPLETE_TYPE_NAMES and is_name(self.next)
            if self.next != "::" and not continues_type:
                break
        if (cast := _CASTS.fullmatch(name)) and self.next == "(":
            return Cast(cast[1], parse(self._take_bracketed()))
        return Name(name)

    def _name(self, start: int) -> str:
        """Consumes one identifier with its template arguments, and returns the text from `start` to their end."""
        self._take_optional("template", "typename")
        if not is_name(self._take()):
            raise MalformedError
        if self.next == "<" and (closer := syntax.closing_angle(self._text, self._starts[self._index])) is not None:
            inside = syntax.flattened(self._text[self._starts[self._index] + 1 : closer])
            is_comparison = _LOGICAL_OPERATOR.search(inside) or self._text.startswith(">>", closer)
            if not is_comparison and _AFTER_TEMPLATE_ARGUMENTS.match(self._text, closer + 1):
                self._take_until(closer)
        return self._text[start : self._starts[self._index]].strip()

    def _postfix(self, node: Node) -> Node:
        while True:
            if self.next == "[":
                node = Element(node, self._take_bracketed().strip())
            elif self.next in ("(", "{"):
                node = Call(node, tuple(syntax.split_arguments(self._take_bracketed())))
            elif self.next in (".", "->"):
                holder = node if self._take() == "." else Element(node, "0")
                node = Member(holder, self._name(self._starts[self._index]).removeprefix("template").strip())
            else:
                return node


@functools.lru_cache(maxsize=1 << 14)
def parse(text: str) -> Node:
    """Returns the expression's tree, or None if the text is too long or is not one expression."""
    if len(text) > _LONGEST:
        return None
    parser = _Parser(text)
    try:
        node = parser.conditional()
    except MalformedError:
        return None
    return None if parser.next else node
