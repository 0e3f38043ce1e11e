"""Finds what replaces each removed name: its last header's advice proposes, and the table of names judges."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from kbuild.cuda import catalog, releases
from kbuild.cuda.catalog import Part
from kbuild.cuda.names import declared_anywhere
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
    code = re.sub(source_text.STRING, lambda found: " " * len(found[0]), source_text.clean(text))
    return [(found[0], text[slice(*found.span())]) for found in re.finditer(r"[^;{}]+", code)]


def _declares(code: str, word: str) -> bool:
    if word not in code:
        return False
    bare = re.sub(
        r"^\s*#.*|\btemplate\s*<[^;{}]*?>\s*$|\w*(?:DEPRECATED|deprecated)\w*(?:\s*\([^()]*\))?", "", code, flags=re.M
    )
    return re.match(rf"[^(=]*?(?<![\w:]){word}\s*(?:[(=]|:(?!:)|$)", bare) is not None


def _advised(path: Path, word: str) -> Iterator[str]:
    for code, text in _statements(path):
        if _declares(code, word):
            for deprecation in _DEPRECATION.findall(text):
                yield from (prose or in_a_macro for prose, in_a_macro in _ADVICE.findall(deprecation)[:1])


def generate(toolkits: Sequence[Toolkit]) -> None:
    fronts = {toolkit.release: FrontEnd(toolkit, toolkits) for toolkit in toolkits}
    table = {}
    for name, homes in sorted(pair for part in Part for pair in catalog.of(part).homes.items()):
        last = declared_anywhere(name).newest
        if not (later := releases.everything().after(last)):
            continue
        space, _, word = name.rpartition("::")
        paths = filter(None, (fronts[last].shipped.get(home.file) for home in homes if last in home.releases))
        advised = (one for path in paths for one in _advised(path, word))
        meant = (whole for one in advised for whole in (one, f"{space}::{one}") if not later - declared_anywhere(whole))
        if len(found := set(meant)) == 1:
            (table[name],) = found
    common.write_table("successors", table)
