"""Evaluates an `#if` line for every release at once, and remembers the result across units."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Container, Mapping
from typing import NamedTuple

from kbuild.checking.analysis.integers import UNKNOWN, Parser, Value
from kbuild.checking.analysis.preprocess.macros import Budget, Expander, Macro, Token, define, tokenize
from kbuild.checking.analysis.preprocess.predefined import Assumed, Opaque, Varying, agreeing_on, on_release
from kbuild.cuda import releases, targets
from kbuild.cuda.releases import NONE, Release, ReleaseSet

Lookup = Callable[[str], Macro | None]
HasInclude = Callable[[str], ReleaseSet | None]

_HAS_INCLUDE = re.compile(r'__has_include(?:_next)?\s*\(\s*(<[^>]*>|"[^"]*")\s*\)')
_VERSION_PAIRS = (
    ("__CUDACC_VER_MAJOR__", "__CUDACC_VER_MINOR__"),
    ("__CUDA_API_VER_MAJOR__", "__CUDA_API_VER_MINOR__"),
)
_MOST_REMEMBERED = 32


class Truth(NamedTuple):
    true_on: ReleaseSet
    unknown_on: ReleaseSet
    consulted: tuple[tuple[str, Macro | None], ...]
    zeroed: frozenset[str]  # names that were no macro, and so counted as 0
    misjudged_on: ReleaseSet = NONE  # where comparing MAJOR and MINOR separately gives the wrong answer
    by_arch: tuple[bool, bool] | None = None  # the result on a very old target and on a future one
    assumed: str = ""  # a macro of the host compiler whose value decides
    called: tuple[tuple[str, ReleaseSet], ...] = ()  # names that are called where they are no macro
    is_versioned: bool = False


class _Condition(Parser):
    def __init__(self, tokens: list[str], lookup: Lookup, zeroed: set[str], called: set[str]) -> None:
        super().__init__(tokens)
        self._lookup = lookup
        self._zeroed = zeroed
        self._called = called

    def name(self, token: str) -> Value:
        if self.peek() == "(":
            # __has_attribute(x) and its kin, or a macro of a header that we cannot see.
            if self._lookup(token) is None:
                self._called.add(token)
            depth = 0
            while depth := depth + {"(": 1, ")": -1}.get(self.take(), 0):
                pass
            return UNKNOWN
        if isinstance(self._lookup(token), Opaque):
            return UNKNOWN
        self._zeroed.add(token)
        return 0


class _Evaluation:
    def __init__(self, text: str, lookup: Lookup, has_include: HasInclude, budget: Budget | None = None) -> None:
        self._budget = budget
        self.consulted: dict[str, Macro | None] = {}
        self.zeroed: set[str] = set()
        self.called: dict[str, ReleaseSet] = {}
        self.probes_files = False
        self._text = text
        self._lookup = lookup
        self._has_include = has_include

    def on(self, release: Release, overrides: Mapping[str, int] | None = None, unknown: Container[str] = ()) -> Value:
        after_defined = False

        def concrete(name: str) -> Macro | None:
            if overrides and name in overrides:
                return define(f"{name} {overrides[name]}")
            if name in unknown:
                return Opaque(name, None, "")
            return on_release(self.consulted.setdefault(name, self._lookup(name)), release)

        def expandable(name: str) -> Macro | None:
            nonlocal after_defined
            protected, after_defined = after_defined, name == "defined"
            macro = None if protected or after_defined else concrete(name)
            return None if isinstance(macro, Opaque) else macro

        def found(header: str) -> str:
            self.probes_files = True
            where = self._has_include(header)
            return "unknown()" if where is None else str(int(release in where))

        def is_defined(name: str) -> str:
            return name if name in unknown else str(int(concrete(name) is not None))

        def from_macro(arguments: list[list[Token]]) -> list[Token]:
            return list(tokenize(found("".join(token.text for token in arguments[0]))))

        text = _HAS_INCLUDE.sub(lambda match: found(match[1]), self._text)
        expander = Expander(expandable, {"__has_include": from_macro}, self._budget)
        expanded = " ".join(token.text for token in expander.expand(list(tokenize(text))))
        resolved = re.sub(r"\bdefined (?:\( ([\w$]+) \)|([\w$]+))", lambda m: is_defined(m[1] or m[2]), expanded)
        called: set[str] = set()
        value = _Condition([token.text for token in tokenize(resolved)], concrete, self.zeroed, called).value()
        self.called.update((name, self.called.get(name, NONE) | releases.only(release)) for name in called)
        return value

    def agreeing_with(self, release: Release) -> ReleaseSet:
        """The releases on which all that was consulted means the same as on this one."""
        if self.probes_files or self.called:
            return releases.only(release)
        return agreeing_on(self.consulted.values(), release)

    def assumed(self, release: Release) -> str:
        """A macro of the host compiler whose value, and not just its being defined, decides."""
        names = [name for name, macro in self.consulted.items() if isinstance(macro, Assumed)]
        results = {bool(self.on(release, dict.fromkeys(names, value))) for value in (0, 99_999_999)} if names else set()
        return names[0] if len(results) > 1 else ""

    def misjudged(self, true_on: ReleaseSet) -> ReleaseSet:
        """A sound version test looks at MINOR within one major release only."""
        pair = next((pair for pair in _VERSION_PAIRS if self.consulted.keys() >= set(pair)), None)
        if pair is None:
            return NONE
        newest = releases.known()[-1]

        def ends(major: int) -> tuple[bool, ...]:
            return tuple(bool(self.on(newest, {pair[0]: major, pair[1]: minor})) for minor in (0, 9))

        result = NONE
        for far, towards, end in ((30, -1, 0), (3, 1, 1)):
            if len(set(ends(far))) == 2:
                for release in releases.known():
                    twice = len(set(ends(release.major))) == len(set(ends(release.major + towards))) == 2
                    if twice and (release in true_on) == ends(release.major)[end]:
                        result |= releases.only(release)
                # The next major release is misjudged, if no known one is.
                if far > newest.major and not result:
                    result = releases.only(newest)
        return result


@functools.lru_cache(maxsize=1 << 16)
def _earlier_truths(_text: str, _available: ReleaseSet) -> list[Truth]:
    """The caller fills the list: one condition has a truth for each set of macros that it has met."""
    return []


def evaluate(text: str, target: str, lookup: Lookup, has_include: HasInclude, budget: Budget) -> Truth:
    available = targets.available(target)
    earlier = _earlier_truths(text, available)
    for truth in earlier:
        if all(lookup(name) is macro for name, macro in truth.consulted):
            return truth
    evaluation = _Evaluation(text, lookup, has_include, budget)
    newest = available.newest
    values = {available: evaluation.on(newest)}
    varies = any(isinstance(macro, Varying) for macro in evaluation.consulted.values())
    if evaluation.probes_files or varies:
        values, left = {}, available
        while left:
            value = evaluation.on(left.newest)
            alike = left & evaluation.agreeing_with(left.newest)
            values[alike], left = value, left - alike
    true_on = releases.union(where for where, value in values.items() if value is not UNKNOWN and value)
    by_arch = None
    if evaluation.consulted.get("__CUDA_ARCH__"):
        old, future = (bool(evaluation.on(newest, {"__CUDA_ARCH__": arch})) for arch in (100, 99990))
        by_arch = (old, future)
    truth = Truth(
        true_on,
        releases.union(where for where, value in values.items() if value is UNKNOWN),
        tuple(evaluation.consulted.items()),
        frozenset(evaluation.zeroed),
        evaluation.misjudged(true_on) & available,
        by_arch,
        evaluation.assumed(newest),
        tuple((name, where if varies else available) for name, where in evaluation.called.items()),
        varies or by_arch is not None,
    )
    if not evaluation.probes_files:
        earlier[:] = [truth, *earlier[:_MOST_REMEMBERED]]
    return truth


@functools.lru_cache(maxsize=4096)
def depends_on(doubtful: frozenset[str], text: str, truth: Truth, release: Release) -> bool:
    """Could the result change with these macros? `defined(_WIN32) && UNKNOWN` is false whatever UNKNOWN is."""
    consulted = dict(truth.consulted)
    return _Evaluation(text, consulted.get, lambda _: None).on(release, unknown=doubtful) is UNKNOWN


def constant(name: str, lookup: Lookup) -> int | None:
    """The value of a macro that is a plain integer expression."""
    evaluation = _Evaluation(name, lookup, lambda _: None)
    value = evaluation.on(releases.known()[0])
    return value if isinstance(value, int) and not evaluation.zeroed else None
