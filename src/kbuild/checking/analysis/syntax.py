"""Provides small tools for reading C++ without parsing it. They work on text that `masked` has blanked."""

from __future__ import annotations

import functools
import re
import string
from collections.abc import Iterator

from kbuild.project.sources.text import CHARACTER, STRING

NAME = re.compile(r"[A-Za-z_$][\w$]*")
HIDDEN = "\f"  # replaces attributes and pragmas; it counts as white space, but can be told from a space
_PARENS = r"\((?:[^()]|\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\))*\)"
_LITERAL = re.compile(rf"({STRING}|{CHARACTER})")
_STRING = re.compile(f"({STRING})")
_ATTRIBUTE = re.compile(
    rf"__(?:(?:launch_bounds|attribute|align|builtin_align|cluster_dims|(?:local_)?maxnreg|block_size)__|declspec)"
    rf"\s*{_PARENS}"
)
# Each pattern follows a substring that all its matches hold, which is quicker to search for.
_PATTERNS_TO_HIDE = (
    ("__", _ATTRIBUTE),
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
# A shorter name occurs inside other words so often that a regular expression is quicker than `str.find`.
_SHORTEST_FOUND_QUICKLY = 5
_LONGEST_TEMPLATE_ID = 4000


def _blank(match: re.Match[str]) -> str:
    return HIDDEN * len(match[0])


def masked(text: str) -> str:
    """Fills literals with spaces, and replaces attributes and pragmas with `HIDDEN`. Offsets do not change."""
    # Most kernels have no character literal, and a pattern with one first character is much quicker.
    parts = (_LITERAL if "'" in text else _STRING).split(text)
    parts[1::2] = [literal[0].ljust(len(literal) - 1) + literal[0] for literal in parts[1::2]]
    text = "".join(parts)
    for mark, pattern in _PATTERNS_TO_HIDE:
        if mark in text:
            text = pattern.sub(_blank, text)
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
    """Returns the identifier that ends at `position`, ignoring white space, and the position where it starts."""
    end = start = skip_space_back(text, position)
    while start > 0 and is_name_character(text[start - 1]):
        start -= 1
    return text[start:end], start


@functools.lru_cache(maxsize=8192)
def _whole_word(name: str) -> re.Pattern[str]:
    # The look-behind comes last, so that the search can run on the literal.
    return re.compile(rf"{re.escape(name)}(?![\w$])(?<![\w$]{'.' * len(name)})")


def occurrences(text: str, name: str, start: int = 0, end: int | None = None) -> Iterator[int]:
    """Yields each position where the name occurs as a whole word."""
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
    """Returns the position of the bracket that closes the bracket at `opening`, or the end of the text."""
    depth = 0
    for mark in BRACKET.finditer(text, opening):
        depth += -1 if mark[1] else 1
        if depth == 0:
            return mark.start()
    return len(text)


def opening(text: str, closer: int) -> int:
    """Returns the position of the bracket or `<` that matches the one at `closer`, or `closer` if none is near."""
    opens, closes = ("<", ">") if text[closer] == ">" else ("([{", ")]}")
    depth = 0
    for position in range(closer, max(closer - _LONGEST_TEMPLATE_ID, -1), -1):
        character = text[position]
        if character in closes:
            depth += 1
        elif character in opens:
            depth -= 1
        if depth == 0:
            return position
    return closer


def closing_angle(text: str, opener: int) -> int | None:
    """Returns the position of the `>` that closes the `<` at `opener`, or None if the `<` is a comparison."""
    depth = 0
    position = opener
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
    """Splits a list of arguments at the commas that are outside brackets and template arguments."""
    parts = []
    start = position = 0
    while mark := _SEPARATOR.search(text, position):
        position = mark.end()
        if mark[0] == ",":
            parts.append(text[start : mark.start()].strip())
            start = position
        elif mark[0][-1] == "<":
            # `a < b, c > d` is two comparisons, unless what follows could follow a template's arguments.
            end = closing_angle(text, position - 1)
            if end is None:
                continue
            if mark[0] == "<" or not NAME.match(text[end + 1 :].lstrip()):
                position = end + 1
        else:
            position = closing(text, mark.start()) + 1
    last = text[start:].strip()
    return (*parts, last) if last or parts else ()


@functools.lru_cache(maxsize=1 << 12)
def flattened(text: str) -> str:
    """Returns the text with the insides of brackets and of template arguments blanked."""
    parts = []
    done = position = 0
    while mark := _SEPARATOR.search(text, position):
        position = mark.end()
        if mark[0] == ",":
            continue
        end = closing_angle(text, position - 1) if mark[0][-1] == "<" else closing(text, position - 1)
        if end is not None:
            parts += [text[done:position], " " * (end - position)]
            done = position = end
    return "".join(parts) + text[done:]


def _is_block(text: str, brace: int) -> bool:
    """Tells whether this brace opens a block of statements, and not the initialiser of a temporary."""
    word = name_before(text, brace)[0]
    if word:
        return word in ("else", "do", "try")
    return not text.endswith(">", 0, skip_space_back(text, brace))


def postfix_before(text: str, position: int) -> int:
    """Returns the start of the postfix expression that ends at `position`.

    That is a name with its qualifiers, calls, subscripts and members, such as `a::b(c)[d].e`.
    """
    start = position
    for _ in range(64):
        end = skip_space_back(text, start)
        if end and text[end - 1] in ")]}>" and not text.endswith("->", 0, end):
            start = opening(text, end - 1)
            word = name_before(text, start)[0]
            is_unmatched = start == end - 1
            if is_unmatched or word in _BEFORE_A_CONDITION:
                return end
            if text[start] == "{" and _is_block(text, start):
                return end
            if word in _BEFORE_AN_EXPRESSION:
                return start
            if not word and text[start] == "(":
                is_call = text.endswith((")", "]", ">"), 0, skip_space_back(text, start))
                if not is_call:
                    return start
            continue
        word, word_start = name_before(text, end)
        if not word or word in _BEFORE_AN_EXPRESSION:
            break
        start = word_start
        previous_word, previous_start = name_before(text, start)
        end = skip_space_back(text, previous_start if previous_word == "template" else start)
        if text.endswith(".", 0, end):
            start = end - 1
        elif text.endswith(("->", "::"), 0, end):
            start = end - 2
        else:
            break
    return start


@functools.lru_cache(maxsize=1 << 12)
def last_name(qualified: str) -> str:
    """Returns the last name outside template arguments: the `c` of `a<b>::c<d>`."""
    names = NAME.findall(flattened(qualified))
    return names[-1] if names else ""


@functools.lru_cache(maxsize=1 << 12)
def split_qualified(qualified: str) -> tuple[str, ...]:
    """Splits `a<b::c>::d` into `a<b::c>` and `d`. The first part is empty if the name starts with `::`."""
    if "::" not in qualified:
        return (qualified.strip(),)
    separators = [match.start() for match in re.finditer("::", flattened(qualified))]
    starts = [0, *(separator + 2 for separator in separators)]
    spans = zip(starts, [*separators, len(qualified)], strict=True)
    return tuple(qualified[start:end].strip().removeprefix("template ").strip() for start, end in spans)
