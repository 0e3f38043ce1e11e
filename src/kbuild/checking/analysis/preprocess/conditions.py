"""Evaluates an `#if` line for every release at once, and remembers the result across units."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Container, Mapping
from typing import NamedTuple

from kbuild.checking.analysis.integers import UNKNOWN, Parser, Value
from kbuild.checking.analysis.preprocess.macros import Budget, Expander, Macro, Token, define, tokenize
from kbuild.checking.analysis.preprocess.predefined import (
    HostMacro,
    OpaqueMacro,
    VaryingMacro,
    agreeing_releases,
    on_release,
)
from kbuild.cuda import releases, targets
from kbuild.cuda.releases import NONE, Release, ReleaseSet

Lookup = Callable[[str], Macro | None]
# Returns the releases that have a header, or None if that is not known.
HasInclude = Callable[[str], ReleaseSet | None]

_HAS_INCLUDE = re.compile(r'__has_include(?:_next)?\s*\(\s*(<[^>]*>|"[^"]*")\s*\)')
_DEFINED = re.compile(r"\bdefined (?:\( ([\w$]+) \)|([\w$]+))")
_VERSION_PAIRS = (
    ("__CUDACC_VER_MAJOR__", "__CUDACC_VER_MINOR__"),
    ("__CUDA_API_VER_MAJOR__", "__CUDA_API_VER_MINOR__"),
)
_MOST_REMEMBERED = 32
# Values far below and far above the real ones, which show how a condition behaves at the extremes.
_ANCIENT_MAJOR, _FUTURE_MAJOR = 3, 30
_ANCIENT_ARCH, _FUTURE_ARCH = 100, 99990


class ConditionResult(NamedTuple):
    """Says on which releases a condition is true, and what that depends on."""

    true_on: ReleaseSet
    unknown_on: ReleaseSet
    consulted: tuple[tuple[str, Macro | None], ...]  # each name that was looked up, with its definition
    undefined_names: frozenset[str]  # the names that were not macros, and so counted as 0
    misjudged_on: ReleaseSet = NONE  # where comparing MAJOR and MINOR separately gives the wrong answer
    by_arch: tuple[bool, bool] | None = None  # the value on a very old target and on a future target
    deciding_host_macro: str = ""  # a macro of the host compiler whose value decides the result
    undefined_calls: tuple[tuple[str, ReleaseSet], ...] = ()  # the names that are called where they are not macros
    is_versioned: bool = False  # whether it depends on the release or the target


class _ConditionParser(Parser):
    """Evaluates an expanded condition, and records the undefined names that are left in it."""

    def __init__(self, tokens: list[str], lookup: Lookup, undefined_names: set[str], undefined_calls: set[str]) -> None:
        super().__init__(tokens)
        self._lookup = lookup
        self._undefined_names = undefined_names
        self._undefined_calls = undefined_calls

    def name(self, token: str) -> Value:
        if self.peek() == "(":
            # This is a built-in such as __has_attribute(x), or a macro of a header that we cannot see.
            if self._lookup(token) is None:
                self._undefined_calls.add(token)
            self._skip_arguments()
            return UNKNOWN
        if isinstance(self._lookup(token), OpaqueMacro):
            return UNKNOWN
        self._undefined_names.add(token)
        return 0

    def _skip_arguments(self) -> None:
        self.take("(")
        depth = 1
        while depth:
            token = self.take()
            if token == "(":
                depth += 1
            elif token == ")":
                depth -= 1


class _Evaluation:
    """Evaluates one condition on one release at a time, and accumulates what the evaluations looked up."""

    def __init__(self, text: str, lookup: Lookup, has_include: HasInclude, budget: Budget | None = None) -> None:
        self._budget = budget
        self.consulted: dict[str, Macro | None] = {}
        self.undefined_names: set[str] = set()
        self.undefined_calls: dict[str, ReleaseSet] = {}
        self.probes_files = False
        self._text = text
        self._lookup = lookup
        self._has_include = has_include

    def value_on(
        self, release: Release, overrides: Mapping[str, int] | None = None, unknown: Container[str] = ()
    ) -> Value:
        """Returns the condition's value on a release.

        The macros in `overrides` take those values. The macros in `unknown` may have any value, or be undefined.
        """
        after_defined = False

        def definition(name: str) -> Macro | None:
            if overrides and name in overrides:
                return define(f"{name} {overrides[name]}")
            if name in unknown:
                return OpaqueMacro(name, None, "")
            return on_release(self.consulted.setdefault(name, self._lookup(name)), release)

        def definition_to_expand(name: str) -> Macro | None:
            nonlocal after_defined
            is_operand_of_defined = after_defined
            after_defined = name == "defined"
            if is_operand_of_defined or after_defined:
                return None
            macro = definition(name)
            return None if isinstance(macro, OpaqueMacro) else macro

        def resolve_has_include(header: str) -> str:
            self.probes_files = True
            available = self._has_include(header)
            return "unknown()" if available is None else str(int(release in available))

        def resolve_defined(match: re.Match[str]) -> str:
            name = match[1] or match[2]
            return name if name in unknown else str(int(definition(name) is not None))

        def expand_has_include(arguments: list[list[Token]]) -> list[Token]:
            """Resolves a `__has_include` that comes out of a macro, or whose argument does."""
            return list(tokenize(resolve_has_include("".join(token.text for token in arguments[0]))))

        text = _HAS_INCLUDE.sub(lambda match: resolve_has_include(match[1]), self._text)
        expander = Expander(definition_to_expand, {"__has_include": expand_has_include}, self._budget)
        expanded = " ".join(token.text for token in expander.expand(list(tokenize(text))))
        tokens = [token.text for token in tokenize(_DEFINED.sub(resolve_defined, expanded))]
        undefined_calls: set[str] = set()
        value = _ConditionParser(tokens, definition, self.undefined_names, undefined_calls).value()
        for name in undefined_calls:
            self.undefined_calls[name] = self.undefined_calls.get(name, NONE) | releases.only(release)
        return value

    def agreeing_with(self, release: Release) -> ReleaseSet:
        """Returns the releases on which every consulted macro means the same as on this release."""
        if self.probes_files or self.undefined_calls:
            return releases.only(release)
        return agreeing_releases(self.consulted.values(), release)

    def values_by_class(self, remaining: ReleaseSet) -> dict[ReleaseSet, Value]:
        """Evaluates the condition once for each class of releases that agree on its macros."""
        values = {}
        while remaining:
            value = self.value_on(remaining.newest)
            agreeing = remaining & self.agreeing_with(remaining.newest)
            values[agreeing] = value
            remaining -= agreeing
        return values

    def deciding_host_macro(self, release: Release) -> str:
        """Returns a macro of the host compiler whose value, and not just its presence, decides the result, or ""."""
        names = [name for name, macro in self.consulted.items() if isinstance(macro, HostMacro)]
        if not names:
            return ""
        results = {bool(self.value_on(release, dict.fromkeys(names, value))) for value in (0, 99_999_999)}
        return names[0] if len(results) > 1 else ""

    def misjudged_releases(self, true_on: ReleaseSet) -> ReleaseSet:
        """Returns the releases that a test such as `MAJOR >= 12 && MINOR >= 3` gets wrong.

        A sound version test looks at the minor version within one major release only.
        """
        pair = next((pair for pair in _VERSION_PAIRS if self.consulted.keys() >= set(pair)), None)
        if pair is None:
            return NONE
        major_macro, minor_macro = pair
        newest = releases.known()[-1]

        def is_true(major: int, minor: int) -> bool:
            return bool(self.value_on(newest, {major_macro: major, minor_macro: minor}))

        def depends_on_minor(major: int) -> bool:
            return is_true(major, 0) != is_true(major, 9)

        def misjudged(step: int, wrong_minor: int) -> ReleaseSet:
            """Returns the releases that get the value of `wrong_minor`, past the major that the test is meant for.

            `step` leads from a release's major version towards that major.
            """
            wrong = NONE
            for release in releases.known():
                here = depends_on_minor(release.major)
                in_neighbour = depends_on_minor(release.major + step)
                if here and in_neighbour and (release in true_on) == is_true(release.major, wrong_minor):
                    wrong |= releases.only(release)
            return wrong

        result = NONE
        if depends_on_minor(_FUTURE_MAJOR):
            result = misjudged(step=-1, wrong_minor=0)
            # If no known release is misjudged, the next major release is, and the newest known one stands for it.
            if not result and newest.major < _FUTURE_MAJOR:
                result = releases.only(newest)
        if depends_on_minor(_ANCIENT_MAJOR):
            result |= misjudged(step=1, wrong_minor=9)
        return result


@functools.lru_cache(maxsize=1 << 16)
def _earlier_results(_text: str, _available: ReleaseSet) -> list[ConditionResult]:
    """Returns the list in which the caller keeps a condition's results: one for each set of macro definitions."""
    return []


