"""Follows a unit's directives to find its live text. Macros in that text are left for `expansion`.

Text is *live* if no `#if` excludes it. A *pass* is one run of the preprocessor over a unit. It runs for the newest of
its candidate releases, and its result holds for every candidate that would have taken the same branches.
"""

from __future__ import annotations

import copy
import os
import re
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

from kbuild.checking.analysis.preprocess import conditions, environment, macros
from kbuild.checking.analysis.preprocess.conditions import ConditionResult
from kbuild.checking.analysis.preprocess.environment import Environment
from kbuild.checking.analysis.preprocess.macros import Budget, Expander, Macro
from kbuild.checking.analysis.preprocess.predefined import OpaqueMacro, agreeing_releases, on_release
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

_MOST_INCLUSIONS = 128  # how many are remembered for one header
_HEADER_NAME = re.compile(r'"([^"]*)"|<([^>]*)>')
_WORD = re.compile(r"[\w$]*")
_MACRO_STACK = re.compile(r'(push|pop)_macro\s*\(\s*"([\w$]+)"')
_FEATURE_MACRO = re.compile(r"__CUDA_ARCH_(?:FEAT|SPECIFIC|FAMILY)")
_DEVICE_CODE = re.compile(r"\basm\b|__asm__|__global__")
_LONGEST_DROPPED_BLANK = 200  # longer text is kept as a chunk without checking whether it is blank


@dataclass
class _PassState:
    """Holds the state of a pass other than its trace and its macros."""

    agreeing: ReleaseSet  # the releases that would have made every choice that the pass made
    directives_left: int = MAX_DIRECTIVES
    bytes_left: int = MAX_LIVE_BYTES
    has_unread_kernels: bool = False
    tunes_diagnostics: bool = False


@dataclass(eq=False)
class _Inclusion:
    """Records the effect of a header on a pass that had only included other headers, so that it can be replayed."""

    trace: Trace
    texts: set[str]  # the contents of the files that it opened
    pragma_once_texts: set[str]
    environment: Environment  # its `unit_macros` are only the macros that the header set
    state: _PassState


class _Inclusions(dict[Hashable, _Inclusion]):
    """Maps the history of a pass to the effect that one header had after that history."""


