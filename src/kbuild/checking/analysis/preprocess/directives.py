"""Follows a unit's directives to find its live text. Macros in that text are left for `expansion`.

A pass runs for one release, the newest of its candidates, and stands for all on which it would have gone the same way.
"""

from __future__ import annotations

import copy
import os
import re
from collections.abc import Hashable, Iterable
from dataclasses import dataclass

from kbuild.checking.analysis.preprocess import conditions, environment, macros
from kbuild.checking.analysis.preprocess.conditions import Truth
from kbuild.checking.analysis.preprocess.environment import Environment
from kbuild.checking.analysis.preprocess.macros import Budget, Expander, Macro
from kbuild.checking.analysis.preprocess.predefined import Opaque, agreeing_on, on_release
from kbuild.checking.analysis.preprocess.trace import Chunk, Context, Event, Place, Trace
from kbuild.checking.analysis.settings import Settings
from kbuild.cuda import catalog, headers, releases
from kbuild.cuda.releases import ReleaseSet
from kbuild.errors import SourceError
from kbuild.project.dependencies.dependency import Dependency, owner_of
from kbuild.project.sources.reader import Reader
from kbuild.project.sources.text import Directive, SourceFile
from kbuild.system import encoding
from kbuild.system.files import joined

MAX_INCLUDE_DEPTH = 200
MAX_DIRECTIVES = 2_000_000
MAX_LIVE_BYTES = 128 << 20

_MOST_INCLUSIONS = 128  # of one header
_HEADER_NAME = re.compile(r'"([^"]*)"|<([^>]*)>')
_WORD = re.compile(r"[\w$]*")
_MACRO_STACK = re.compile(r'(push|pop)_macro\s*\(\s*"([\w$]+)"')
FEATURE_MACRO = re.compile(r"__CUDA_ARCH_(?:FEAT|SPECIFIC|FAMILY)")


@dataclass
class _Tally:
    """The little that a pass keeps, beside its trace and its macros."""

    agreeing: ReleaseSet  # the releases that would have made each choice that was made
    directives_left: int = MAX_DIRECTIVES
    bytes_left: int = MAX_LIVE_BYTES
    has_unread_kernels: bool = False
    tunes_diagnostics: bool = False


@dataclass(eq=False)
class _Inclusion:
    """What a header did in a pass that had done nothing but include other headers."""

    trace: Trace
    texts: set[str]  # of the files that it opened
    once: set[str]
    environment: Environment  # with only the macros that it set
    tally: _Tally


class _Inclusions(dict[Hashable, _Inclusion]):
    """What including a header did, by what had come before it."""


