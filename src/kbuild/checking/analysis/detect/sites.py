"""A site is a place in expanded text that may rule out releases, if the compiler gets that far with it."""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeVar

from kbuild.checking.analysis.findings import Requirement
from kbuild.checking.analysis.preprocess.directives import Pass
from kbuild.checking.analysis.preprocess.expansion import Expansion
from kbuild.checking.analysis.preprocess.macros import Macro
from kbuild.checking.analysis.preprocess.predefined import Assumed, Opaque
from kbuild.checking.analysis.reach import evaluate
from kbuild.checking.analysis.reach.definitions import Definition, Kind
from kbuild.checking.analysis.reach.grounds import Answers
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
    PARSED = "any live text counts"
    DEFINED = "the body of a template counts once it is instantiated, discarded branches and all"
    INSTANTIATED = "a branch of a template counts once it is instantiated, and may count before"
    DEPENDENT = "it depends on a template's arguments, so a discarded branch does not count"
    CALLED = "a function that a kernel calls counts, whatever its branches"
    EMITTED = "only code that a kernel reaches counts"


class Claim(NamedTuple):
    offset: int
    length: int
    requirement: Requirement


class Arrival(NamedTuple):
    """One way in which the compiler gets to a site."""

    scope: Scope
    visit: Visit | None = None
    walk: Walk | None = None


class Site(NamedTuple):
    position: int
    when: When
    risk: ReleaseSet  # all that its claims could rule out; none for one that is of interest anyway
    claims: Callable[[Arrival], Iterable[Claim]]
    key: object = None  # sites with one key say the same, so one certain witness is enough


def fixed(position: int, when: When, claim: Claim, key: object = None) -> Site:
    """A site that says the same however it is reached."""
    return Site(position, when, claim.requirement.fails_on, lambda _: [claim], key)


def names_of(run: Pass) -> names.Names:
    return names.of(run.environment.seen_headers, run.target, run.settings.deprecations is not Deprecations.PASS)


class View:
    """A pass, looked at closely: its macros expanded and its definitions found."""

    def __init__(self, expansion: Expansion) -> None:
        self.run = expansion.run
        self.expansion = expansion
        self.releases = expansion.releases
        self._consulted: set[Macro] = set()
        self.outline = Outline(expansion.blocks)
        self.text = self.outline.text
        self._macros = functools.cache(self._macro)
        self.program = self._new_program()
        self.names = names_of(self.run)

    def _new_program(self) -> Program:
        text, has_unread_kernels = self.expansion.text, self.run.has_unread_kernels
        return Program(self.outline, text, evaluate, self._macros, has_unread_kernels=has_unread_kernels)

    def once(self, answers: Answers[T], ask: Callable[[], T], own: Section | None = None) -> T:
        """Asks a new program, unless another unit's answer holds here too."""
        if own and len(self.outline.sections) > _MOST_SECTIONS:
            return ask()
        usual, self.program = self.program, self._new_program()
        try:
            return answers.get(self.program, ask, own)
        finally:
            self.program = usual

    def _macro(self, name: str) -> str | None:
        environment = self.run.environment
        macro = self.expansion.numbers.get(name) or (None if name in environment.own else environment.lookup(name))
        if macro is None:
            return None
        self._consulted.add(macro)
        macro = self.run.meaning(macro)
        return "" if macro is None or isinstance(macro, Opaque | Assumed) or name in environment.tainted else macro.body

    def alike(self) -> ReleaseSet:
        """The releases that would have given the same answers to all that was asked of it so far."""
        return self.releases & self.run.agreeing_on(self._consulted)

    @functools.cached_property
    def hidden_words(self) -> set[str]:
        """The words of the branches that a doubtful condition skipped, and of the macros that they may use."""
        found = words(" ".join(chunk.file.code[chunk.start : chunk.end] for chunk in self.run.passed_over))
        pending = list(found)
        for word in pending:
            if macro := self.run.environment.own.get(word):
                fresh = words(macro.body) - found
                found |= fresh
                pending += fresh
        return found

    def scope_at(self, position: int) -> Scope:
        return scope_at(self.program, position)

    def walk(self, *, for_emission: bool) -> Walk:
        doubt_at = self.expansion.doubt_at
        return Walk(self.program, self.run.settings, doubt_at, self.hidden_words, for_emission=for_emission)

    def runs_on_device(self, definition: Definition) -> bool:
        return definition.kind is Kind.FUNCTION and bool(
            self.program.specifiers(definition) & {"__device__", "__global__"}
        )
