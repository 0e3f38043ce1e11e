"""Defines what the `*_sites` modules find and `judgement` decides on.

A *site* is a place in expanded text that may rule out releases, if the compiler gets far enough with it. A *claim* is a
requirement that a site makes when it is reached in one particular way. A *witness* is a way of reaching a site in which
every step is certain.
"""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeVar

from kbuild.checking.analysis.findings import Requirement
from kbuild.checking.analysis.preprocess.directives import Pass
from kbuild.checking.analysis.preprocess.expansion import Expansion
from kbuild.checking.analysis.preprocess.macros import Macro
from kbuild.checking.analysis.preprocess.predefined import HostMacro, OpaqueMacro
from kbuild.checking.analysis.reach import evaluate
from kbuild.checking.analysis.reach.definitions import Definition, DefinitionKind
from kbuild.checking.analysis.reach.grounds import AnswerCache
from kbuild.checking.analysis.reach.outline import Outline
from kbuild.checking.analysis.reach.program import Program
from kbuild.checking.analysis.reach.relevance import Visit
from kbuild.checking.analysis.reach.scope import Scope, scope_at
from kbuild.checking.analysis.reach.sections import Section
from kbuild.checking.analysis.reach.walk import Walk
from kbuild.checking.analysis.settings import Deprecations
from kbuild.cuda import names
from kbuild.cuda.releases import ReleaseSet
from kbuild.project.sources.text import words

T = TypeVar("T")
# Checking the answer of each section against all the others takes quadratic time.
_MOST_SECTIONS = 200


class When(enum.Enum):
    """Says how far the compiler must get with a site for the site to count."""

    PARSED = "any live text counts"
    DEFINED = "the body of a template counts once it is instantiated, discarded branches and all"
    INSTANTIATED = "a branch of a template counts once it is instantiated, and may count before"
    DEPENDENT = "it depends on a template's arguments, so a discarded branch does not count"
    CALLED = "a function that a kernel calls counts, whatever its branches"
    EMITTED = "only code that a kernel reaches counts"


class Claim(NamedTuple):
    """Holds a requirement, and the span of expanded text that it points to."""

    offset: int
    length: int
    requirement: Requirement


class Arrival(NamedTuple):
    """Describes one way in which the compiler gets to a site."""

    scope: Scope
    visit: Visit | None = None
    walk: Walk | None = None


class Site(NamedTuple):
    """Describes a place that may rule out releases. `claims` gives its requirements for each way of reaching it."""

    position: int
    when: When
    risk: ReleaseSet  # all that its claims could rule out; empty for a site that is judged regardless
    claims: Callable[[Arrival], Iterable[Claim]]
    key: object = None  # sites with the same key make the same claims, so one witness is enough for all


def fixed_site(position: int, when: When, claim: Claim, key: object = None) -> Site:
    """Returns a site that makes the same claim however it is reached."""
    return Site(position, when, claim.requirement.fails_on, lambda _: [claim], key)


def toolkit_names(run: Pass) -> names.Names:
    """Returns the toolkit's names as this pass sees them."""
    return names.for_headers(
        run.environment.seen_headers, run.target, run.settings.deprecations is not Deprecations.PASS
    )


class UnitView:
    """Holds a pass that is ready for full analysis: its macros are expanded and its C++ definitions are indexed."""

    def __init__(self, expansion: Expansion) -> None:
        self.run = expansion.run
        self.expansion = expansion
        self.releases = expansion.releases
        self._consulted: set[Macro] = set()
        self.outline = Outline(expansion.blocks)
        self.text = self.outline.text
        self._cached_macro_body = functools.cache(self._macro_body)
        self.program = self._new_program()
        self.names = toolkit_names(self.run)

    def _new_program(self) -> Program:
        has_unread_kernels = self.run.has_unread_kernels
        return Program(
            self.outline, self.expansion.text, evaluate, self._cached_macro_body, has_unread_kernels=has_unread_kernels
        )

    def cached_answer(self, answers: AnswerCache[T], ask: Callable[[], T], section: Section | None = None) -> T:
        """Returns another unit's answer if it holds here too, and otherwise calls `ask`.

        `ask` runs on a new `Program`, which records what the answer depends on. `section`, if given, is a section
        that every unit with this question contains.
        """
        if section and len(self.outline.sections) > _MOST_SECTIONS:
            return ask()
        saved_program = self.program
        self.program = self._new_program()
        try:
            return answers.get(self.program, ask, section)
        finally:
            self.program = saved_program

    def _macro_body(self, name: str) -> str | None:
        """Returns the body of a macro that was left in the text, "" if its value is unknown, or None if it is none."""
        environment = self.run.environment
        macro = self.expansion.number_macros.get(name)
        if macro is None and name not in environment.unit_macros:
            macro = environment.lookup(name)
        if macro is None:
            return None
        self._consulted.add(macro)
        macro = self.run.resolve(macro)
        if macro is None or isinstance(macro, OpaqueMacro | HostMacro) or name in environment.macro_doubts:
            return ""
        return macro.body

    def equivalent_releases(self) -> ReleaseSet:
        """Returns the releases on which every query of this view so far would have had the same answer."""
        return self.releases & self.run.agreeing_releases(self._consulted)

    @functools.cached_property
    def skipped_words(self) -> set[str]:
        """Returns the words of the branches that a doubtful condition skipped, and of the macros that they may use."""
        seen = words(" ".join(chunk.file.code[chunk.start : chunk.end] for chunk in self.run.skipped_branches))
        pending = list(seen)
        for word in pending:
            if macro := self.run.environment.unit_macros.get(word):
                new_words = words(macro.body) - seen
                seen |= new_words
                pending += new_words
        return seen

    def scope_at(self, position: int) -> Scope:
        return scope_at(self.program, position)

    def walk(self, *, for_emission: bool) -> Walk:
        doubt_at = self.expansion.doubt_at
        return Walk(self.program, self.run.settings, doubt_at, self.skipped_words, for_emission=for_emission)

    def runs_on_device(self, definition: Definition) -> bool:
        if definition.kind is not DefinitionKind.FUNCTION:
            return False
        return bool(self.program.specifiers(definition) & {"__device__", "__global__"})
