"""The cheap pass: could this live text hold anything that a closer look would report?

It may say yes in vain. It must never say no wrongly.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Collection, Sequence, Set
from typing import NamedTuple

from kbuild.checking.analysis import syntax
from kbuild.checking.analysis.detect import asm, asm_sites, assert_sites, feature_sites
from kbuild.checking.analysis.detect.sites import names_of
from kbuild.checking.analysis.preprocess.directives import Pass
from kbuild.checking.analysis.preprocess.expansion import Expansion
from kbuild.checking.analysis.preprocess.macros import Macro
from kbuild.checking.analysis.segment import Segment
from kbuild.checking.analysis.settings import Settings
from kbuild.cuda import names
from kbuild.cuda.names import Names
from kbuild.cuda.releases import ReleaseSet
from kbuild.project.sources.text import STRING, SourceFile

_FIRST_WORD = re.compile(r"[.:]")
_ASM = re.compile(rf"asm(?:__)?\b(?:\s*(?:(?:__)?(?:volatile|inline)(?:__)?\s*)*\(\s*((?:{STRING}\s*)+)[:)])?")


class Suspects(NamedTuple):
    """The toolkit's names and members that a unit may use, and that one of the pass's releases may lack."""

    names: set[str]
    members: set[str]


def _among(toolkit: Names, vocabulary: Set[str]) -> list[str]:
    found = (name for word in toolkit.suspects.keys() & vocabulary for name in toolkit.suspects[word])
    return [*found, *(name for word in toolkit.members.keys() & vocabulary for name in toolkit.members[word])]


def _at_risk(vocabulary: Set[str], toolkit: Names, releases: ReleaseSet) -> list[tuple[str, str]]:
    """Each comes with the struct or the namespace that the unit must name too, if there is one."""
    return [
        (name, "" if (first := _FIRST_WORD.split(name, maxsplit=1)[0]) in vocabulary else first)
        for name in _among(toolkit, vocabulary)
        if (releases - toolkit.member(name) if "." in name else releases & toolkit.risk(name))
    ]


def suspects(run: Pass, texts: Collection[SourceFile | Segment]) -> Suspects:
    """Finds the suspects that stand in these texts of the unit."""
    toolkit = names_of(run)
    found = {one for text in texts for one in text.memo.once(_at_risk, text.words, toolkit, run.releases)}
    absent = {first for _, first in found if first}
    for text in texts:
        absent -= absent & text.words
    names = {name for name, first in found if first not in absent}
    return Suspects({name for name in names if "." not in name}, {name for name in names if "." in name})


@functools.lru_cache(maxsize=1024)
def _text_of_flags(settings: Settings) -> Segment:
    return Segment(" ".join(definition or "" for _, definition in settings.macros))


@functools.lru_cache(maxsize=1 << 14)
def _hides_code(macro: Macro) -> bool:
    body = macro.body
    return any(
        mark in body
        for mark in (
            "asm",
            "##",
            "static_assert",
            '"q"',
            '"C"',
            "__cluster",
            "__launch",
            "__block",
            "maxnreg",
            "__nv_atomic",
            "__NV_ATOMIC",
        )
    ) or bool(assert_sites.VERSION_MACRO.search(body))


class _Text:
    """Live text, with what is the same on every target that sees it."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.templates = set(_ASM.findall(text))
        asserts = list(syntax.occurrences(text, "static_assert"))
        constants = assert_sites.versioned_names(text) if assert_sites.have_names(text, asserts) else set()
        self.has_versioned_assert = any(assert_sites.is_versioned(text, position, constants) for position in asserts)
        self.has_failing_assert = any(assert_sites.ALWAYS_FAILS.match(text, position) for position in asserts)


class _LatestText:
    """The live text of the last pass that ended in a file."""

    spans: Sequence[tuple[SourceFile, int, int]] = ()
    text = _Text("")


def _live_text(run: Pass) -> _Text:
    latest, spans = run.chunks[-1].file.memo.part(_LatestText), [chunk[:3] for chunk in run.chunks]
    if latest.spans != spans:
        latest.spans, latest.text = spans, _Text("".join([file.code[start:end] for file, start, end in spans]))
    return latest.text


def _has_risky_asm(run: Pass, live: _Text) -> bool:
    risky = {one for one in live.templates if not one or asm_sites.risk(one, run.target)[0] & run.releases}
    if not risky or not all(one and asm_sites.depends_on_operands(one, run.target) for one in risky):
        return bool(risky)
    return any(asm_sites.may_fail(live.text, block, run) for block in asm.find(live.text) if block.literals in risky)


def _has_loose_guard(run: Pass) -> bool:
    loose = (chunk for chunk in run.chunks if chunk.context.open_guard and not chunk.context.fenced)
    templates = (one for chunk in loose for one in _ASM.findall(chunk.file.code, chunk.start, chunk.end))
    return any(not one or asm_sites.risk(one, run.target)[1] for one in templates)


def needs_a_closer_look(run: Pass, expand: Callable[[], Expansion]) -> bool:
    written: list[SourceFile | Segment] = [*run.files.values(), _text_of_flags(run.settings)]
    if any(suspects(run, written)):
        return True
    macros = [macro for _, _, macro in run.definitions if macro and not macro.is_number]
    if is_expanded := any(map(_hides_code, macros)):
        expansion = expand()
        made = [block.made for block in expansion.blocks]
        if any(one.words & {"asm", "__asm__", "__asm"} for one in made) or any(suspects(run, [*written, *made])):
            return True
    live = _Text(expand().text) if is_expanded else _live_text(run)
    if _has_risky_asm(run, live) or _has_loose_guard(run) or live.has_versioned_assert:
        return True
    if live.has_failing_assert and any(chunk.context.versioned for chunk in run.chunks):
        return True
    features = feature_sites.uses(
        live.text, run.target, lambda word: is_expanded or any(word in one.words for one in written)
    )
    return any(run.releases - names.features(run.target)[name] for _, name in features)
