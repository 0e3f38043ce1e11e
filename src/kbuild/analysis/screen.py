"""The cheap pass: could this live text hold anything that a closer look would report?

It may say yes in vain. It must never say no wrongly.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from typing import NamedTuple

from kbuild.analysis import asm, asm_sites, other_sites
from kbuild.analysis.expansion import Expansion
from kbuild.analysis.macros import Macro
from kbuild.analysis.preprocess import Pass
from kbuild.analysis.source import STRING, SourceFile, byte_words
from kbuild.cuda import names

_ASM = re.compile(rf"asm(?:__)?\b(?:\s*(?:(?:__)?(?:volatile|inline)(?:__)?\s*)*\(\s*((?:{STRING}\s*)+)[:)])?")
_KERNEL_BODY = re.compile(r"__global__[^;{]*\{")
_ROOTS = ("cuda", "cub", "thrust", "cooperative_groups", "nvcuda")


class _Vocabulary(NamedTuple):
    words: frozenset[str]  # those that the table of names has
    roots: frozenset[str]  # the toolkit's namespaces that it uses


@functools.cache
def _table_words() -> frozenset[bytes]:
    return frozenset(word.encode() for word in names.all_words())


@functools.lru_cache(maxsize=8)
def _vocabulary_of(text: str) -> _Vocabulary:
    found = frozenset(word.decode() for word in _table_words().intersection(byte_words(text)))
    roots = (root for root in _ROOTS if root in found and re.search(rf"{root}\s*(?:::|;)", text))
    return _Vocabulary(found, frozenset(roots))


def _vocabulary(file: SourceFile) -> _Vocabulary:
    known = file.summaries.get(_Vocabulary)
    if not isinstance(known, _Vocabulary):
        known = file.summaries[_Vocabulary] = _vocabulary_of(file.code)
    return known


def suspect_words(run: Pass, made: str = "") -> set[str]:
    """The words of the unit, and of what its macros `made`, that may name something which a release lacks."""
    parts = [_vocabulary(file) for file in run.files.values()]
    parts.append(_vocabulary_of(" ".join((*run.settings.definitions, made))))
    suspects = names.suspects(run.target)
    roots = frozenset[str]().union(*(part.roots for part in parts))
    present = frozenset[str]().union(*(part.words for part in parts))

    def is_possible(entry: str) -> bool:
        record, dot, _ = entry.partition(".")
        if dot:
            return record in present if record else any(word[:2] in ("cu", "CU") for word in present)
        return "::" not in entry or entry.partition("::")[0] in roots

    return {word for word in present & suspects.keys() if any(is_possible(entry) for entry, _ in suspects[word])}


@functools.lru_cache(maxsize=1 << 14)
def _hides_code(macro: Macro) -> bool:
    body = macro.body
    return any(mark in body for mark in ("asm", "##", "static_assert", "__global__", "<<<")) or bool(
        other_sites.VERSION_MACRO.search(body)
    )


def _has_risky_asm(run: Pass, text: str) -> bool:
    templates = set(_ASM.findall(text))
    risky = {one for one in templates if not one or asm_sites.risk(one, run.target)[0] & run.releases}
    if not risky or not all(one and asm_sites.depends_on_operands(one, run.target) for one in risky):
        return bool(risky)
    return any(asm_sites.may_fail(text, block, run) for block in asm.find(text) if block.literals in risky)


def _has_loose_guard(run: Pass) -> bool:
    loose = (chunk for chunk in run.chunks if chunk.context.open_guard and not chunk.context.fenced)
    templates = (one for chunk in loose for one in _ASM.findall(chunk.file.code, chunk.start, chunk.end))
    return any(not one or asm_sites.risk(one, run.target)[1] for one in templates)


def needs_a_closer_look(run: Pass, text: str, expand: Callable[[], Expansion]) -> bool:
    macros = [macro for _, _, macro in run.definitions if macro and not macro.is_number]
    made = " ".join(macro.body for macro in macros)
    if any(_hides_code(macro) and (macro.name in text or macro.name in made) for macro in macros):
        expansion = expand()
        text, made = expansion.text, "".join(expansion.made)
        if "asm" in made:
            return True
    if _has_risky_asm(run, text) or _has_loose_guard(run):
        return True
    if run.missing_headers and ("<<<" in text or _KERNEL_BODY.search(text)):
        return True
    if "static_assert" in text and any(True for _ in other_sites.versioned_asserts(text)):
        return True
    return any(word in text or word in made for word in suspect_words(run, made))
