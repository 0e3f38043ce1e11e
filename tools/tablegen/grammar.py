"""Turns the patterns in `candidates.txt` into PTX statements. The top of that file describes their syntax."""

from __future__ import annotations

import itertools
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
    """Holds a choice in a pattern. Choices that share a non-empty `link` all take the option at the same index."""

    link: str
    options: list[Pattern]


Pattern = list["str | Alternatives"]


def _parse(text: str, sets: dict[str, list[Pattern]], position: int = 0) -> tuple[list[Pattern], int]:
    """Parses alternatives up to a `>` or the end of the text. Returns them, and the position where it stopped."""
    options: list[Pattern] = [[]]
    while position < len(text) and text[position] != ">":
        if text[position] == "|":
            options.append([])
            position += 1
        elif (reference := re.compile(r"<(\w+)(\??)>").match(text, position)) and reference[1] in sets:
            choice = Alternatives("", sets[reference[1]])
            options[-1].append(Alternatives("", [[choice], []]) if reference[2] else choice)
            position = reference.end()
        elif opening := re.compile(r"<(?:([a-z])=)?").match(text, position):
            inner, position = _parse(text, sets, opening.end())
            options[-1].append(Alternatives(opening[1] or "", inner))
            position += 1
        elif literal := re.compile(r"[^<>|]+").match(text, position):
            options[-1].append(literal[0])
            position = literal.end()
    return options, position


def load() -> list[Pattern]:
    """Returns a pattern for each line of `candidates.txt` that describes statements."""
    sets: dict[str, list[Pattern]] = {}
    lines = []
    for line in Path(__file__).with_name("candidates.txt").read_text().splitlines():
        if definition := re.fullmatch(r"(\w+) = (.*)", line):
            sets[definition[1]] = _parse(definition[2], sets)[0]
        elif line and not line.startswith("#"):
            lines.append(_parse(line, sets)[0][0])
    return lines


def _all_expansions(pattern: Pattern, links: dict[str, int]) -> Iterator[tuple[str, dict[str, int]]]:
    """Yields each text that the pattern can give, with the index that each link took."""
    if not pattern:
        yield "", links
        return
    first, *rest = pattern
    if isinstance(first, str):
        for tail, final_links in _all_expansions(rest, links):
            yield first + tail, final_links
        return
    indexes = [links[first.link]] if first.link in links else range(len(first.options))
    for index in indexes:
        new_links = {**links, first.link: index} if first.link else links
        yield from _all_expansions(first.options[index] + rest, new_links)


def _random_expansion(pattern: Pattern, links: dict[str, int], rng: random.Random) -> str:
    text = ""
    for part in pattern:
        if isinstance(part, str):
            text += part
            continue
        index = int(rng.random() * len(part.options))
        if part.link:
            index = links.setdefault(part.link, index)
        text += _random_expansion(part.options[index], links, rng)
    return text


def register_for(type_name: str) -> str:
    """Returns a register that can hold a value of this PTX type."""
    if small := _SMALL_FLOAT.fullmatch(type_name):
        exponent, mantissa, padding, count = small.groups()
        is_nibble = exponent == "2" and mantissa == "1" and not padding
        element_bits = 4 if is_nibble else 8
        return REGISTER_OF_WIDTH.get(str(element_bits * int(count or 1)), "rb0")
    width = ptx.type_width(type_name) or ""
    return "rs0" if width == "8" else REGISTER_OF_WIDTH.get(width, "r0")


def _statement(line: str) -> str:
    """Turns an expanded line into a statement, with registers in the place of its placeholders."""
    name, modifiers, operands = [*line.split(" ", 2), ""][:3]
    modifiers = modifiers.strip("-")
    words = modifiers.split(".")
    types = [word for word in words if ptx.modifier_class(word) == "type"] or ["b32"]
    length = next((word[1:] for word in words if word in ("v2", "v4", "v8")), None)

    def fill(match: re.Match[str]) -> str:
        placeholder, count = match.groups()
        if not count and placeholder[0] == "V":
            count = length
        if placeholder in _PLACEHOLDERS:
            register = _PLACEHOLDERS[placeholder]
        else:
            type_number = min(int(placeholder[1]), len(types))
            register = register_for(types[type_number - 1])
        return "{" + ", ".join([register] * int(count)) + "}" if count else register

    return f"{name}{modifiers} {_PLACEHOLDER.sub(fill, operands).replace('/', '|')}".rstrip() + ";"


def sample(pattern: Pattern, count: int, rng: random.Random) -> list[str]:
    """Draws `count` random statements from the pattern, and returns the distinct ones."""
    return sorted(map(_statement, {_random_expansion(pattern, {}, rng) for _ in range(count)}))


def expand(pattern: Pattern, limit: int, rng: random.Random) -> list[str]:
    """Returns all of the pattern's statements, or up to `limit` random ones if it has more."""
    lines = [line for line, _ in itertools.islice(_all_expansions(pattern, {}), limit + 1)]
    if len(lines) > limit:
        return sample(pattern, limit, rng)
    return sorted(map(_statement, set(lines)))


def instruction_names(patterns: list[Pattern]) -> set[str]:
    names = set()
    for pattern in patterns:
        end = next(index for index, part in enumerate(pattern) if isinstance(part, str) and " " in part)
        names |= {line.split(" ")[0] for line, _ in _all_expansions(pattern[: end + 1], {})}
    return names
