"""Finds inline `asm` statements in C++ text and reads their PTX."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator
from typing import NamedTuple

from kbuild.project.sources.text import CHARACTER, SHOW_RAW, STRING

# The pattern starts with a literal, which makes the search fast. `find` checks what comes before a match.
_ASM = re.compile(rf"asm(?:__)?\b\s*(?:(?:__)?(?:volatile|inline)(?:__)?\s*)*\(\s*((?:{STRING}\s*)*)([:)]?)")
_STRING = re.compile(STRING)
_ESCAPE = re.compile(r"\\(x[0-9a-fA-F]{1,2}|[0-7]{1,3}|.)")
_CONTROL = {"n": "\n", "t": "\t", "r": "\r"}
_OPERAND_MARK = re.compile(rf"{STRING}|{CHARACTER}|[()]")
_WIDTH_OF_CONSTRAINT = {"h": "16", "r": "32", "f": "32", "l": "64", "d": "64", "q": "128", "n": "imm"}


class Operand(NamedTuple):
    """Holds one operand of an `asm` statement, such as `"=r"(x)`."""

    constraint: str
    expression: str
    is_output: bool


class InlineAsm(NamedTuple):
    """Locates an `asm` statement. Its *template* is the PTX text in its string literals."""

    start: int  # of the keyword
    literals_at: int
    literals: str  # the adjacent string literals as written
    complete: bool  # false if something other than a literal is part of the template

    @property
    def literals_end(self) -> int:
        return self.literals_at + len(self.literals)


def find(code: str, start: int = 0, end: int | None = None) -> Iterator[InlineAsm]:
    """Yields the `asm` statements between two offsets."""
    for match in _ASM.finditer(code, start, len(code) if end is None else end):
        keyword = match.start()
        if code.endswith("__", 0, keyword):
            keyword -= 2
        before = code[keyword - 1 : keyword]
        if not (before.isalnum() or before in ("_", ".")):
            yield InlineAsm(keyword, match.start(1), match[1], bool(match[1] and match[2]))


def _unescaped(match: re.Match[str]) -> str:
    body = match[1]
    if len(body) == 1 and not body.isdigit():
        return _CONTROL.get(body, body)
    if body in ("8", "9"):
        return body
    if body[0] == "x":
        return chr(int(body[1:], 16))
    return chr(int(body, 8) & 0xFF)


@functools.lru_cache(maxsize=4096)
def template(literals: str) -> str:
    """Joins and unescapes the literals. `%%` stays doubled."""
    text = "".join(literal[1:-1] for literal in _STRING.findall(literals))
    return _ESCAPE.sub(_unescaped, text).translate(SHOW_RAW)


def offset_in_literals(literals: str, offset: int) -> int:
    """Converts an offset in the template to an offset in the literals as they are written."""
    for literal in _STRING.finditer(literals):
        length = len(_ESCAPE.sub("x", literal[0])) - 2
        if offset < length:
            position = literal.start() + 1
            for _ in range(offset):
                escape = _ESCAPE.match(literals, position)
                position = escape.end() if escape else position + 1
            return position
        offset -= length
    return 0


def operands(code: str, asm: InlineAsm) -> list[Operand]:
    """Returns the outputs and then the inputs, in the order that `%0`, `%1`... count them."""
    result = []
    depth = expression_start = 0
    constraint = ""
    for mark in _OPERAND_MARK.finditer(code, asm.literals_end):
        if mark[0] == "(":
            depth += 1
            if depth == 1:
                expression_start = mark.end()
        elif mark[0] == ")":
            depth -= 1
            if depth < 0:
                break
            if depth == 0:
                is_output = "=" in constraint or "+" in constraint
                result.append(Operand(constraint.strip('"=+&'), code[expression_start : mark.start()], is_output))
        elif depth == 0:
            constraint = mark[0]
    return result


def widths(asm_operands: list[Operand]) -> dict[str, str]:
    """Maps `%0`, `%1`... to a width in bits, or to "imm". A constraint such as "0" takes that operand's width."""
    result: dict[str, str] = {}
    for index, operand in enumerate(asm_operands):
        if width := _WIDTH_OF_CONSTRAINT.get(operand.constraint) or result.get(f"%{operand.constraint}"):
            result[f"%{index}"] = width
    return result
