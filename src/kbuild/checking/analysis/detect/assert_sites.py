"""Finds the site of each `static_assert` that depends on the release or the target."""

from __future__ import annotations

import functools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

from kbuild.checking.analysis import syntax
from kbuild.checking.analysis.detect.sites import Arrival, Claim, Site, UnitView, When
from kbuild.checking.analysis.findings import Cause, Requirement
from kbuild.checking.analysis.reach.definitions import DefinitionKind
from kbuild.checking.analysis.reach.values import Constant
from kbuild.checking.analysis.segment import Segment
from kbuild.cuda import targets
from kbuild.project.sources.text import words

VERSION_MACRO = re.compile(r"__CUDA(?:CC|_API)_VER_M|(?:CUDA|CUDART|CUB|THRUST|CCCL|CU[A-Z]+)_\w*VERSION|__CUDA_ARCH")
# These match within every `VERSION_MACRO`, and more. They start with a literal, and so are quick to find.
_MARKS = tuple(map(re.compile, ("_VER(?:_M|SION)", "CUDA_ARCH")))
_NEVER_A_CONSTANT = re.compile(r'"[^\n]*|(?:sizeof|alignof)\s*\([^()]*\)|\b[0-9]\w*')
# The name of a variable that is assigned, or of a function that only returns a value.
_DEFINED_NAME = re.compile(r"([\w$]+)\s*(?:=(?!=)|\(\s*\)\s*\{\s*return)")
ALWAYS_FAILS = re.compile(r"static_assert\s*\(\s*(?:false|0)\s*[,)]")


def versioned_constants(text: str) -> set[str]:
    """Returns the names of the constants that are defined from a version macro."""
    names: set[str] = set()
    for mark in _MARKS:
        for use in mark.finditer(text):
            start = max(text.rfind(";", 0, use.start()), use.start() - 300, 0)
            names.update(_DEFINED_NAME.findall(text[start : use.start()]))
    return names


def _condition(text: str, position: int) -> str:
    return text[position + len("static_assert") : text.find(";", position, position + 2000)]


def _possible_constants(condition: str) -> set[str]:
    return words(_NEVER_A_CONSTANT.sub("", condition))


def any_names_a_constant(text: str, positions: Iterable[int]) -> bool:
    """Tells whether the `static_assert` at any of these positions names something that could be a constant."""
    return any(_possible_constants(_condition(text, position)) for position in positions)


def is_versioned(text: str, position: int, constants: set[str]) -> bool:
    """Tells whether the `static_assert` at this position may depend on the release or the target."""
    condition = _condition(text, position)
    if VERSION_MACRO.search(condition):
        return True
    return bool(constants) and not constants.isdisjoint(_possible_constants(condition))


def _assert_claims(view: UnitView, position: int, paren: int, arrival: Arrival) -> Iterator[Claim]:
    arguments = syntax.split_arguments(view.text[paren + 1 : syntax.closing(view.text, paren)])
    value = arrival.scope.value(arguments[0] if arguments else "")
    if isinstance(value, Constant) and value.number:
        return
    doubt = "" if isinstance(value, Constant) else "its condition could not be evaluated"
    requirement = Requirement(Cause.ERROR, "this static_assert", "fails", targets.available(view.run.target), doubt)
    yield Claim(position, len("static_assert"), requirement)


class _AssertIndex:
    """Indexes the `static_assert`s of one block by the names in their conditions."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._always_relevant: list[int] = []  # the asserts that always fail or that name a version macro
        self.by_name: dict[str, list[int]] = defaultdict(list)  # the other asserts
        for offset in syntax.occurrences(text, "static_assert"):
            condition = _condition(text, offset)
            if ALWAYS_FAILS.match(text, offset) or VERSION_MACRO.search(condition):
                self._always_relevant.append(offset)
            else:
                for name in _possible_constants(condition):
                    self.by_name[name].append(offset)

    @functools.cached_property
    def constants(self) -> set[str]:
        return versioned_constants(self._text)

    def relevant_offsets(self, constants: set[str]) -> list[int]:
        """Returns the offsets of the asserts that are always relevant or that name one of these constants."""
        offsets = set(self._always_relevant)
        for name in constants:
            offsets.update(self.by_name.get(name, ()))
        return sorted(offsets)


def _index_of(segment: Segment) -> _AssertIndex:
    return segment.memo.once(_AssertIndex, segment.masked)


def _relevant_positions(view: UnitView) -> Iterator[int]:
    indexes = [(_index_of(block), start) for block, start in view.expansion.blocks_with_offsets()]
    constants: set[str] = set()
    if any(index.by_name for index, _ in indexes):
        constants = {name for index, _ in indexes for name in index.constants}
    for index, start in indexes:
        for offset in index.relevant_offsets(constants):
            yield start + offset


def find(view: UnitView) -> Iterator[Site]:
    """Yields a site for each `static_assert` that may fail on some releases or targets."""
    for position in _relevant_positions(view):
        if ALWAYS_FAILS.match(view.text, position) and not view.expansion.context_at(position).versioned:
            continue
        paren = syntax.skip_space(view.text, position + len("static_assert"))
        claims = functools.partial(_assert_claims, view, position, paren)
        scope = view.scope_at(position)
        is_known_to_hold = scope.definition.kind is not DefinitionKind.FUNCTION and not any(claims(Arrival(scope)))
        if not is_known_to_hold:
            yield Site(position, When.INSTANTIATED, view.names.available, claims)
