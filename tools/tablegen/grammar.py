"""Turns `candidates.txt` into PTX statements."""

from __future__ import annotations

import random
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from kbuild.cuda import ptx

REGISTER_OF_WIDTH = {"8": "rb0", "16": "rs0", "32": "r0", "64": "rd0", "128": "rq0", "pred": "p0"}
WIDTHS = {register[:-1]: width for width, register in REGISTER_OF_WIDTH.items()}
WIDTHS_WITH_FLOATS = {**WIDTHS, "f": "32", "fd": "64"}
_PLACEHOLDERS = {"B": "rb0", "H": "rs0", "R": "r0", "L": "rd0", "Q": "rq0", "P": "p0", "A": "[rd0]", "S": "[r0]"}
_PLACEHOLDER = re.compile(r"\b([BHRLQPAS]|[TV]\d)\b(?:\*(\d+))?")
_SMALL_FLOAT = re.compile(r"(?:u?e(\d)m(\d)(p4)?|s2f6)(?:x(\d))?")


class Alternatives(NamedTuple):
    link: str
    options: list[Pattern]


Pattern = list["str | Alternatives"]


def _parse(text: str, sets: dict[str, list[Pattern]], position: int = 0) -> tuple[list[Pattern], int]:
    options: list[Pattern] = [[]]
    while position < len(text) and text[position] != ">":
        if text[position] == "|":
            options.append([])
            position += 1
        elif (named := re.compile(r"<(\w+)(\??)>").match(text, position)) and named[1] in sets:
            choice = Alternatives("", sets[named[1]])
            options[-1].append(Alternatives("", [[choice], []]) if named[2] else choice)
            position = named.end()
        elif opening := re.compile(r"<(?:([a-z])=)?").match(text, position):
            inner, position = _parse(text, sets, opening.end())
            options[-1].append(Alternatives(opening[1] or "", inner))
            position += 1
        elif literal := re.compile(r"[^<>|]+").match(text, position):
            options[-1].append(literal[0])
            position = literal.end()
    return options, position


def load() -> list[Pattern]:
    sets: dict[str, list[Pattern]] = {}
    lines = []
    for line in Path(__file__).with_name("candidates.txt").read_text().splitlines():
        if definition := re.fullmatch(r"(\w+) = (.*)", line):
            sets[definition[1]] = _parse(definition[2], sets)[0]
        elif line and not line.startswith("#"):
            lines.append(_parse(line, sets)[0][0])
    return lines


def _every(pattern: Pattern, links: dict[str, int]) -> Iterator[tuple[str, dict[str, int]]]:
    if not pattern:
        yield "", links
        return
    first, rest = pattern[0], pattern[1:]
    if isinstance(first, str):
        yield from ((first + tail, after) for tail, after in _every(rest, links))
        return
    for index in [links[first.link]] if first.link in links else range(len(first.options)):
        chosen = {**links, first.link: index} if first.link else links
        yield from _every(first.options[index] + rest, chosen)


def _any(pattern: Pattern, links: dict[str, int], dice: random.Random) -> str:
    text = ""
    for part in pattern:
        if isinstance(part, str):
            text += part
            continue
        index = int(dice.random() * len(part.options))
        text += _any(part.options[links.setdefault(part.link, index) if part.link else index], links, dice)
    return text


def register_for(type_name: str) -> str:
    """A register that can hold a value of this PTX type."""
    if small := _SMALL_FLOAT.fullmatch(type_name):
        nibble = small[1] == "2" and small[2] == "1" and not small[3]
        return REGISTER_OF_WIDTH.get(str((4 if nibble else 8) * int(small[4] or 1)), "rb0")
    width = ptx.type_width(type_name) or ""
    return "rs0" if width == "8" else REGISTER_OF_WIDTH.get(width, "r0")


def _statement(line: str) -> str:
    name, modifiers, operands = [*line.split(" ", 2), ""][:3]
    modifiers = modifiers.strip("-")
    words = modifiers.split(".")
    types = [word for word in words if ptx.modifier_class(word) == "type"] or ["b32"]
    length = next((word[1:] for word in words if word in ("v2", "v4", "v8")), None)

    def filled(match: re.Match[str]) -> str:
        mark, count = match[1], match[2] or (length if match[1][0] == "V" else None)
        register = _PLACEHOLDERS.get(mark) or register_for(types[min(int(mark[1]), len(types)) - 1])
        return "{" + ", ".join([register] * int(count)) + "}" if count else register

    return f"{name}{modifiers} {_PLACEHOLDER.sub(filled, operands).replace('/', '|')}".rstrip() + ";"


def sample(pattern: Pattern, count: int, dice: random.Random) -> list[str]:
    return sorted(map(_statement, {_any(pattern, {}, dice) for _ in range(count)}))


def expand(pattern: Pattern, limit: int, dice: random.Random) -> list[str]:
    """All of a line's statements, or `limit` random ones if it has more."""
    lines = [line for _, (line, _) in zip(range(limit + 1), _every(pattern, {}), strict=False)]
    return sorted(map(_statement, set(lines))) if len(lines) <= limit else sample(pattern, limit, dice)


def instruction_names(patterns: list[Pattern]) -> set[str]:
    names = set()
    for pattern in patterns:
        end = next(index for index, part in enumerate(pattern) if isinstance(part, str) and " " in part)
        names |= {line.split(" ")[0] for line, _ in _every(pattern[: end + 1], {})}
    return names