class Pass(Trace):
    """Preprocesses a unit when it is constructed. `releases` holds the candidates for which the result is valid."""

    def __init__(
        self, reader: Reader, settings: Settings, target: str, candidates: ReleaseSet, path: str, root: str
    ) -> None:
        super().__init__()
        self.settings = settings
        self.target = target
        self.release = candidates.newest
        self.environment = Environment(settings, target)
        self._reader = reader
        self._budget = Budget(for_directives=True)
        self._state = _PassState(releases.everything())
        self._pragma_once_texts: set[str] = set()
        self._open_texts: list[str] = []
        # A key that identifies all that the pass has done so far. It is None once the pass has done anything but
        # include headers, and then no inclusion is replayed or recorded.
        self._history: object = None
        self._run(path, root)
        self.releases = candidates & self._state.agreeing
        self.dependencies = dict(self.looked_for)  # every path that was looked for, found or not
        self.files = {path: file for path, file in self.dependencies.items() if file}
        self.has_unread_kernels = self._state.has_unread_kernels  # in the `.cuh` files of a host library
        self.tunes_diagnostics = self._state.tunes_diagnostics

    def _run(self, path: str, root: str) -> None:
        for name, macro in environment.command_line_macros(self.settings):
            self._set_macro(name, macro)
        self._history = (self.settings, self.target, self.release)
        if source := self._open(path):
            for name in self.settings.forced_includes:
                self._include(name, root, Place(source, 0, 0), Context(), 0)
            self._process(source, Context(), 0)

    def resolve(self, macro: Macro | None) -> Macro | None:
        """Returns the definition to expand on this pass's release, or None if there is none.

        The answer holds only on the macro's `agreeing_releases`, so the caller must narrow its own result to those.
        """
        macro = on_release(macro, self.release)
        return None if isinstance(macro, OpaqueMacro) else macro

    def agreeing_releases(self, consulted: Iterable[Macro | None]) -> ReleaseSet:
        """Returns the releases on which these macros mean the same as on this pass's release."""
        return agreeing_releases(consulted, self.release)

    def _resolve_in_directive(self, name: str) -> Macro | None:
        macro = self.environment.lookup(name)
        self._history = None
        self._state.agreeing &= self.agreeing_releases([macro])
        return self.resolve(macro)

    def _decide(self, true_on: ReleaseSet) -> bool:
        """Tells whether the pass's release is in the set, and narrows the pass to the releases on the same side."""
        holds = self.release in true_on
        if holds:
            self._state.agreeing &= true_on
        else:
            self._state.agreeing -= true_on
        return holds

    def _set_macro(self, name: str, macro: Macro | None) -> None:
        self.environment.unit_macros[name] = macro
        self.definitions.append((len(self.chunks), name, macro))

    def _open(self, path: str) -> SourceFile | None:
        source = self._reader.open(path)
        self.looked_for.append((path, source))
        return source

    def _search_folders(self, local_dir: str | None, after_path: str) -> Sequence[str]:
        folders = self.settings.include_dirs
        if after_path:
            for index, folder in enumerate(folders):
                if after_path.startswith(folder + os.sep):
                    return folders[index + 1 :]
            return folders
        return folders if local_dir is None else (local_dir, *folders)

    def _find_header(self, name: str, local_dir: str | None, after_path: str = "") -> SourceFile | None:
        """Searches the include folders for a header.

        `local_dir` is searched first, as for a name in quotes. For `#include_next`, `after_path` is the including
        file, and the search starts after the folder that holds it.
        """
        if "\0" in name:
            return None
        if not name.isascii() and max(name) <= "\xff":
            name = encoding.to_path(name)
        folders = (os.sep,) if os.path.isabs(name) else self._search_folders(local_dir, after_path)
        for folder in folders:
            # An installed toolkit has only one release's headers, and the tables have every release's.
            if headers.is_toolkit_folder(folder) and catalog.shipped(name):
                continue
            if source := self._open(joined(folder, name)):
                return source
        return None

    def _include(
        self, name: str, local_dir: str | None, place: Place, context: Context, depth: int, after_path: str = ""
    ) -> None:
        """Follows a header of the project, or records that a header belongs to someone else or is missing."""
        if source := self._find_header(name, local_dir, after_path):
            if depth >= MAX_INCLUDE_DEPTH:
                raise SourceError(f"includes nest deeper than the limit of {MAX_INCLUDE_DEPTH}; is a guard missing?")
            if source.text not in self._pragma_once_texts:
                self._include_file(source, context, depth + 1)
            return
        self._history = None
        if headers.is_system(name):
            self.environment.include_system(name)
        elif catalog.shipped(name):
            self.toolkit_headers.append(Event(name, place, context.doubt))
            self.environment.seen_headers = self.environment.seen_headers.plus(name)
        elif (dependency := owner_of(name, self.settings.dependencies)) and dependency.is_host:
            self._include_host_dependency(dependency, name)
        else:
            self._record_missing(Event(f'"{name}"' if local_dir else f"<{name}>", place, context.doubt))

    def _include_file(self, source: SourceFile, context: Context, depth: int) -> None:
        """Follows a header, or replays its recorded effect.

        Most units start with the same few headers, so those are followed once for all the units.
        """
        history = self._history
        if history is None:
            self._process(source, context, depth)
            return
        inclusions = source.memo.part(_Inclusions)
        earlier = inclusions.get(history)
        if earlier and earlier.texts.isdisjoint(self._open_texts):
            self._replay(earlier)
            return
        lengths_before = self.lengths()
        once_before = set(self._pragma_once_texts)
        self._process(source, context, depth)
        trace = self.since(lengths_before)
        self._history = None
        texts = {source.text, *(file.text for _, file in trace.looked_for if file)}
        # A header that includes one of its includers may take other branches in another unit.
        if not texts.isdisjoint(self._open_texts):
            return
        if len(inclusions) >= _MOST_INCLUSIONS:
            oldest = next(iter(inclusions))
            del inclusions[oldest]
        snapshot = self.environment.copy_with({name: macro for _, name, macro in trace.definitions})
        inclusion = _Inclusion(trace, texts, self._pragma_once_texts - once_before, snapshot, copy.copy(self._state))
        inclusions[history] = inclusion
        self._history = inclusion

    def _replay(self, inclusion: _Inclusion) -> None:
        self.extend(inclusion.trace)
        self._pragma_once_texts |= inclusion.pragma_once_texts
        unit_macros = self.environment.unit_macros | inclusion.environment.unit_macros
        self.environment = inclusion.environment.copy_with(unit_macros)
        self._state = copy.copy(inclusion.state)
        self._history = inclusion

    def _include_host_dependency(self, dependency: Dependency, header: str) -> None:
        """Applies the known effects of a host library's header, which is trusted and not read."""
        environment = self.environment
        if header.endswith(".cuh"):
            self._state.has_unread_kernels = True
        if dependency not in environment.dependencies:
            environment.dependencies.add(dependency)
            for macro in map(macros.define, dependency.models):
                if macro and macro.name not in environment.unit_macros:
                    self._set_macro(macro.name, macro)
        for library_header, toolkit_header in dependency.brings:
            if library_header == header:
                environment.seen_headers = environment.seen_headers.plus(toolkit_header)
        environment.seen_headers = environment.seen_headers.plus_unread()

    def _record_missing(self, header: Event) -> None:
        self._history = None
        self.missing_headers.append(header)
        self.environment.missing_headers.append(header.text)
        self.environment.seen_headers = self.environment.seen_headers.plus_unread(is_lost=True)

    def _include_directive(self, directive: Directive, place: Place, context: Context, depth: int) -> None:
        match = _HEADER_NAME.match(directive.rest)
        if match is None:
            expander = Expander(self._resolve_in_directive, budget=self._budget)
            tokens = expander.expand(list(macros.tokenize(directive.rest)))
            match = _HEADER_NAME.match("".join(token.text for token in tokens))
        if match is None:
            self._record_missing(Event('"(computed)"', place, context.doubt))
            return
        in_quotes, in_angles = match.groups()
        local_dir = os.path.dirname(place.file.path) if in_quotes is not None else None
        after_path = place.file.path if directive.keyword == "include_next" else ""
        self._include(in_quotes or in_angles or "", local_dir, place, context, depth, after_path)

    def _has_include(self, spelling: str, file: SourceFile) -> ReleaseSet | None:
        """Returns the releases on which `__has_include` finds a header, or None if that is not known."""
        name = spelling[1:-1]
        is_quoted = spelling.startswith('"')
        if self._find_header(name, os.path.dirname(file.path) if is_quoted else None):
            return releases.everything()
        if headers.is_system(name):
            return releases.everything()
        if owner_of(name, self.settings.dependencies):
            return None
        if shipped := catalog.shipped(name):
            return shipped
        return releases.NONE if is_quoted else None

    def _evaluate_condition(
        self, directive: Directive, place: Place, outer_doubt: str
    ) -> tuple[bool, str, ConditionResult]:
        """Returns whether the condition holds on this pass, any doubt about that, and the result on all releases."""
        text = _condition_text(directive)
        result = conditions.evaluate(
            text, self.target, self.environment.lookup, lambda name: self._has_include(name, place.file), self._budget
        )
        doubt = "its `#if` could not be evaluated" if self._decide(result.unknown_on) else ""
        if result.deciding_host_macro:
            doubt = f"{result.deciding_host_macro} depends on the host compiler"
        macro_doubts = {}
        for name, macro in result.consulted:
            if macro_doubt := self.environment.doubt_about(name, macro):
                macro_doubts[name] = macro_doubt
        if macro_doubts and conditions.depends_on(frozenset(macro_doubts), text, result, self.release):
            doubt = next(iter(macro_doubts.values()))
        for name, undefined_on in result.undefined_calls:
            if any(self.environment.seen_headers.macro_homes(name)):
                call = Event(name, place, outer_doubt or macro_doubts.get(name, ""))
                self.undefined_calls.append((call, undefined_on))
        self.conditions.append((place, result, doubt))
        return self._decide(result.true_on), doubt, result

    def _may_exclude_targets(self, result: ConditionResult) -> bool:
        """Tells whether a condition tests a target's feature macro, or a macro of the unit that may stand for one."""
        unit_macros = self.environment.unit_macros
        return any(_FEATURE_MACRO.match(name) or unit_macros.get(name) for name, _ in result.consulted)

    def _enter_conditional(self, file: SourceFile, first: int, outer: Context) -> tuple[int, Context | None]:
        """Finds the live branch of the `#if` whose directive has the index `first`.

        Returns the index of the directive that opens the branch and the branch's context. If no branch is live,
        returns the index of the `#endif` and None.
        """
        directives = file.directives
        doubt = ""
        arch_guard = None
        fenced = outer.fenced
        versioned = outer.versioned
        same_on_old_target = same_on_future_target = True
        doubtful_branches = []
        chosen = None
        index = first
        while (directive := directives[index]).keyword != "endif":
            if chosen is None:
                holds = True
                if directive.keyword != "else":
                    place = Place(file, directive.start, directive.end)
                    holds, new_doubt, result = self._evaluate_condition(directive, place, outer.doubt or doubt)
                    if new_doubt and not doubt and not _is_include_guard(directives, index):
                        doubt = new_doubt
                    versioned = versioned or result.is_versioned
                    if result.by_arch:
                        arch_guard = place
                        on_old_target, on_future_target = result.by_arch
                        same_on_old_target &= on_old_target == holds
                        same_on_future_target &= on_future_target == holds
                    fenced = fenced or self._may_exclude_targets(result)
                if holds:
                    chosen = index
            if chosen != index and doubt:
                doubtful_branches.append(index)
            index = file.next_branch[index]
        for branch in doubtful_branches:
            self._skip_doubtful_branch(file, branch, doubt)
        if chosen is None:
            return index, None
        if chosen == first and doubt and directives[first + 1].keyword == "define":
            # In `#ifndef X / #define X 1`, the compiler may see another value than this default.
            self.environment.macro_doubts[_first_word(directives[first + 1].rest)] = doubt
        open_guard = outer.open_guard if same_on_old_target else arch_guard
        return chosen, Context(outer.doubt or doubt, open_guard, fenced or not same_on_future_target, versioned)

    def _skip_doubtful_branch(self, file: SourceFile, index: int, doubt: str) -> None:
        """Records a branch that the compiler may take though the pass does not, and puts its macros in doubt."""
        end = file.next_branch[index]
        directives = file.directives
        self.skipped_branches.append(Chunk(file, directives[index].end, directives[end].start, Context(doubt)))
        for directive in directives[index + 1 : end]:
            if directive.keyword in ("define", "undef"):
                self.environment.macro_doubts[_first_word(directive.rest)] = doubt
            elif directive.keyword == "include":
                self._skip_doubtful_include(file, directive, doubt)

    def _skip_doubtful_include(self, file: SourceFile, directive: Directive, doubt: str) -> None:
        match = _HEADER_NAME.match(directive.rest)
        if match is None:
            return
        in_quotes, in_angles = match.groups()
        header = self._find_header(in_quotes or in_angles or "", os.path.dirname(file.path) if in_quotes else None)
        if header is None:
            return
        if _DEVICE_CODE.search(header.code):
            self.skipped_headers.append(Event(header.path, Place(file, directive.start, directive.end), doubt))

    def _pragma(self, file: SourceFile, text: str) -> None:
        if text == "once":
            self._pragma_once_texts.add(file.text)
        elif match := _MACRO_STACK.match(text):
            action, name = match.groups()
            if action == "push":
                self.environment.push(name)
            else:
                self._set_macro(name, self.environment.pop(name))
        elif "diag" in text or "system_header" in text:
            self._state.tunes_diagnostics = True

    def _process(self, file: SourceFile, context: Context, depth: int) -> None:
        """Follows the directives of one file, and records the live text between them."""
        directives = file.directives
        code = file.code
        next_branch = file.next_branch
        outer_contexts: list[Context] = []
        index = position = 0
        self._open_texts.append(file.text)
        while True:
            end = directives[index].start if index < len(directives) else len(code)
            length = end - position
            if length > 1 and (length > _LONGEST_DROPPED_BLANK or not code[position:end].isspace()):
                self.chunks.append(Chunk(file, position, end, context))
                self._state.bytes_left -= length
                self._history = None
            self._state.directives_left -= 1
            if self._state.directives_left < 0 or self._state.bytes_left < 0:
                limits = f"{MAX_DIRECTIVES:,} directives or {MAX_LIVE_BYTES >> 20} MiB"
                raise SourceError(f"with its includes it is past the limit of {limits}")
            if index == len(directives):
                self._open_texts.pop()
                return
            directive = directives[index]
            keyword = directive.keyword
            if keyword != "include" and (keyword, directive.rest) != ("pragma", "once"):
                self._history = None
            if keyword == "define" or keyword == "undef":
                macro = macros.define(directive.rest) if keyword == "define" else None
                name = macro.name if macro else _first_word(directive.rest)
                self._set_macro(name, macro)
                if context.doubt:
                    self.environment.macro_doubts[name] = context.doubt
            elif keyword.startswith("if") and index in next_branch:
                index, inner_context = self._enter_conditional(file, index, context)
                if inner_context is not None:
                    outer_contexts.append(context)
                    context = inner_context
            elif keyword == "endif" or index in next_branch:
                # The live branch ends here, so the remaining branches are skipped.
                while index in next_branch:
                    index = next_branch[index]
                context = outer_contexts.pop()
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


def _condition_text(directive: Directive) -> str:
    """Returns a directive's condition, with `#ifdef` and the like rewritten to use `defined`."""
    if directive.keyword.endswith("ndef"):
        return f"!defined {_first_word(directive.rest)}"
    if directive.keyword.endswith("def"):
        return f"defined {_first_word(directive.rest)}"
    return directive.rest


def _is_include_guard(directives: list[Directive], index: int) -> bool:
    """Tells whether the next directive defines, with no value, a macro that this directive tests."""
    following = directives[index + 1]
    return following.keyword == "define" and following.rest in re.findall(r"\w+", directives[index].rest)
