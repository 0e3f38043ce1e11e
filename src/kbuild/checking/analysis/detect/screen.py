"""Implements the cheap pass, which tells whether a unit's live text needs the full analysis.

It may say yes when the full analysis would find nothing. It must never say no when that would find something.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Collection, Sequence, Set
from typing import NamedTuple

from kbuild.checking.analysis import syntax
from kbuild.checking.analysis.detect import asm, asm_sites, assert_sites, feature_sites
from kbuild.checking.analysis.detect.sites import toolkit_names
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
# The group is the literals of the template. It is empty if the template is not made of literals alone.
_ASM = re.compile(rf"asm(?:__)?\b(?:\s*(?:(?:__)?(?:volatile|inline)(?:__)?\s*)*\(\s*((?:{STRING}\s*)+)[:)])?")
_ASM_KEYWORDS = {"asm", "__asm__", "__asm"}
# A macro with one of these in its body may expand to something that the cheap pass looks for.
_SIGNS_OF_CODE = (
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


class Suspects(NamedTuple):
    """Holds the toolkit's names and members that a unit may use, and that one of the pass's releases may lack."""

    names: set[str]
    members: set[str]


def _names_ending_in(vocabulary: Set[str], toolkit: Names) -> list[str]:
    """Returns the toolkit's risky names and members whose last word is in the vocabulary."""
    matches: list[str] = []
    for by_last_word in (toolkit.suspects, toolkit.members):
        for word in by_last_word.keys() & vocabulary:
            matches += by_last_word[word]
    return matches


def _names_at_risk(vocabulary: Set[str], toolkit: Names, releases: ReleaseSet) -> list[tuple[str, str]]:
    """Returns the names that a text may use and that may fail on these releases.

    Each comes with the struct or namespace that another text of the unit must mention, or "" if this text does.
    """
    at_risk = []
    for name in _names_ending_in(vocabulary, toolkit):
        failing = (releases - toolkit.member(name)) if "." in name else (releases & toolkit.risk(name))
        if failing:
            first_word = _FIRST_WORD.split(name, maxsplit=1)[0]
            at_risk.append((name, "" if first_word in vocabulary else first_word))
    return at_risk


def find_suspects(run: Pass, texts: Collection[SourceFile | Segment]) -> Suspects:
    """Returns the suspects that occur in these texts of the unit."""
    toolkit = toolkit_names(run)
    candidates: set[tuple[str, str]] = set()
    for text in texts:
        candidates.update(text.memo.once(_names_at_risk, text.words, toolkit, run.releases))
    unmentioned = {first_word for _, first_word in candidates if first_word}
    for text in texts:
        # Intersecting first keeps this quick, since a text has far more words than there are candidates.
        unmentioned -= unmentioned & text.words
    suspects = {name for name, first_word in candidates if first_word not in unmentioned}
    members = {name for name in suspects if "." in name}
    return Suspects(suspects - members, members)


@functools.lru_cache(maxsize=1024)
def _command_line_text(settings: Settings) -> Segment:
    return Segment(" ".join(definition or "" for _, definition in settings.macros))


@functools.lru_cache(maxsize=1 << 14)
def _hides_code(macro: Macro) -> bool:
    """Tells whether the macro must be expanded before the cheap pass can trust the text."""
    return any(sign in macro.body for sign in _SIGNS_OF_CODE) or bool(assert_sites.VERSION_MACRO.search(macro.body))


class _LiveText:
    """Holds live text, and the facts about it that are the same on every target."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.templates = set(_ASM.findall(text))
        asserts = list(syntax.occurrences(text, "static_assert"))
        has_constants = assert_sites.any_names_a_constant(text, asserts)
        constants = assert_sites.versioned_constants(text) if has_constants else set()
        self.has_versioned_assert = any(assert_sites.is_versioned(text, position, constants) for position in asserts)
        self.has_failing_assert = any(assert_sites.ALWAYS_FAILS.match(text, position) for position in asserts)


class _LatestText:
    """Caches the live text of the last pass that ended in a file."""

    spans: Sequence[tuple[SourceFile, int, int]] = ()
    text = _LiveText("")


def _live_text(run: Pass) -> _LiveText:
    latest = run.chunks[-1].file.memo.part(_LatestText)
    spans = [(file, start, end) for file, start, end, _ in run.chunks]
    if latest.spans != spans:
        latest.text = _LiveText("".join([file.code[start:end] for file, start, end in spans]))
        latest.spans = spans
    return latest.text


def _has_risky_asm(run: Pass, live: _LiveText) -> bool:
    if "" in live.templates:
        return True
    risky = {
        literals for literals in live.templates if asm_sites.template_risk(literals, run.target).fails_on & run.releases
    }
    if not risky:
        return False
    if not all(asm_sites.depends_on_operands(literals, run.target) for literals in risky):
        return True
    statements = (statement for statement in asm.find(live.text) if statement.literals in risky)
    return any(asm_sites.may_fail(live.text, statement, run) for statement in statements)


def _has_loose_guard(run: Pass) -> bool:
    """Tells whether an `asm` that may be chip-specific is under a guard that lets every later target through."""
    for file, start, end, context in run.chunks:
        # Few chunks have an open guard, and testing the field first is quicker than calling the property.
        if context.open_guard and context.is_loosely_guarded:
            for literals in _ASM.findall(file.code, start, end):
                if not literals or asm_sites.template_risk(literals, run.target).chip_specific:
                    return True
    return False


def needs_full_analysis(run: Pass, expand: Callable[[], Expansion]) -> bool:
    """Tells whether the full analysis could report anything. `expand` is called only if a macro may hide code."""
    written: list[SourceFile | Segment] = [*run.files.values(), _command_line_text(run.settings)]
    if any(find_suspects(run, written)):
        return True
    macros = [macro for _, _, macro in run.definitions if macro and not macro.is_number]
    must_expand = any(map(_hides_code, macros))
    if must_expand:
        expansion = expand()
        macro_outputs = [block.macro_output for block in expansion.blocks]
        if any(output.words & _ASM_KEYWORDS for output in macro_outputs):
            return True
        if any(find_suspects(run, [*written, *macro_outputs])):
            return True
        live = _LiveText(expansion.text)
    else:
        live = _live_text(run)
    if _has_risky_asm(run, live) or _has_loose_guard(run) or live.has_versioned_assert:
        return True
    if live.has_failing_assert and any(chunk.context.versioned for chunk in run.chunks):
        return True

    def may_contain(word: str) -> bool:
        return must_expand or any(word in text.words for text in written)

    supports = names.features(run.target)
    return any(
        run.releases - supports[feature] for _, feature in feature_sites.uses(live.text, run.target, may_contain)
    )
