"""Small tools for reading C++ without parsing it. They work on text whose literals are masked."""

from __future__ import annotations

import functools
import re
import string
from collections.abc import Iterator

from kbuild.project.sources.text import CHARACTER, STRING

NAME = re.compile(r"[A-Za-z_$][\w$]*")
HIDDEN = "\f"
_PARENS = r"\((?:[^()]|\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\))*\)"
_LITERAL = re.compile(rf"({STRING}|{CHARACTER})")
_STRING = re.compile(f"({STRING})")
_ATTRIBUTE = re.compile(
    rf"__(?:(?:launch_bounds|attribute|align|builtin_align|cluster_dims|(?:local_)?maxnreg|block_size)__|declspec)"
    rf"\s*{_PARENS}"
)
_OTHER_NOISE = (
    *((word, re.compile(rf"{word}\s*{_PARENS}")) for word in ("alignas", "_Pragma")),
    ("[[", re.compile(r"\[\[[^\[\]]*\]\]")),
    ("#", re.compile(r"#[^\n]*")),
)
BRACKET = re.compile(r"[(\[{]|([)\]}])")
_ANGLE = re.compile(r"<<=?|<=|->|>=|[<>(\[{)\]};]")
_SEPARATOR = re.compile(r"[,(\[{]|(?<=[\w$])\s*<(?![<=])")
_SPACE = re.compile(r"\s*")
_NAME_CHARACTERS = frozenset(string.ascii_letters + string.digits + "_$")
_BEFORE_A_CONDITION = ("if", "while", "for", "constexpr", "switch")
_BEFORE_AN_EXPRESSION = ("return", "else", "do", "case", "using", "typename", "new")
_SHORTEST_FOUND_QUICKLY = 5
_LONGEST_TEMPLATE_ID = 4000


def _blank(match: re.Match[str]) -> str:
    return HIDDEN * len(match[0])


def masked(text: str) -> str:
    """Blank out the insides of literals with spaces, and attributes and pragmas with `HIDDEN`; the length stays."""
    # Most kernels have no character literal, and a pattern with one first character is much quicker.
    parts = (_LITERAL if "'" in text else _STRING).split(text)
    parts[1::2] = [literal[0].ljust(len(literal) - 1) + literal[0] for literal in parts[1::2]]
    text = "".join(parts)
    for mark, pattern in (("__", _ATTRIBUTE), *_OTHER_NOISE):
        text = pattern.sub(_blank, text) if mark in text else text
    return text


def skip_space(text: str, position: int) -> int:
    match = _SPACE.match(text, position)
    return match.end() if match else position


def skip_space_back(text: str, position: int) -> int:
    while position > 0 and text[position - 1].isspace():
        position -= 1
    return position


def is_name_character(character: str) -> bool:
    return character.isalnum() or character in ("_", "$")


def name_before(text: str, position: int) -> tuple[str, int]:
    """The identifier that ends at `position`, white space aside, and its start."""
    end = start = skip_space_back(text, position)
    while start > 0 and is_name_character(text[start - 1]):
        start -= 1
    return text[start:end], start


@functools.lru_cache(maxsize=8192)
def _whole_word(name: str) -> re.Pattern[str]:
    # The look-behind comes last, so that the search can run on the literal.
    return re.compile(rf"{re.escape(name)}(?![\w$])(?<![\w$]{'.' * len(name)})")


def occurrences(text: str, name: str, start: int = 0, end: int | None = None) -> Iterator[int]:
    end = len(text) if end is None else end
    if len(name) < _SHORTEST_FOUND_QUICKLY:
        if name:
            yield from (match.start() for match in _whole_word(name).finditer(text, start, end))
        return
    while (start := text.find(name, start, end)) >= 0:
        after = start + len(name)
        if text[after : after + 1] not in _NAME_CHARACTERS and text[start - 1 : start] not in _NAME_CHARACTERS:
            yield start
        start = after


def closing(text: str, opening: int) -> int:
    """The bracket that closes the one at `opening`; the end of the text if none does."""
    depth = 0
    for mark in BRACKET.finditer(text, opening):
        depth += -1 if mark[1] else 1
        if depth == 0:
            return mark.start()
    return len(text)