class Pass(Trace):
    def __init__(
        self, reader: Reader, settings: Settings, target: str, candidates: ReleaseSet, path: str, root: str
    ) -> None:
        super().__init__()
        self.settings = settings
        self.target = target
        self.release = candidates.newest
        self.environment = Environment(settings, target)
        self._reader = reader
        self._budget = Budget(of_directives=True)
        self._tally = _Tally(releases.everything())
        self._once: set[str] = set()
        self._open_texts: list[str] = []
        # All that has happened so far, for as long as that is only the inclusion of headers.
        self._past: object = None
        self._run(path, root)
        self.releases = candidates & self._tally.agreeing
        self.dependencies = dict(self.looked_for)  # every path that was looked for, found or not
        self.files = {path: file for path, file in self.dependencies.items() if file}
        self.has_unread_kernels = self._tally.has_unread_kernels  # in the `.cuh` files of a host library
        self.tunes_diagnostics = self._tally.tunes_diagnostics

    def _run(self, path: str, root: str) -> None:
        for name, macro in environment.of_command_line(self.settings):
            self._set(name, macro)
        self._past = (self.settings, self.target, self.release)
        if main := self._open(path):
            for name in self.settings.forced_includes:
                self._include(name, root, Place(main, 0, 0), Context(), 0)
            self._process(main, Context(), 0)

    def meaning(self, macro: Macro | None) -> Macro | None:
        """The macro on this pass's release. Whoever asks must allow for `agreeing_on`."""
        macro = on_release(macro, self.release)
        return None if isinstance(macro, Opaque) else macro

    def agreeing_on(self, consulted: Iterable[Macro | None]) -> ReleaseSet:
        """The releases on which these macros mean what they do on this pass's."""
        return agreeing_on(consulted, self.release)

    def _meaning_in_a_directive(self, name: str) -> Macro | None:
        macro = self.environment.lookup(name)
        self._past = None
        self._tally.agreeing &= self.agreeing_on([macro])
        return self.meaning(macro)

    def _agree(self, where: ReleaseSet) -> bool:
        holds = self.release in where
        self._tally.agreeing &= where if holds else releases.everything() - where
        return holds

    def _set(self, name: str, macro: Macro | None) -> None:
        self.environment.own[name] = macro
        self.definitions.append((len(self.chunks), name, macro))

    def _open(self, path: str) -> SourceFile | None:
        self.looked_for.append((path, source := self._reader.open(path)))
        return source

    def _find(self, name: str, beside: str | None, after: str = "") -> SourceFile | None:
        if "\0" in name:
            return None
        if not name.isascii():
            name = encoding.to_path(name) if max(name) <= "\xff" else name
        folders = list(self.settings.include_dirs)
        if after:
            folders = folders[
                next((n + 1 for n, folder in enumerate(folders) if after.startswith(folder + os.sep)), 0) :
            ]
        elif beside is not None:
            folders.insert(0, beside)
        paths = (joined(folder, name) for folder in ([os.sep] if os.path.isabs(name) else folders))
        return next(filter(None, map(self._open, paths)), None)

    def _include(
        self, name: str, beside: str | None, place: Place, context: Context, depth: int, after: str = ""
    ) -> None:
        if source := self._find(name, beside, after):
            if depth >= MAX_INCLUDE_DEPTH:
                raise SourceError(f"includes nest deeper than the limit of {MAX_INCLUDE_DEPTH}; is a guard missing?")
            if source.text not in self._once:
                self._include_file(source, context, depth + 1)
            return
        self._past = None
        if headers.is_system(name):
            self.environment.include_system(name)
        elif catalog.shipped(name):
            self.toolkit_headers.append(Event(name, place, context.doubt))
            self.environment.seen_headers = self.environment.seen_headers.plus(name)
        elif (dependency := owner_of(name, self.settings.dependencies)) and dependency.is_host:
            self._trust(dependency, name)
        else:
            self._miss(Event(f'"{name}"' if beside else f"<{name}>", place, context.doubt))

    def _include_file(self, source: SourceFile, context: Context, depth: int) -> None:
        """Most units start with the same few headers, which are followed once for all of them."""
        if (past := self._past) is None:
            self._process(source, context, depth)
            return
        known = source.memo.part(_Inclusions)
        if (earlier := known.get(past)) and earlier.texts.isdisjoint(self._open_texts):
            self.extend(earlier.trace)
            self._once |= earlier.once
            self.environment = earlier.environment.having(self.environment.own | earlier.environment.own)
            self._tally, self._past = copy.copy(earlier.tally), earlier
            return
        lengths, once = self.lengths(), set(self._once)
        self._process(source, context, depth)
        trace, self._past = self.since(lengths), None
        texts = {source.text, *(file.text for _, file in trace.looked_for if file)}
        # A header that includes one of its includers may go another way in another unit.
        if texts.isdisjoint(self._open_texts):
            if len(known) >= _MOST_INCLUSIONS:
                del known[next(iter(known))]
            after = self.environment.having({name: macro for _, name, macro in trace.definitions})
            self._past = known[past] = _Inclusion(trace, texts, self._once - once, after, copy.copy(self._tally))

    def _trust(self, dependency: Dependency, header: str) -> None:
        environment = self.environment
        self._tally.has_unread_kernels |= header.endswith(".cuh")
        if dependency not in environment.dependencies:
            environment.dependencies.add(dependency)
            for macro in filter(None, map(macros.define, dependency.models)):
                if macro.name not in environment.own:
                    self._set(macro.name, macro)
        for own, brought in dependency.brings:
            if own == header:
                environment.seen_headers = environment.seen_headers.plus(brought)
        environment.seen_headers = environment.seen_headers.blurred()

    def _miss(self, header: Event) -> None:
        self._past = None
        self.missing_headers.append(header)
        self.environment.missing.append(header.text)
        self.environment.seen_headers = self.environment.seen_headers.blurred(is_lost=True)

    def _include_directive(self, directive: Directive, place: Place, context: Context, depth: int) -> None:
        match = _HEADER_NAME.match(directive.rest)
        if match is None:
            expander = Expander(self._meaning_in_a_directive, budget=self._budget)
            tokens = expander.expand(list(macros.tokenize(directive.rest)))
            match = _HEADER_NAME.match("".join(token.text for token in tokens))
        if match is None:
            self._miss(Event('"(computed)"', place, context.doubt))
            return
        beside = os.path.dirname(place.file.path) if match[1] is not None else None
        after = place.file.path if directive.keyword == "include_next" else ""
        self._include(match[1] or match[2] or "", beside, place, context, depth, after)

    def _has_include(self, spelled: str, file: SourceFile) -> ReleaseSet | None:
        name = spelled[1:-1]
        if self._find(name, os.path.dirname(file.path) if spelled[:1] == '"' else None):
            return releases.everything()
        if headers.is_system(name):
            return releases.everything()
        if owner_of(name, self.settings.dependencies):
            return None
        return catalog.shipped(name) or (releases.NONE if spelled[:1] == '"' else None)

    def _test(self, directive: Directive, place: Place, outer_doubt: str) -> tuple[bool, str, Truth]:
        text = directive.rest
        if directive.keyword.endswith("def"):
            text = f"{'!' if directive.keyword.endswith('ndef') else ''}defined {_first_word(text)}"
        lookup = self.environment.lookup
        truth = conditions.evaluate(
            text, self.target, lookup, lambda name: self._has_include(name, place.file), self._budget
        )
        doubt = "its `#if` could not be evaluated" if self._agree(truth.unknown_on) else ""
        if truth.assumed:
            doubt = f"{truth.assumed} depends on the host compiler"
        doubts = {name: why for name, macro in truth.consulted if (why := self.environment.doubt(name, macro))}
        if doubts and conditions.depends_on(frozenset(doubts), text, truth, self.release):
            doubt = next(iter(doubts.values()))
        for name, where in truth.called:
            if any(self.environment.seen_headers.macro_homes(name)):
                self.bad_calls.append((Event(name, place, outer_doubt or doubts.get(name, "")), where))
        self.tests.append((place, truth, doubt))
        return self._agree(truth.true_on), doubt, truth

    def _enter_group(self, file: SourceFile, index: int, outer: Context) -> tuple[int, Context | None]:
        """Find the live branch: the directive that opens it and its context, or the `#endif` and None."""
        directives = file.directives
        doubt, guard, fenced, on_old, on_future = "", None, outer.fenced, True, True
        passed_over, chosen, first, versioned = [], None, index, outer.versioned
        while (directive := directives[index]).keyword != "endif":
            if chosen is None:
                holds = True
                if directive.keyword != "else":
                    place = Place(file, directive.start, directive.end)
                    holds, why, truth = self._test(directive, place, outer.doubt or doubt)
                    doubt = doubt or ("" if _is_include_guard(directives, index) else why)
                    versioned = versioned or truth.is_versioned
                    if truth.by_arch:
                        guard = place
                        on_old &= truth.by_arch[0] == holds
                        on_future &= truth.by_arch[1] == holds
                    fenced = fenced or any(
                        FEATURE_MACRO.match(name) or self.environment.own.get(name) for name, _ in truth.consulted
                    )
                chosen = index if holds else None
            if chosen != index and doubt:
                passed_over.append(index)
            index = file.next_branch[index]
        for branch in passed_over:
            self._pass_over(file, branch, doubt)
        if chosen is None:
            return index, None
        self.entered.append((file.path, chosen))
        if chosen == first and doubt and directives[first + 1].keyword == "define":
            # `#ifndef X / #define X 1`: the default may not be the value.
            self.environment.tainted[_first_word(directives[first + 1].rest)] = doubt
        open_guard = guard if not on_old else outer.open_guard
        return chosen, Context(outer.doubt or doubt, open_guard, fenced or not on_future, versioned)

    def _pass_over(self, file: SourceFile, index: int, doubt: str) -> None:
        end = file.next_branch[index]
        self.passed_over.append(Chunk(file, file.directives[index].end, file.directives[end].start, Context(doubt)))
        self.entered += ((file.path, inner) for inner in range(index, end))
        for directive in file.directives[index + 1 : end]:
            if directive.keyword in ("define", "undef"):
                self.environment.tainted[_first_word(directive.rest)] = doubt
            elif directive.keyword == "include" and (name := _HEADER_NAME.match(directive.rest)):
                header = self._find(name[1] or name[2] or "", os.path.dirname(file.path) if name[1] else None)
                self.entered += ((header.path, inner) for inner in range(len(header.directives))) if header else ()
                if header and re.search(r"\basm\b|__asm__|__global__", header.code):
                    self.skipped_headers.append(Event(header.path, Place(file, directive.start, directive.end), doubt))

    def _pragma(self, file: SourceFile, text: str) -> None:
        if text == "once":
            self._once.add(file.text)
        elif stack := _MACRO_STACK.match(text):
            if stack[1] == "push":
                self.environment.push(stack[2])
            else:
                self._set(stack[2], self.environment.pop(stack[2]))
        elif "diag" in text or "system_header" in text:
            self._tally.tunes_diagnostics = True

    def _process(self, file: SourceFile, context: Context, depth: int) -> None:
        directives, code, next_branch = file.directives, file.code, file.next_branch
        outer: list[Context] = []
        index = position = 0
        self._open_texts.append(file.text)
        while True:
            end = directives[index].start if index < len(directives) else len(code)
            if end - position > 1 and (end - position > 200 or not code[position:end].isspace()):
                self.chunks.append(Chunk(file, position, end, context))
                self._tally.bytes_left -= end - position
                self._past = None
            self._tally.directives_left -= 1
            if self._tally.directives_left < 0 or self._tally.bytes_left < 0:
                limits = f"{MAX_DIRECTIVES:,} directives or {MAX_LIVE_BYTES >> 20} MiB"
                raise SourceError(f"with its includes it is past the limit of {limits}")
            if index == len(directives):
                self._open_texts.pop()
                return
            directive = directives[index]
            keyword = directive.keyword
            if keyword != "include" and (keyword, directive.rest) != ("pragma", "once"):
                self._past = None
            if keyword == "define" or keyword == "undef":
                macro = macros.define(directive.rest) if keyword == "define" else None
                name = macro.name if macro else _first_word(directive.rest)
                self._set(name, macro)
                if context.doubt:
                    self.environment.tainted[name] = context.doubt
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
            elif keyword == "pragma":
                self._pragma(file, directive.rest)
            position = directives[index].end
            index += 1


def _first_word(text: str) -> str:
    match = _WORD.match(text)
    return match[0] if match else ""


def _is_include_guard(directives: list[Directive], index: int) -> bool:
    following = directives[index + 1]
    return following.keyword == "define" and following.rest in re.findall(r"\w+", directives[index].rest)
