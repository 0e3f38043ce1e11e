"""Finds the boundaries between the releases that see different text in a unit, on the device or the host pass.

A boundary is given as the set of releases on one side of it. `verify --since` compiles a changed entry once on each
side of every boundary.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Sequence

from kbuild.checking.analysis.preprocess import conditions, environment, predefined
from kbuild.checking.analysis.preprocess.conditions import ConditionResult
from kbuild.checking.analysis.preprocess.directives import Pass
from kbuild.checking.analysis.preprocess.macros import Budget, Macro
from kbuild.checking.analysis.preprocess.predefined import VaryingMacro
from kbuild.checking.analysis.preprocess.trace import Place
from kbuild.checking.analysis.settings import Settings, for_host_pass
from kbuild.cuda import releases, targets
from kbuild.cuda.releases import ReleaseSet
from kbuild.errors import SourceError
from kbuild.project.sources import text as source_text
from kbuild.project.sources.reader import Reader

_VERSION_NAME = re.compile(r"_VER(?:SION|_|$)")
_LITERAL = re.compile(f"{source_text.STRING}|{source_text.CHARACTER}")
_TOKEN = re.compile(r"\w+|&&|\|\||<<|>>|->|[<>=!]=|\S")
_ARITHMETIC_BODY = re.compile(r"[\w\s()+*/%-]*")
_ARITHMETIC = frozenset("+-*/%")
_COMPARISONS = frozenset(("<", "<=", ">", ">=", "==", "!="))
# The tokens that may come directly before or after a complete comparison.
_DELIMITERS = frozenset(("", "(", ")", "&&", "||", "?", ":", ",", ";", "=", "return"))
_PRINTS = re.compile(r"printf|\bc(?:out|err|log)\b|to_string")
_CONDITION = re.compile(r"^[ \t]*#[ \t]*(?:el)?if(n?def)?\b(.*)", re.M)
_OTHER_DIRECTIVE = re.compile(r"^[ \t]*#(?![ \t]*define\b).*", re.M)


class _VersionTests:
    """Finds the version tests of one pass that its evaluated `#if` lines do not account for.

    These are the tests in C++ code, in conditions that are in doubt, and in the branches that those skipped.
    """

    def __init__(self, run: Pass) -> None:
        self._run = run
        self._available = targets.available(run.target)
        self._unit_macros = [macro for _, _, macro in run.definitions if macro]
        self._derived_versions = self._find_derived_versions()

    def _lookup(self, name: str) -> Macro | None:
        """Looks up a macro, and treats the toolkit's version macros as defined even without their headers.

        A header that was not read may have included the header that defines the version.
        """
        macro = self._run.environment.lookup(name)
        if macro or not _VERSION_NAME.search(name):
            return macro
        header = environment.header_defining(name)
        if not header:
            return None
        return predefined.toolkit_macro(name, self._run.target, self._run.environment.seen_headers.plus(header))

    def _is_toolkit_version(self, name: str) -> bool:
        """Tells whether the name is a macro in which the toolkit gives a version."""
        is_defined_by_unit = self._run.environment.unit_macros.get(name) is not None
        is_varying = name.startswith("__CUDACC_VER") or isinstance(self._lookup(name), VaryingMacro)
        return bool(_VERSION_NAME.search(name)) and is_varying and not is_defined_by_unit

    def _find_derived_versions(self) -> set[str]:
        """Returns the unit's macros that are plain arithmetic on the toolkit's versions, and so are versions too."""
        derived: set[str] = set()
        for macro in self._unit_macros:
            if not _may_mention_version(macro.body, derived):
                continue
            if macro.parameters is not None or not _ARITHMETIC_BODY.fullmatch(macro.body):
                continue
            names = {word for word in source_text.words(macro.body) if not word[0].isdigit()}
            if names and all(name in derived or self._is_toolkit_version(name) for name in names):
                derived.add(macro.name)
        return derived

    def _is_version(self, name: str) -> bool:
        if name in self._derived_versions:
            return True
        return "_VER" in name and self._is_toolkit_version(name)

    def _mentions_version(self, code: str) -> bool:
        return any(map(self._is_version, source_text.words(code)))

    def _all_boundaries(self) -> Iterator[ReleaseSet]:
        """Returns a boundary around every release, for a test that could not be evaluated."""
        return map(releases.only, self._available)

    def _condition_boundaries(self, condition: str) -> Iterator[ReleaseSet]:
        result = conditions.evaluate(condition, self._run.target, self._lookup, lambda _: None, Budget())
        if result.unknown_on:
            yield from self._all_boundaries()
        else:
            yield result.true_on

    def _fits_in_comparison(self, token: str) -> bool:
        return token in _ARITHMETIC or token in _COMPARISONS or token[0].isdigit() or self._is_version(token)

    def _comparison_at(self, tokens: Sequence[str], index: int) -> str | None:
        """Returns the comparison around a token, or None unless it consists only of numbers and versions."""
        start, end = index, index + 1
        while True:
            while start and self._fits_in_comparison(tokens[start - 1]):
                start -= 1
            while end < len(tokens) and self._fits_in_comparison(tokens[end]):
                end += 1
            before = tokens[start - 1] if start else ""
            after = tokens[end] if end < len(tokens) else ""
            if _COMPARISONS.intersection(tokens[start:end]):
                is_delimited = before in _DELIMITERS and after in _DELIMITERS
                has_operands = tokens[start] not in _COMPARISONS and tokens[end - 1] not in _COMPARISONS
                return " ".join(tokens[start:end]) if is_delimited and has_operands else None
            if (before, after) != ("(", ")"):
                return None
            start, end = start - 1, end + 1

    def _code_boundaries(self, code: str) -> Iterator[ReleaseSet]:
        """Yields the boundaries that the versions in some C++ code make.

        A version that is compared with a number makes the boundary of that comparison. A version that is only printed
        makes none. Any other use may tell any two releases apart.
        """
        versions = set(filter(self._is_version, source_text.words(code)))
        if not versions:
            return
        for statement in re.split("[;{}]", _LITERAL.sub("", code)):
            if not any(name in statement for name in versions):
                continue
            tokens = _TOKEN.findall(statement)
            for index, token in enumerate(tokens):
                if token not in versions:
                    continue
                if comparison := self._comparison_at(tokens, index):
                    yield from self._condition_boundaries(comparison)
                elif not _PRINTS.search(statement):
                    yield from self._all_boundaries()

    def _used_macro_bodies(self, pieces: Sequence[str]) -> Iterator[str]:
        """Yields the body of each macro that mentions a version and that the code uses, directly or indirectly."""
        macros = [macro for macro in self._unit_macros if macro.name not in self._derived_versions]
        for macro in macros:
            if not _may_mention_version(macro.body, self._derived_versions) or not self._mentions_version(macro.body):
                continue
            users = [macro.name]
            for name in users:  # the list grows until it holds every macro that leads to this one
                users += {user.name for user in macros if name in user.body}.difference(users)
            if any(name in piece for name in users for piece in pieces):
                yield macro.body

    def boundaries(self) -> Iterator[ReleaseSet]:
        """Yields the boundary of each version test."""
        run = self._run
        doubtful_spans = [place for place, _, doubt in run.conditions if doubt]
        doubtful_spans += [Place(file, start, end) for file, start, end, _ in run.skipped_branches]
        doubtful_text = "\n".join(file.code[start:end] for file, start, end in doubtful_spans)
        for ifdef_suffix, condition in _CONDITION.findall(doubtful_text):
            if self._mentions_version(condition):
                yield from self._condition_boundaries(f"defined {condition}" if ifdef_suffix else condition)
        pieces = [_OTHER_DIRECTIVE.sub("", doubtful_text)]
        pieces += [file.code[start:end] for file, start, end, _ in run.chunks]
        candidates = [piece for piece in pieces if _may_mention_version(piece, self._derived_versions)]
        candidates += self._used_macro_bodies(pieces)
        for code in candidates:
            yield from self._code_boundaries(code)


def _may_mention_version(code: str, derived_versions: Collection[str]) -> bool:
    """Tells, by a quick search for substrings, whether the code may name a toolkit version or a derived version."""
    return "_VER" in code or any(name in code for name in derived_versions)


def _depends_on_target(result: ConditionResult) -> bool:
    return any(name.startswith("__CUDA_ARCH") for name, _ in result.consulted)


def _passes_covering(
    reader: Reader, settings: Settings, target: str, remaining: ReleaseSet, path: str, root: str
) -> Iterator[Pass]:
    """Yields as many passes as it takes to cover the releases."""
    while remaining:
        run = Pass(reader, settings, target, remaining, path, root)
        yield run
        remaining -= run.releases


def all_passes(
    reader: Reader, path: str, root: str, target: str, variants: Sequence[tuple[Settings, ReleaseSet]]
) -> Iterator[Pass]:
    """Preprocesses the unit for the device, and also for the host if the host could see different text."""
    for settings, candidates in variants:
        device_passes = list(_passes_covering(reader, settings, target, candidates, path, root))
        yield from device_passes
        if any(_depends_on_target(result) for run in device_passes for _, result, _ in run.conditions):
            yield from _passes_covering(reader, for_host_pass(settings), target, candidates, path, root)


def find_boundaries(
    reader: Reader, path: str, root: str, target: str, variants: Sequence[tuple[Settings, ReleaseSet]]
) -> set[ReleaseSet]:
    """Returns the unit's boundaries. Two releases see the same text if every set holds both or neither."""
    if path.lower().endswith(".ptx"):
        return set()
    try:
        runs = list(all_passes(reader, path, root, target, variants))
        boundaries = {run.releases for run in runs}
        for run in runs:
            boundaries.update(boundary & run.releases for boundary in _VersionTests(run).boundaries())
    except (SourceError, RecursionError):
        return set(map(releases.only, targets.available(target)))
    return boundaries
