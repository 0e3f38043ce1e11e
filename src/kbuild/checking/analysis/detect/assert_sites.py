"""The sites of each `static_assert` that depends on the release or the target."""

from __future__ import annotations

import functools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

from kbuild.checking.analysis import syntax
from kbuild.checking.analysis.detect.sites import Arrival, Claim, Site, View, When
from kbuild.checking.analysis.findings import Cause, Requirement
from kbuild.checking.analysis.reach.definitions import Kind
from kbuild.checking.analysis.reach.values import Constant
from kbuild.checking.analysis.segment import Segment
from kbuild.cuda import targets
from kbuild.project.sources.text import words

VERSION_MACRO = re.compile(r"__CUDA(?:CC|_API)_VER_M|(?:CUDA|CUDART|CUB|THRUST|CCCL|CU[A-Z]+)_\w*VERSION|__CUDA_ARCH")
# The same, and more, as patterns that start with a literal and so are quick to find.
_MARKS = tuple(map(re.compile, ("_VER(?:_M|SION)", "CUDA_ARCH")))
_NEVER_A_CONSTANT = re.compile(r'"[^\n]*|(?:sizeof|alignof)\s*\([^()]*\)|\b[0-9]\w*')
ALWAYS_FAILS = re.compile(r"static_assert\s*\(\s*(?:false|0)\s*[,)]")


def versioned_names(text: str) -> set[str]:
    """Constants that are defined from a version macro."""
    found: set[str] = set()
    for use in (use for mark in _MARKS for use in mark.finditer(text)):
        start = max(text.rfind(";", 0, use.start()), use.start() - 300, 0)
        found.update(re.findall(r"([\w$]+)\s*(?:=(?!=)|\(\s*\)\s*\{\s*return)", text[start : use.start()]))
    return found


def _condition(text: str, position: int) -> str:
    return text[position + len("static_assert") : text.find(";", position, position + 2000)]


def have_names(text: str, asserts: Iterable[int]) -> bool:
    """Does any of these conditions name something that could be a constant?"""
    return any(words(_NEVER_A_CONSTANT.sub("", _condition(text, position))) for position in asserts)


def is_versioned(text: str, position: int, constants: set[str]) -> bool:
    """May the `static_assert` at this position depend on the release or the target?"""
    condition = _condition(text, position)
    return bool(
        VERSION_MACRO.search(condition) or (constants and constants & words(_NEVER_A_CONSTANT.sub("", condition)))
    )


def _assert_claims(view: View, position: int, paren: int, arrival: Arrival) -> Iterator[Claim]:
    text = view.text
    value = arrival.scope.value(next(iter(syntax.split_arguments(text[paren + 1 : syntax.closing(text, paren)])), ""))
    if not isinstance(value, Constant) or not value.number:
        doubt = "" if isinstance(value, Constant) else "its condition could not be evaluated"
        requirement = Requirement(Cause.ERROR, "this static_assert", "fails", targets.available(view.run.target), doubt)
        yield Claim(position, len("static_assert"), requirement)


class _Asserts:
    """Those of one block that may be of interest: by themselves, or for a word of their condition."""

    def __init__(self, text: str) -> None:
        self._text = text
        self.marked: list[int] = []
        self.naming: dict[str, list[int]] = defaultdict(list)
        for offset in syntax.occurrences(text, "static_assert"):
            if ALWAYS_FAILS.match(text, offset) or VERSION_MACRO.search(condition := _condition(text, offset)):
                self.marked.append(offset)
            else:
                for word in words(_NEVER_A_CONSTANT.sub("", condition)):
                    self.naming[word].append(offset)

    @functools.cached_property
    def constants(self) -> set[str]:
        return versioned_names(self._text)

    def offsets(self, constants: set[str]) -> list[int]:
        return sorted({*self.marked, *(at for word in constants for at in self.naming.get(word, ()))})


def _asserts_of(part: Segment) -> _Asserts:
    return part.memo.once(_Asserts, part.masked)


def find(view: View) -> Iterator[Site]:
    parts = [(_asserts_of(part), start) for part, start in view.expansion.placed_blocks()]
    has_names = any(asserts.naming for asserts, _ in parts)
    constants = {name for asserts, _ in parts for name in asserts.constants} if has_names else set()
    for position in [start + offset for asserts, start in parts for offset in asserts.offsets(constants)]:
        if not ALWAYS_FAILS.match(view.text, position) or view.expansion.origin(position, 1)[1].versioned:
            paren = syntax.skip_space(view.text, position + len("static_assert"))
            claims = functools.partial(_assert_claims, view, position, paren)
            scope = view.scope_at(position)
            is_decided = scope.definition.kind is not Kind.FUNCTION and not any(claims(Arrival(scope)))
            if not is_decided:
                yield Site(position, When.INSTANTIATED, view.names.available, claims)
