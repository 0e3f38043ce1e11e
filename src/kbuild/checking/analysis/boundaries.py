"""Finds the releases that see another text of a unit than their neighbours do, on the device pass or the host's.

`verify --since` tries a changed entry once on each side of such a boundary.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator, Sequence

from kbuild.checking.analysis import settings as of_flags
from kbuild.checking.analysis.preprocess import conditions, environment, predefined
from kbuild.checking.analysis.preprocess.conditions import Truth
from kbuild.checking.analysis.preprocess.directives import Pass
from kbuild.checking.analysis.preprocess.macros import Budget, Macro
from kbuild.checking.analysis.preprocess.predefined import Varying
from kbuild.checking.analysis.settings import Settings
from kbuild.cuda import releases, targets
from kbuild.cuda.releases import ReleaseSet
from kbuild.errors import SourceError
from kbuild.project.sources import text as source_text
from kbuild.project.sources.reader import Reader

_TELLS_A_VERSION = re.compile(r"_VER(?:SION|_|$)")
_LITERAL = re.compile(f"{source_text.STRING}|{source_text.CHARACTER}")
_TOKEN = re.compile(r"\w+|&&|\|\||<<|>>|->|[<>=!]=|\S")
_ARITHMETIC = frozenset("+-*/%")
_COMPARISONS = frozenset(("<", "<=", ">", ">=", "==", "!="))
# What may stand beside a whole comparison.
_DELIMITERS = frozenset(("", "(", ")", "&&", "||", "?", ":", ",", ";", "=", "return"))
_PRINTS = re.compile(r"printf|\bc(?:out|err|log)\b|to_string")
_CONDITION = re.compile(r"^[ \t]*#[ \t]*(?:el)?if(n?def)?\b(.*)", re.M)
_OTHER_DIRECTIVE = re.compile(r"^[ \t]*#(?![ \t]*define\b).*", re.M)


class _Text:
    """The version tests of one pass that its own `#if` lines do not account for."""

    def __init__(self, run: Pass) -> None:
        self._run = run
        self._available = targets.available(run.target)
        self._own = [macro for _, _, macro in run.definitions if macro]
        self._numbers = self._version_numbers()

    def _lookup(self, name: str) -> Macro | None:
        """A header that was not read may have included the one that defines a version."""
        found = self._run.environment.lookup(name)
        if found or not _TELLS_A_VERSION.search(name) or not (home := environment.home_of(name)):
            return found
        return predefined.of_toolkit(name, self._run.target, self._run.environment.seen_headers.plus(home))

    def _is_the_toolkits(self, name: str) -> bool:
        """Is it a macro by which the toolkit tells a version?"""
        is_ours = self._run.environment.own.get(name) is not None
        is_varying = name.startswith("__CUDACC_VER") or isinstance(self._lookup(name), Varying)
        return bool(_TELLS_A_VERSION.search(name)) and is_varying and not is_ours

    def _version_numbers(self) -> set[str]:
        """The project's macros that are plain arithmetic on the toolkit's, and so are versions themselves."""
        found: set[str] = set()
        for macro in self._own:
            if "_VER" not in macro.body and not any(name in macro.body for name in found):
                continue
            names = {word for word in source_text.words(macro.body) if not word[0].isdigit()}
            is_arithmetic = macro.parameters is None and re.fullmatch(r"[\w\s()+*/%-]*", macro.body)
            if is_arithmetic and names and all(name in found or self._is_the_toolkits(name) for name in names):
                found.add(macro.name)
        return found

    def _is_version(self, name: str) -> bool:
        return name in self._numbers or ("_VER" in name and self._is_the_toolkits(name))

    def _each_apart(self) -> Iterator[ReleaseSet]:
        return map(releases.only, self._available)

    def _of_condition(self, text: str) -> Iterator[ReleaseSet]:
        truth = conditions.evaluate(text, self._run.target, self._lookup, lambda _: None, Budget())
        yield from self._each_apart() if truth.unknown_on else [truth.true_on]

    def _is_plain(self, token: str) -> bool:
        return token in _ARITHMETIC or token in _COMPARISONS or token[0].isdigit() or self._is_version(token)

    def _comparison_at(self, tokens: Sequence[str], index: int) -> str | None:
        """The comparison of numbers and versions that this token is part of, if that is all that it is."""
        start, end = index, index + 1
        while True:
            while start and self._is_plain(tokens[start - 1]):
                start -= 1
            while end < len(tokens) and self._is_plain(tokens[end]):
                end += 1
            before, after = "".join(tokens[max(start - 1, 0) : start]), "".join(tokens[end : end + 1])
            if _COMPARISONS.intersection(tokens[start:end]):
                is_whole = {before, after} <= _DELIMITERS and not {tokens[start], tokens[end - 1]} & _COMPARISONS
                return " ".join(tokens[start:end]) if is_whole else None
            if (before, after) != ("(", ")"):
                return None
            start, end = start - 1, end + 1

    def _of_code(self, code: str) -> Iterator[ReleaseSet]:
        """A version that is compared is a boundary there. One that is only printed is none. Any other may be any."""
        if not (names := set(filter(self._is_version, source_text.words(code)))):
            return
        for statement in re.split("[;{}]", _LITERAL.sub("", code)):
            tokens = _TOKEN.findall(statement) if any(name in statement for name in names) else []
            for index in (index for index, token in enumerate(tokens) if token in names):
                if comparison := self._comparison_at(tokens, index):
                    yield from self._of_condition(comparison)
                elif not _PRINTS.search(statement):
                    yield from self._each_apart()

    def _mentioning(self, names: Collection[str], pieces: Iterable[str]) -> Iterator[str]:
        """Those of the pieces of code that may hold one of the names, or a version of the toolkit's."""
        return (piece for piece in pieces if "_VER" in piece or any(name in piece for name in names))

    def _used_bodies(self, pieces: Sequence[str]) -> Iterator[str]:
        """Of the macros that hold a version, and that the code uses, itself or through others."""
        others = [macro for macro in self._own if macro.name not in self._numbers]
        holding = set(self._mentioning(self._numbers, (macro.body for macro in others)))
        for macro in others:
            if macro.body in holding and any(map(self._is_version, source_text.words(macro.body))):
                users = [macro.name]
                for name in users:
                    users += {one.name for one in others if name in one.body}.difference(users)
                if any(name in piece for name in users for piece in pieces):
                    yield macro.body

    def boundaries(self) -> Iterator[ReleaseSet]:
        places = [*(place for place, _, doubt in self._run.tests if doubt), *(one[:3] for one in self._run.passed_over)]
        skipped = "\n".join(file.code[start:end] for file, start, end in places)
        for is_about_definition, condition in _CONDITION.findall(skipped):
            if any(map(self._is_version, source_text.words(condition))):
                yield from self._of_condition(f"defined {condition}" if is_about_definition else condition)
        pieces = [
            _OTHER_DIRECTIVE.sub("", skipped),
            *(file.code[start:end] for file, start, end, _ in self._run.chunks),
        ]
        for piece in (*self._mentioning(self._numbers, pieces), *self._used_bodies(pieces)):
            yield from self._of_code(piece)


