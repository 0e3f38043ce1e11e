"""Parses the control statements of a function's body, only along the paths that are asked about."""

from __future__ import annotations

import bisect
import enum
import operator
import re
from collections.abc import Sequence
from dataclasses import dataclass

from kbuild.checking.analysis import syntax
from kbuild.checking.analysis.reach.definitions import Definition
from kbuild.checking.analysis.reach.outline import Outline

_CONTROL = re.compile(r"\{|\b(?:if|for|while|switch|do)\b")
_ELSE = re.compile(r"\s*else\b")
_END_OF_STATEMENT = re.compile(r"[;{}]")
_RETURN_TYPE = re.compile(r"->[\w\s:<>,*&]*$|->\s*decltype\s*\(.*\)\s*$", re.S)
_LAMBDA_WORDS = ("mutable", "constexpr", "noexcept", "__device__", "__host__")
# A macro of a header that was not read, such as PyTorch's GPU_LAMBDA. It may stand for `__device__`.
UNEXPANDED_MACRO = re.compile(r"_*[A-Z][A-Z0-9_]{2,}\b")
_FOR_THE_DEVICE = re.compile(rf"__device__|\]\s*{UNEXPANDED_MACRO.pattern}")
_START = operator.attrgetter("start")
_LONGEST_STATEMENT = 4000
_LONGEST_BEFORE_CONDITION = 200
_MOST_LAMBDA_PARTS = 8


class Construct(enum.Enum):
    """Tells what sort of statement a `Statement` is. The values appear in messages."""

    BLOCK = "{"
    IF = "if"
    CONSTEXPR = "if constexpr"
    FOR = "for"
    WHILE = "while"
    DO = "do"
    SWITCH = "switch"
    PLAIN = "plain"
    LAMBDA = "lambda"
    BRACES = "braces"  # of an initialiser or a local class


LOOPS = (Construct.FOR, Construct.WHILE, Construct.DO)


@dataclass(eq=False, slots=True)
class Statement:
    """Describes a statement, or a pair of braces inside one, by its offsets in the unit's text."""

    form: Construct
    start: int
    end: int
    header: tuple[int, int] = (0, 0)  # the span inside its parentheses; for a lambda, from `[` to the body
    branches: tuple[Statement, ...] = ()  # the body of a control statement, then its `else` branch
    children: list[Statement] | None = None  # None until they have been parsed


def statement_at(statements: Sequence[Statement], position: int) -> Statement | None:
    """Returns the statement that contains the position, from a sequence in the order of the text."""
    index = bisect.bisect_right(statements, position, key=_START) - 1
    return statements[index] if index >= 0 and position < statements[index].end else None


def _body_statement(text: str, start: int, end: int) -> Statement:
    return Statement(Construct.BLOCK if text.startswith("{", start) else Construct.PLAIN, start, end)


