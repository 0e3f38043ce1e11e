"""Follows a unit's directives to find its live text. Macros in that text are left for `expansion`.

A pass runs for one release, and narrows `releases` to those on which it would have gone the same way.
"""

from __future__ import annotations

import functools
import os
import re
from typing import NamedTuple

from kbuild.analysis import conditions, macros, predefined
from kbuild.analysis.conditions import Outcome
from kbuild.analysis.findings import Location
from kbuild.analysis.library import Library
from kbuild.analysis.macros import Expander, Macro
from kbuild.analysis.predefined import Opaque, Varying
from kbuild.analysis.settings import Settings
from kbuild.analysis.source import Directive, SourceFile
from kbuild.cuda import headers, releases
from kbuild.cuda.releases import ReleaseSet
from kbuild.errors import SourceError

MAX_INCLUDE_DEPTH = 200
MAX_DIRECTIVES = 2_000_000
MAX_LIVE_BYTES = 128 << 20

_HEADER_NAME = re.compile(r'"([^"]*)"|<([^>]*)>')
_WORD = re.compile(r"[\w$]*")
_OF_THE_HOST = re.compile(r"__cpp_|__SIZEOF_|_GLIBCXX|__GLIBC|__BYTE_ORDER|[A-Z]{3,5}\d*_M(?:AX|IN)$|CHAR_BIT$")
_OF_CCCL = re.compile(r"_*(?:CUB|THRUST|CCCL|LIBCUDACXX|cccl|NV_TARGET)_")
FEATURE_MACRO = re.compile(r"__CUDA_ARCH_(?:FEAT|SPECIFIC|FAMILY)")


class Place(NamedTuple):
    file: SourceFile
    start: int
    end: int

    @property
    def location(self) -> Location:
        return Location(self.file.path, *self.file.line_and_column(self.start), self.end - self.start)


class Context(NamedTuple):
    """What the conditionals around some text say about it."""

    doubt: str = ""  # why it may be live, or not
    open_guard: Place | None = None  # a test of __CUDA_ARCH__ that every future target passes
    fenced: bool = False  # some other test may keep those targets out


class Chunk(NamedTuple):
    file: SourceFile
    start: int
    end: int
    context: Context


class Event(NamedTuple):
    """A directive that bears on the verdict."""

    text: str
    place: Place
    doubt: str


