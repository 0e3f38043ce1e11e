"""The control statements of a function's body, read only along the paths that are asked about."""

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
UNEXPANDED = re.compile(r"_*[A-Z][A-Z0-9_]{2,}\b")
_FOR_THE_DEVICE = re.compile(rf"__device__|\]\s*{UNEXPANDED.pattern}")
_START = operator.attrgetter("start")
_LOOKED_BACK = 4000


class Construct(enum.Enum):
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
    form: Construct
    start: int
    end: int
    header: tuple[int, int] = (0, 0)  # what is in its parentheses; all that precedes a lambda's brace
    branches: tuple[Statement, ...] = ()
    children: list[Statement] | None = None  # once they have been read


def holding(statements: Sequence[Statement], position: int) -> Statement | None:
    index = bisect.bisect_right(statements, position, key=_START) - 1
    return statements[index] if index >= 0 and position < statements[index].end else None


def _body(text: str, start: int, end: int) -> Statement:
    return Statement(Construct.BLOCK if text.startswith("{", start) else Construct.PLAIN, start, end)


class Statements:
    def __init__(self, outline: Outline) -> None:
        self._text = outline.text
        self._closer = outline.braces.closer

    def start_of(self, position: int) -> int:
        """Where the stretch with no `;` and no brace that holds this position starts."""
        window = max(position - _LOOKED_BACK, 0)
        for mark in ";{}":
            window = max(window, self._text.rfind(mark, window, position) + 1)
        return window

    def end_of(self, position: int) -> int:
        """Just after the `;` that ends the plain statement at this position."""
        while (stop := _END_OF_STATEMENT.search(self._text, position)) and stop[0] == "{":
            position = self._closer(stop.start()) + 1
        return len(self._text) if stop is None else stop.end() - (stop[0] == "}")

    def lambda_start(self, brace: int) -> int | None:
        """The `[` of the lambda whose body this brace opens."""
        text, start = self._text, self.start_of(brace)
        arrow = _RETURN_TYPE.search(text, start, brace) if text.find("->", start, brace) >= 0 else None
        position = arrow.start() if arrow else brace
        for _ in range(8):
            word, word_start = syntax.name_before(text, position)
            before = syntax.skip_space_back(text, word_start)
            last = text[before - 1 : before]
            if word in _LAMBDA_WORDS or (last == "]" and UNEXPANDED.fullmatch(word)):
                position = word_start
            elif word or last not in (")", ">", "]"):
                break
            elif last == "]":
                bracket = syntax.opening(text, word_start - 1)
                word, word_start = syntax.name_before(text, bracket)
                is_subscript = (word and word != "return") or text.endswith(("]", ")"), 0, word_start)
                return None if is_subscript and text[bracket + 1] not in "&=" else bracket
            else:
                position = syntax.opening(text, word_start - 1)
        return None

    def _braces(self, brace: int, is_branch: bool) -> Statement:
        end = self._closer(brace) + 1
        word, before = syntax.name_before(self._text, brace)
        if is_branch or word == "try" or (not word and self._text[before - 1] in ";{}:"):
            return Statement(Construct.BLOCK, brace, end)
        if (start := self.lambda_start(brace)) is not None:
            return Statement(Construct.LAMBDA, brace, end, (start, brace))
        return Statement(Construct.BRACES, brace, end)

    def _statement(self, position: int, is_branch: bool = True) -> Statement:
        text, start = self._text, syntax.skip_space(self._text, position)
        control = _CONTROL.match(text, start)
        if control is None:
            return Statement(Construct.PLAIN, start, self.end_of(start))
        if control[0] == "{":
            return self._braces(start, is_branch)
        if control[0] == "do":
            body = self._statement(control.end())
            end = self.end_of(body.end)
            header = (text.find("(", body.end, end) + 1, text.rfind(")", body.end, end))
            return Statement(Construct.DO, start, end, header if header[0] else (end, end), (body,))
        paren = text.find("(", start, start + 200)
        if paren < 0:
            return Statement(Construct.PLAIN, start, control.end())
        header = (paren + 1, syntax.closing(text, paren))
        branches = [self._statement(header[1] + 1)]
        if control[0] == "if" and (otherwise := _ELSE.match(text, branches[0].end)):
            branches.append(self._statement(otherwise.end()))
        form = Construct.CONSTEXPR if "constexpr" in text[start:paren] else Construct(control[0])
        return Statement(form, start, max(branches[-1].end, control.end()), header, tuple(branches))

    def children(self, statement: Statement) -> Sequence[Statement]:
        """The control statements and the braces directly in it; for a control statement, its branches."""
        if statement.branches:
            return statement.branches
        if statement.children is None:
            found, position = [], statement.start + (statement.form is not Construct.PLAIN)
            while control := _CONTROL.search(self._text, position, statement.end):
                child = self._statement(control.start(), is_branch=False)
                # In malformed code a keyword may start no statement, and must not become its own child.
                if child.form is not Construct.PLAIN:
                    found.append(child)
                position = max(child.end if child.form is not Construct.PLAIN else 0, control.end())
            statement.children = found
        return statement.children

    def body(self, function: Definition) -> Statement:
        return function.memo.once(_body, self._text, function.body, function.end)

    def around(self, function: Definition, position: int) -> list[Statement]:
        """The statements that hold this position, from the function's body inwards."""
        found = [self.body(function)]
        while True:
            statement = found[-1]
            is_in_header = statement.branches and statement.header[0] <= position < statement.header[1]
            inner = self.children(Statement(Construct.PLAIN, *statement.header) if is_in_header else statement)
            if (child := holding(inner, position)) is None:
                return found
            found.append(child)

    def is_in_device_lambda(self, function: Definition, position: int) -> bool:
        lambdas = (one for one in self.around(function, position) if one.form is Construct.LAMBDA)
        return any(_FOR_THE_DEVICE.search(self._text, *one.header) for one in lambdas)
