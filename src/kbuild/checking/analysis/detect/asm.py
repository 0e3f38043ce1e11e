"""Finds inline `asm` statements in C++ text and reads their PTX."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator
from typing import NamedTuple

from kbuild.project.sources.text import CHARACTER, SHOW_RAW, STRING

# Starts with a literal, which makes the search fast; `find` checks what comes before it.
ASM = re.compile(rf"asm(?:__)?\b\s*(?:(?:__)?(?:volatile|inline)(?:__)?\s*)*\(\s*((?:{STRING}\s*)*)([:)]?)")
_STRING = re.compile(STRING)
_ESCAPE = re.compile(r"\\(x[0-9a-fA-F]{1,2}|[0-7]{1,3}|.)")
_CONTROL = {"n": "\n", "t": "\t", "r": "\r"}
_OPERAND_MARK = re.compile(rf"{STRING}|{CHARACTER}|[()]")
_WIDTH_OF_CONSTRAINT = {"h": "16", "r": "32", "f": "32", "l": "64", "d": "64", "q": "128", "n": "imm"}


class Operand(NamedTuple):
    constraint: str
    expression: str
    is_output: bool


class InlineAsm(NamedTuple):
    start: int  # of the keyword
    literals_at: int
    literals: str  # the adjacent string literals as written
    complete: bool  # false if something other than a literal is part of the template


def find(code: str, start: int = 0, end: int | None = None) -> Iterator[InlineAsm]:
    for match in ASM.finditer(code, start, len(code) if end is None else end):
        keyword = match.start()
        if code.endswith("__", 0, keyword):
            keyword -= 2
        before = code[keyword - 1 : keyword]
        if not (before.isalnum() or before in ("_", ".")):
            yield InlineAsm(keyword, match.start(1), match[1], bool(match[1] and match[2]))


def _unescaped(match: re.Match[str]) -> str:
    body = match[1]
    if len(body) > 1 or body.isdigit():
        return chr(int(body[1:], 16) if body[0] == "x" else int(body, 8) & 0xFF) if body not in "89" else body
    return _CONTROL.get(body, body)


@functools.lru_cache(maxsize=4096)
def template(literals: str) -> str:
    """The text of the template; `%%` is still doubled."""
    text = "".join(literal[1:-1] for literal in _STRING.findall(literals))
    return _ESCAPE.sub(_unescaped, text).translate(SHOW_RAW)


def written_at(literals: str, offset: int) -> int:
    """Where the template's character number `offset` stands among the literals."""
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
    """The outputs and then the inputs, in the order that `%0`, `%1`... count them."""
    found, depth, constraint, opened = [], 0, "", 0
    for mark in _OPERAND_MARK.finditer(code, asm.literals_at + len(asm.literals)):
        if mark[0] == "(":
            depth += 1
            opened = mark.end() if depth == 1 else opened
        elif mark[0] == ")":
            depth -= 1
            if depth < 0:
                break
            if depth == 0:
                is_output = "=" in constraint or "+" in constraint
                found.append(Operand(constraint.strip('"=+&'), code[opened : mark.start()], is_output))
        elif depth == 0:
            constraint = mark[0]
    return found


def widths(found: list[Operand]) -> dict[str, str]:
    result: dict[str, str] = {}
    for index, operand in enumerate(found):
        if width := _WIDTH_OF_CONSTRAINT.get(operand.constraint) or result.get(f"%{operand.constraint}"):
            result[f"%{index}"] = width
    return result