class Statements:
    """Finds the statements in the functions of one unit."""

    def __init__(self, outline: Outline) -> None:
        self._text = outline.text
        self._closing_brace = outline.braces.closer

    def start_of(self, position: int) -> int:
        """Returns the position after the last `;` or brace before this position."""
        start = max(position - _LONGEST_STATEMENT, 0)
        for mark in ";{}":
            start = max(start, self._text.rfind(mark, start, position) + 1)
        return start

    def end_of(self, position: int) -> int:
        """Returns the position after the `;` that ends the plain statement here, or that of a `}` that comes first."""
        while (stop := _END_OF_STATEMENT.search(self._text, position)) and stop[0] == "{":
            position = self._closing_brace(stop.start()) + 1
        if stop is None:
            return len(self._text)
        return stop.start() if stop[0] == "}" else stop.end()

    def lambda_start(self, brace: int) -> int | None:
        """Returns the position of the `[` of the lambda whose body this brace opens, or None if it is no lambda."""
        text = self._text
        start = self.start_of(brace)
        return_type = _RETURN_TYPE.search(text, start, brace) if text.find("->", start, brace) >= 0 else None
        position = return_type.start() if return_type else brace
        # Step backwards over the specifiers, the parameters and the template parameters, to the captures.
        for _ in range(_MOST_LAMBDA_PARTS):
            word, word_start = syntax.name_before(text, position)
            before = syntax.skip_space_back(text, word_start)
            previous = text[before - 1 : before]
            is_macro_after_captures = previous == "]" and UNEXPANDED_MACRO.fullmatch(word)
            if word in _LAMBDA_WORDS or is_macro_after_captures:
                position = word_start
            elif word or previous not in (")", ">", "]"):
                break
            elif previous == "]":
                bracket = syntax.opening(text, word_start - 1)
                return None if self._is_subscript(bracket) else bracket
            else:
                position = syntax.opening(text, word_start - 1)
        return None

    def _is_subscript(self, bracket: int) -> bool:
        """Tells whether this `[` opens a subscript, as opposed to a lambda's captures."""
        word, word_start = syntax.name_before(self._text, bracket)
        follows_operand = word not in ("", "return") or self._text.endswith(("]", ")"), 0, word_start)
        return follows_operand and self._text[bracket + 1] not in "&="

    def _parse_braces(self, brace: int, is_branch: bool) -> Statement:
        """Parses the block, the lambda's body or the other pair of braces that this brace opens."""
        end = self._closing_brace(brace) + 1
        word, word_start = syntax.name_before(self._text, brace)
        starts_statement = not word and self._text[word_start - 1] in ";{}:"
        if is_branch or word == "try" or starts_statement:
            return Statement(Construct.BLOCK, brace, end)
        if (start := self.lambda_start(brace)) is not None:
            return Statement(Construct.LAMBDA, brace, end, (start, brace))
        return Statement(Construct.BRACES, brace, end)

    def _parse_statement(self, position: int, is_branch: bool = True) -> Statement:
        """Parses the statement at this position. `is_branch` says that it is the body of a control statement."""
        text = self._text
        start = syntax.skip_space(text, position)
        control = _CONTROL.match(text, start)
        if control is None:
            return Statement(Construct.PLAIN, start, self.end_of(start))
        if control[0] == "{":
            return self._parse_braces(start, is_branch)
        if control[0] == "do":
            body = self._parse_statement(control.end())
            end = self.end_of(body.end)
            paren = text.find("(", body.end, end)
            header = (paren + 1, text.rfind(")", body.end, end)) if paren >= 0 else (end, end)
            return Statement(Construct.DO, start, end, header, (body,))
        paren = text.find("(", start, start + _LONGEST_BEFORE_CONDITION)
        if paren < 0:
            return Statement(Construct.PLAIN, start, control.end())
        header = (paren + 1, syntax.closing(text, paren))
        branches = [self._parse_statement(header[1] + 1)]
        if control[0] == "if" and (else_keyword := _ELSE.match(text, branches[0].end)):
            branches.append(self._parse_statement(else_keyword.end()))
        form = Construct.CONSTEXPR if "constexpr" in text[start:paren] else Construct(control[0])
        return Statement(form, start, max(branches[-1].end, control.end()), header, tuple(branches))

    def children(self, statement: Statement) -> Sequence[Statement]:
        """Returns a control statement's branches, or the control statements and braces directly in any other."""
        if statement.branches:
            return statement.branches
        if statement.children is None:
            children = []
            position = statement.start
            if statement.form is not Construct.PLAIN:
                position += 1  # past its own brace
            while control := _CONTROL.search(self._text, position, statement.end):
                child = self._parse_statement(control.start(), is_branch=False)
                position = control.end()
                # In malformed code a keyword may start no statement, and must not become its own child.
                if child.form is not Construct.PLAIN:
                    children.append(child)
                    position = max(child.end, position)
            statement.children = children
        return statement.children

    def body(self, function: Definition) -> Statement:
        return function.memo.once(_body_statement, self._text, function.body, function.end)

    def around(self, function: Definition, position: int) -> list[Statement]:
        """Returns the statements that contain this position, from the function's body inwards."""
        chain = [self.body(function)]
        while True:
            statement = chain[-1]
            is_in_header = statement.branches and statement.header[0] <= position < statement.header[1]
            children = self.children(Statement(Construct.PLAIN, *statement.header) if is_in_header else statement)
            if (child := statement_at(children, position)) is None:
                return chain
            chain.append(child)

    def is_in_device_lambda(self, function: Definition, position: int) -> bool:
        """Tells whether the position is inside a lambda that is, or may be, marked `__device__`."""
        return any(
            statement.form is Construct.LAMBDA and _FOR_THE_DEVICE.search(self._text, *statement.header)
            for statement in self.around(function, position)
        )