def opening(text: str, closer: int) -> int:
    """The bracket or angle that the one at `closer` closes."""
    opens, closes = ("<", ">") if text[closer] == ">" else ("([{", ")]}")
    depth = 0
    for position in range(closer, max(closer - _LONGEST_TEMPLATE_ID, -1), -1):
        depth += (text[position] in closes) - (text[position] in opens)
        if depth == 0:
            return position
    return closer


def closing_angle(text: str, opener: int) -> int | None:
    """Finds the `>` that closes the `<` at `opener`; None if that is a comparison."""
    depth, position = 0, opener
    while mark := _ANGLE.search(text, position, opener + _LONGEST_TEMPLATE_ID):
        position = mark.end()
        if mark[0] in "([{":
            position = closing(text, mark.start()) + 1
        elif mark[0] in ")]};":
            return None
        elif mark[0] in ("<", ">"):
            depth += 1 if mark[0] == "<" else -1
            if depth == 0:
                return mark.start()
    return None


@functools.lru_cache(maxsize=1 << 12)
def split_arguments(text: str) -> tuple[str, ...]:
    parts, start, position = [], 0, 0
    while mark := _SEPARATOR.search(text, position):
        position = mark.end()
        if mark[0] == ",":
            parts.append(text[start : mark.start()].strip())
            start = position
        elif mark[0][-1] == "<":
            # `a < b, c > d` is two comparisons, unless what follows could follow a template's arguments.
            end = closing_angle(text, position - 1)
            if end is not None and (mark[0] == "<" or not NAME.match(text[end + 1 :].lstrip())):
                position = end + 1
        else:
            position = closing(text, mark.start()) + 1
    last = text[start:].strip()
    return (*parts, last) if last or parts else ()


@functools.lru_cache(maxsize=1 << 12)
def flattened(text: str) -> str:
    """The text with the insides of brackets and of template arguments blanked."""
    parts, done, position = [], 0, 0
    while mark := _SEPARATOR.search(text, position):
        position = mark.end()
        end = None if mark[0] == "," else (closing_angle if mark[0][-1] == "<" else closing)(text, position - 1)
        if end is not None:
            parts += [text[done:position], " " * (end - position)]
            done = position = end
    return "".join(parts) + text[done:]


def _is_block(text: str, brace: int) -> bool:
    """Does this brace open statements, and not the initialiser of a temporary?"""
    word = name_before(text, brace)[0]
    return word in ("else", "do", "try") or not (word or text.endswith(">", 0, skip_space_back(text, brace)))


def postfix_before(text: str, position: int) -> int:
    """The start of the name, with its calls, subscripts, members and qualifiers, that ends at `position`."""
    start = position
    for _ in range(64):
        end = skip_space_back(text, start)
        if end and text[end - 1] in ")]}>" and not text.endswith("->", 0, end):
            start = opening(text, end - 1)
            word = name_before(text, start)[0]
            if start == end - 1 or word in _BEFORE_A_CONDITION or (text[start] == "{" and _is_block(text, start)):
                return end
            if word in _BEFORE_AN_EXPRESSION:
                return start
            if not word and text[start] == "(" and not text.endswith((")", "]", ">"), 0, skip_space_back(text, start)):
                return start
            continue
        word, word_start = name_before(text, end)
        if not word or word in _BEFORE_AN_EXPRESSION:
            break
        start = word_start
        before, before_start = name_before(text, start)
        end = skip_space_back(text, before_start if before == "template" else start)
        joint = next((joint for joint in (".", "->", "::") if text.endswith(joint, 0, end)), None)
        if joint is None:
            break
        start = end - len(joint)
    return start


@functools.lru_cache(maxsize=1 << 12)
def last_name(qualified: str) -> str:
    """The `c` of `a<b>::c<d>`."""
    names = NAME.findall(flattened(qualified))
    return names[-1] if names else ""


@functools.lru_cache(maxsize=1 << 12)
def split_qualified(qualified: str) -> tuple[str, ...]:
    """`a<b::c>::d` as `a<b::c>` and `d`; the first is empty if it starts with `::`."""
    if "::" not in qualified:
        return (qualified.strip(),)
    joints = [match.start() for match in re.finditer("::", flattened(qualified))]
    spans = zip([0, *(joint + 2 for joint in joints)], [*joints, len(qualified)], strict=True)
    return tuple(qualified[start:end].strip().removeprefix("template ").strip() for start, end in spans)
