"""Finds what replaces each removed name.

The candidates come from the deprecation notice in the name's last header. One counts if the table of names shows that
every later release has it.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from kbuild.cuda import catalog, releases
from kbuild.cuda.catalog import Part
from kbuild.cuda.names import declared_anywhere
from kbuild.cuda.releases import ReleaseSet
from kbuild.nvcc.toolkits.toolkit import Toolkit
from kbuild.project.sources import text as source_text
from tablegen import common
from tablegen.frontend import FrontEnd

_ADVICE = re.compile(
    r"(?:\b[Uu]se|replaced (?:by|with)|superseded by|in favou?r of)(?:[\s*/!`]|\\(?:ref|p)\b)+(?:::)?(\w+(?:::\w+)*)"
    r"|DEPRECATED\w*\(\s*(\w+)\s*\)"
)
_DEPRECATION = re.compile(r"deprecated.{0,400}", re.I | re.S)


@functools.cache
def _statements(path: Path) -> list[tuple[str, str]]:
    """Cuts a header into the heads of its declarations: each one's code, and its text with the comments before it.

    The survey cannot serve here: it reads preprocessed text, which has lost the comments that hold most advice.
    """
    text = path.read_bytes().decode("latin-1")
    code = re.sub(source_text.STRING, lambda match: " " * len(match[0]), source_text.clean(text))
    return [(match[0], text[match.start() : match.end()]) for match in re.finditer(r"[^;{}]+", code)]


def _declares(code: str, word: str) -> bool:
    """Tells whether the head of a declaration declares this word."""
    if word not in code:
        return False
    stripped = re.sub(
        r"^\s*#.*|\btemplate\s*<[^;{}]*?>\s*$|\w*(?:DEPRECATED|deprecated)\w*(?:\s*\([^()]*\))?", "", code, flags=re.M
    )
    return re.match(rf"[^(=]*?(?<![\w:]){word}\s*(?:[(=]|:(?!:)|$)", stripped) is not None


def _advised_names(path: Path, word: str) -> Iterator[str]:
    """Yields the first replacement that each of the word's deprecation notices in the header names."""
    for code, text in _statements(path):
        if _declares(code, word):
            for deprecation in _DEPRECATION.findall(text):
                if advice := _ADVICE.search(deprecation):
                    in_prose, in_macro = advice.groups()
                    yield in_prose or in_macro


def _successors(name: str, paths: Iterable[Path], later: ReleaseSet) -> set[str]:
    """Returns the replacements for the name that these headers advise, and that all the `later` releases have."""
    namespace, _, word = name.rpartition("::")
    candidates = set()
    for path in paths:
        for advised_name in _advised_names(path, word):
            candidates |= {advised_name, f"{namespace}::{advised_name}"}
    return {candidate for candidate in candidates if not later - declared_anywhere(candidate)}


def generate(toolkits: Sequence[Toolkit]) -> None:
    """Writes the successor of each removed name that has exactly one."""
    fronts = {toolkit.release: FrontEnd(toolkit, toolkits) for toolkit in toolkits}
    table = {}
    for name, homes in sorted(pair for part in Part for pair in catalog.for_part(part).homes.items()):
        last = declared_anywhere(name).newest
        later = releases.everything().after(last)
        if not later:
            continue
        paths = filter(None, (fronts[last].shipped.get(home.file) for home in homes if last in home.releases))
        successors = _successors(name, paths, later)
        if len(successors) == 1:
            table[name] = successors.pop()
    common.write_table("successors", table)