def _asks_for_the_target(truth: Truth) -> bool:
    return any(name.startswith("__CUDA_ARCH") for name, _ in truth.consulted)


def _passes(reader: Reader, settings: Settings, target: str, left: ReleaseSet, path: str, root: str) -> Iterator[Pass]:
    while left:
        yield (run := Pass(reader, settings, target, left, path, root))
        left -= run.releases


def passes_of(
    reader: Reader, path: str, root: str, target: str, variants: Sequence[tuple[Settings, ReleaseSet]]
) -> Iterator[Pass]:
    """Preprocesses the unit for the device, and for the host if that could see another text."""
    for settings, where in variants:
        yield from (on_the_device := list(_passes(reader, settings, target, where, path, root)))
        if any(_asks_for_the_target(truth) for run in on_the_device for _, truth, _ in run.tests):
            yield from _passes(reader, of_flags.on_the_host_pass(settings), target, where, path, root)


def of_unit(
    reader: Reader, path: str, root: str, target: str, variants: Sequence[tuple[Settings, ReleaseSet]]
) -> set[ReleaseSet]:
    """Two releases see the same text if each set holds both or neither."""
    found: set[ReleaseSet] = set()
    if path.lower().endswith(".ptx"):
        return found
    try:
        runs = list(passes_of(reader, path, root, target, variants))
        found.update(run.releases for run in runs)
        for run in runs:
            found.update(where & run.releases for where in _Text(run).boundaries())
    except (SourceError, RecursionError):
        return set(map(releases.only, targets.available(target)))
    return found