def evaluate(text: str, target: str, lookup: Lookup, has_include: HasInclude, budget: Budget) -> ConditionResult:
    """Evaluates a condition on every release that has the target."""
    available = targets.available(target)
    earlier = _earlier_results(text, available)
    for result in earlier:
        if all(lookup(name) is macro for name, macro in result.consulted):
            return result
    evaluation = _Evaluation(text, lookup, has_include, budget)
    newest = available.newest
    values = {available: evaluation.value_on(newest)}
    varies = any(isinstance(macro, VaryingMacro) for macro in evaluation.consulted.values())
    if evaluation.probes_files or varies:
        values = evaluation.values_by_class(available)
    true_on = releases.union(where for where, value in values.items() if value is not UNKNOWN and value)
    by_arch = None
    if evaluation.consulted.get("__CUDA_ARCH__"):
        on_old_target = bool(evaluation.value_on(newest, {"__CUDA_ARCH__": _ANCIENT_ARCH}))
        on_future_target = bool(evaluation.value_on(newest, {"__CUDA_ARCH__": _FUTURE_ARCH}))
        by_arch = (on_old_target, on_future_target)
    result = ConditionResult(
        true_on=true_on,
        unknown_on=releases.union(where for where, value in values.items() if value is UNKNOWN),
        consulted=tuple(evaluation.consulted.items()),
        undefined_names=frozenset(evaluation.undefined_names),
        misjudged_on=evaluation.misjudged_releases(true_on) & available,
        by_arch=by_arch,
        deciding_host_macro=evaluation.deciding_host_macro(newest),
        undefined_calls=tuple(
            (name, where if varies else available) for name, where in evaluation.undefined_calls.items()
        ),
        is_versioned=varies or by_arch is not None,
    )
    if not evaluation.probes_files:
        earlier[:] = [result, *earlier[:_MOST_REMEMBERED]]
    return result


@functools.lru_cache(maxsize=4096)
def depends_on(doubtful_macros: frozenset[str], text: str, result: ConditionResult, release: Release) -> bool:
    """Tells whether the result could change with these macros. `defined(_WIN32) && X` is false whatever X is."""
    consulted = dict(result.consulted)
    return _Evaluation(text, consulted.get, lambda _: None).value_on(release, unknown=doubtful_macros) is UNKNOWN


def constant(name: str, lookup: Lookup) -> int | None:
    """Returns the value of a macro that is a plain integer expression, or None for any other macro."""
    evaluation = _Evaluation(name, lookup, lambda _: None)
    value = evaluation.value_on(releases.known()[0])
    return value if isinstance(value, int) and not evaluation.undefined_names else None