class Pass:
    def __init__(self, library: Library, settings: Settings, target: str, candidates: ReleaseSet) -> None:
        self.settings = settings
        self.target = target
        self.releases = candidates
        self.index = candidates.bit_length() - 1
        self.chunks: list[Chunk] = []
        self.passed_over: list[Chunk] = []  # branches that a doubtful condition skipped
        self.definitions: list[tuple[int, str, Macro | None]] = []  # with the chunk that each precedes
        self.tainted: dict[str, str] = {}  # macros whose definition is in doubt, and why
        self.toolkit_headers: list[Event] = []
        self.missing_headers: list[Event] = []
        self.errors: list[Event] = []
        self.tests: list[tuple[Place, Outcome, str]] = []
        self.dependencies: dict[str, None] = {}  # every path that was looked for, found or not
        self.files: dict[str, SourceFile] = {}
        self._library = library
        self._macros: dict[str, Macro | None] = {}
        self._included = frozenset(() if settings.nvrtc else (headers.IMPLICIT,))
        self.toolkit_macros = predefined.toolkit_macros(target, self._included)
        self._unmeasured_header = ""
        self._once: set[str] = set()
        self._directives_left, self._bytes_left = MAX_DIRECTIVES, MAX_LIVE_BYTES

    def run(self, path: str, root: str) -> Pass:
        for macro in filter(None, map(macros.define, self.settings.definitions)):
            self._set(macro.name, macro)
        for name in self.settings.undefined:
            self._set(name, None)
        if main := self._open(path):
            for name in self.settings.forced_includes:
                self._include(name, root, Place(main, 0, 0), Context(), 0)
            self._process(main, Context(), 0)
        return self

    def lookup(self, name: str) -> Macro | None:
        return self._macros[name] if name in self._macros else self.toolkit_macros.get(name)

    def settle(self, macro: Macro | None) -> Macro | None:
        """The macro on this pass's release; from here on the pass stands only for releases that agree."""
        if isinstance(macro, Varying):
            mine = macro.by_release[self.index]
            self.releases &= sum(1 << index for index, other in enumerate(macro.by_release) if other is mine)
            macro = mine
        return None if isinstance(macro, Opaque) else macro

    def _agree(self, where: ReleaseSet) -> bool:
        holds = bool(where >> self.index & 1)
        self.releases &= where if holds else ~where
        return holds

    def _set(self, name: str, macro: Macro | None) -> None:
        self._macros[name] = macro
        self.definitions.append((len(self.chunks), name, macro))

    def _open(self, path: str) -> SourceFile | None:
        self.dependencies[path] = None
        if source := self._library.open(path):
            self.files[path] = source
        return source

    def _find(self, name: str, beside: str | None, after: str = "") -> SourceFile | None:
        if "\0" in name:
            return None
        folders = list(self.settings.include_dirs)
        if after:
            folders = folders[
                next((n + 1 for n, folder in enumerate(folders) if after.startswith(folder + os.sep)), 0) :
            ]
        elif beside is not None:
            folders.insert(0, beside)
        paths = (_joined(folder, name) for folder in folders or [os.sep] * os.path.isabs(name))
        return next(filter(None, map(self._open, paths)), None)

    def _include(
        self, name: str, beside: str | None, place: Place, context: Context, depth: int, after: str = ""
    ) -> None:
        if source := self._find(name, beside, after):
            if depth >= MAX_INCLUDE_DEPTH:
                raise SourceError(f"includes nest deeper than the limit of {MAX_INCLUDE_DEPTH}; is a guard missing?")
            if source.text not in self._once:
                self._process(source, context, depth + 1)
        elif name in headers.shipped():
            self.toolkit_headers.append(Event(name, place, context.doubt))
            if not headers.has_measured_macros(name):
                self._unmeasured_header = name if "/" in name else self._unmeasured_header
                name = {"cub": "cub/version.cuh", "thrust": "thrust/version.h"}.get(name.split("/")[0], name)
                name = "cuda/std/version" if name.startswith("cuda/") else name
            if name not in self._included and headers.has_measured_macros(name):
                self._included |= {name}
                self.toolkit_macros = predefined.toolkit_macros(self.target, self._included)
        elif not headers.is_system(name):
            self.missing_headers.append(Event(f'"{name}"' if beside else f"<{name}>", place, context.doubt))

    def _include_directive(self, directive: Directive, place: Place, context: Context, depth: int) -> None:
        match = _HEADER_NAME.match(directive.rest)
        if match is None:
            expander = Expander(lambda name: self.settle(self.lookup(name)))
            tokens = expander.expand(list(macros.tokenize(directive.rest)))
            match = _HEADER_NAME.match("".join(token.text for token in tokens))
        if match is None:
            self.missing_headers.append(Event('"(computed)"', place, context.doubt))
            return
        beside = os.path.dirname(place.file.path) if match[1] is not None else None
        after = place.file.path if directive.keyword == "include_next" else ""
        self._include(match[1] or match[2] or "", beside, place, context, depth, after)

    def _has_include(self, spelled: str, file: SourceFile) -> ReleaseSet | None:
        name = spelled[1:-1]
        if self._find(name, os.path.dirname(file.path) if spelled[:1] == '"' else None):
            return releases.everything()
        if name in headers.shipped() or spelled[:1] == '"':
            return headers.shipped().get(name, 0)
        return releases.everything() if headers.is_system(name) else None

    def _unseen_definition(self, name: str) -> str:
        """Why a name that is no macro as far as we can see may be one to the compiler."""
        if _OF_THE_HOST.match(name):
            return f"{name} depends on the host compiler"
        if name in self._macros:
            return ""
        of_toolkit = name in headers.macro_homes()
        if _OF_CCCL.match(name) and not of_toolkit and any("/" in event.text for event in self.toolkit_headers):
            return f"a CCCL header may define {name}"
        if of_toolkit and self._unmeasured_header:
            return f"<{self._unmeasured_header}> may define {name}"
        for event in self.missing_headers:
            akin = name.lower().startswith(event.text[1:4].lower())
            if of_toolkit or akin or (event.text[0] == '"' and name[0] != "_"):
                return f"{event.text} was not found, and may define {name}"
        return ""

    def _test(self, directive: Directive, place: Place) -> tuple[bool, str, Outcome]:
        text = directive.rest
        if directive.keyword.endswith("def"):
            text = f"{'!' * directive.keyword.endswith('ndef')}defined {_first_word(text)}"
        outcome = conditions.evaluate(text, self.target, self.lookup, lambda name: self._has_include(name, place.file))
        doubt = "its `#if` could not be evaluated" if self._agree(outcome.unknown_on) else ""
        for name, macro in outcome.consulted:
            doubt = doubt or self.tainted.get(name) or ("" if macro else self._unseen_definition(name))
        self.tests.append((place, outcome, doubt))
        return self._agree(outcome.true_on), doubt, outcome

    def _enter_group(self, file: SourceFile, index: int, outer: Context) -> tuple[int, Context | None]:
        """Find the live branch: the directive that opens it and its context, or the `#endif` and None."""
        directives = file.directives
        doubt, guard, fenced, on_old, on_future = "", None, outer.fenced, True, True
        passed_over, chosen, first = [], None, index
        while (directive := directives[index]).keyword != "endif":
            if chosen is None:
                holds = True
                if directive.keyword != "else":
                    place = Place(file, directive.start, directive.end)
                    holds, why, outcome = self._test(directive, place)
                    doubt = doubt or ("" if _is_include_guard(directives, index) else why)
                    if outcome.by_arch:
                        guard = place
                        on_old &= outcome.by_arch[0] == holds
                        on_future &= outcome.by_arch[1] == holds
                    fenced = fenced or any(
                        FEATURE_MACRO.match(name) or self._macros.get(name) for name, _ in outcome.consulted
                    )
                chosen = index if holds else None
            if chosen != index and doubt:
                passed_over.append(index)
            index = file.next_branch[index]
        for branch in passed_over:
            self._pass_over(file, branch, doubt)
        if chosen is None:
            return index, None
        if chosen == first and doubt and directives[first + 1].keyword == "define":
            # `#ifndef X / #define X 1`: the default may not be the value.
            self.tainted[_first_word(directives[first + 1].rest)] = doubt
        return chosen, Context(outer.doubt or doubt, guard if not on_old else outer.open_guard, fenced or not on_future)

    def _pass_over(self, file: SourceFile, index: int, doubt: str) -> None:
        end = file.next_branch[index]
        self.passed_over.append(Chunk(file, file.directives[index].end, file.directives[end].start, Context(doubt)))
        for directive in file.directives[index + 1 : end]:
            if directive.keyword in ("define", "undef"):
                self.tainted[_first_word(directive.rest)] = doubt

    def _process(self, file: SourceFile, context: Context, depth: int) -> None:
        directives, code, next_branch = file.directives, file.code, file.next_branch
        outer: list[Context] = []
        index = position = 0
        while True:
            end = directives[index].start if index < len(directives) else len(code)
            if end - position > 1 and (end - position > 200 or not code[position:end].isspace()):
                self.chunks.append(Chunk(file, position, end, context))
                self._bytes_left -= end - position
            self._directives_left -= 1
            if self._directives_left < 0 or self._bytes_left < 0:
                limits = f"{MAX_DIRECTIVES:,} directives or {MAX_LIVE_BYTES >> 20} MiB"
                raise SourceError(f"with its includes it is past the limit of {limits}")
            if index == len(directives):
                return
            directive = directives[index]
            keyword = directive.keyword
            if keyword == "define" or keyword == "undef":
                macro = macros.define(directive.rest) if keyword == "define" else None
                name = macro.name if macro else _first_word(directive.rest)
                self._set(name, macro)
                if context.doubt:
                    self.tainted[name] = context.doubt
            elif keyword.startswith("if") and index in next_branch:
                index, inner = self._enter_group(file, index, context)
                if inner is not None:
                    outer.append(context)
                    context = inner
            elif keyword == "endif" or index in next_branch:
                while index in next_branch:
                    index = next_branch[index]
                context = outer.pop()
            elif keyword in ("include", "include_next"):
                self._include_directive(directive, Place(file, directive.start, directive.end), context, depth)
            elif keyword == "error":
                self.errors.append(Event(directive.rest, Place(file, directive.start, directive.end), context.doubt))
            elif keyword == "pragma" and directive.rest == "once":
                self._once.add(file.text)
            position = directives[index].end
            index += 1


@functools.lru_cache(maxsize=1 << 14)
def _joined(folder: str, name: str) -> str:
    return os.path.normpath(os.path.join(folder, name))


def _first_word(text: str) -> str:
    match = _WORD.match(text)
    return match[0] if match else ""


def _is_include_guard(directives: list[Directive], index: int) -> bool:
    following = directives[index + 1]
    return following.keyword == "define" and following.rest in re.findall(r"\w+", directives[index].rest)
