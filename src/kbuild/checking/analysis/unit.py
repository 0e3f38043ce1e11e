"""Analyses a unit: one source, with the headers that it includes, as it is compiled for one target.

The releases that the unit cannot tell apart form a *class*, and the unit is analysed once for each class.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence

from kbuild.checking.analysis.detect import (
    asm_sites,
    assert_sites,
    directive_sites,
    feature_sites,
    guards,
    judgement,
    member_sites,
    name_sites,
    ptx_needs,
    screen,
    standard_names,
)
from kbuild.checking.analysis.detect.sites import UnitView
from kbuild.checking.analysis.findings import Cause, Findings, Ignore, Lint, Requirement
from kbuild.checking.analysis.preprocess.directives import Pass
from kbuild.checking.analysis.preprocess.expansion import Expansion
from kbuild.checking.analysis.preprocess.trace import Place
from kbuild.checking.analysis.settings import Settings
from kbuild.cuda import targets
from kbuild.cuda.releases import NONE, ReleaseSet, union
from kbuild.errors import SourceError
from kbuild.project.sources.location import Location
from kbuild.project.sources.reader import Reader
from kbuild.project.sources.text import SourceFile

_IGNORE = re.compile(r"kbuild: ?ignore(?:\[([\w, -]*)\])?")
# The next directive, the next `asm` statement, which may span lines, or else the next line.
_NEXT_STATEMENT = re.compile(r"\s*(?:#[^\n]*|[^;\n]*asm[^;\"]*(?:\"[^\n]*\"[^;\"]*)*|[^\n]*)")


def _ignores(file: SourceFile) -> Iterator[Ignore]:
    """Yields the file's `kbuild: ignore` comments.

    A comment after code covers its own line. A comment on a line of its own covers the next statement or directive.
    """
    if "kbuild:" not in file.text:
        return
    for match in _IGNORE.finditer(file.text):
        is_in_comment = file.code[match.start()].isspace()
        if not is_in_comment:
            continue
        end = match.start()
        line_start = file.text.rfind("\n", 0, end) + 1
        is_on_its_own_line = not file.code[line_start:end].strip()
        if is_on_its_own_line and (statement := _NEXT_STATEMENT.match(file.code, end)):
            end = statement.end()
        location = Place(file, *match.span()).location
        for code in (match[1] or "").split(","):
            yield Ignore(code.strip(), location, file.line_and_column(end)[0])


def _distinct_ignores(file: SourceFile) -> dict[Ignore, None]:
    return dict.fromkeys(_ignores(file))


def _ptx_file_requirements(file: SourceFile, target: str, thorough: bool) -> Iterator[Requirement]:
    for need in ptx_needs.module_needs(file.text, target):
        if asm_sites.is_reported(need, thorough):
            location = Place(file, need.offset, need.offset + need.length).location
            yield asm_sites.to_requirement(need)._replace(location=location)


def _merge_requirements(requirements: Iterable[Requirement], by_location: bool) -> tuple[Requirement, ...]:
    """Merges the requirements that say the same thing, and drops doubtful ones that add nothing to a certain one.

    With `by_location`, requirements at different locations stay separate.
    """
    merged: dict[tuple[str, str, bool, Location | None], Requirement] = {}
    for requirement in requirements:
        location = requirement.location if by_location else None
        key = (requirement.subject, requirement.reason, bool(requirement.doubt), location)
        first = merged.setdefault(key, requirement)
        merged[key] = first._replace(fails_on=first.fails_on | requirement.fails_on)
    certain_failures: dict[tuple[str, str], ReleaseSet] = {}
    for requirement in merged.values():
        if not requirement.doubt:
            certain_failures[requirement.subject, requirement.reason] = requirement.fails_on
    kept = []
    for requirement in merged.values():
        certainly_fails_on = certain_failures.get((requirement.subject, requirement.reason), NONE)
        if not requirement.doubt or requirement.fails_on - certainly_fails_on:
            kept.append(requirement)
    return tuple(kept)


def _distinct_lints(lints: Sequence[Lint]) -> tuple[Lint, ...]:
    """Keeps the first lint of each code and location, and orders them by their last occurrence."""
    by_place = {(lint.code, lint.location): lint for lint in reversed(lints)}
    return tuple(reversed(by_place.values()))


def _dependencies(path: str, passes: Iterable[Pass]) -> tuple[str, ...]:
    """Returns the source's path, and then every other path that a pass read or looked for."""
    paths: dict[str, object] = {path: None}
    for run in passes:
        paths.update(run.dependencies)
    return tuple(paths)


class _LazyViews:
    """Builds the expansion and the views of one pass on demand, because most passes need neither."""

    def __init__(self, run: Pass, preprocess_for: Callable[[str], Pass]) -> None:
        """`preprocess_for` returns a pass over the same source for another target."""
        self._run = run
        self._preprocess_for = preprocess_for
        self._expansion: Expansion | None = None
        self._views: dict[str, UnitView] = {}

    def expansion(self) -> Expansion:
        if self._expansion is None:
            self._expansion = Expansion(self._run)
        return self._expansion

    def view(self, target: str) -> UnitView:
        if target not in self._views:
            expansion = self.expansion() if target == self._run.target else Expansion(self._preprocess_for(target))
            self._views[target] = UnitView(expansion)
        return self._views[target]

    def equivalent_releases(self) -> ReleaseSet:
        """Returns the releases on which everything that was examined so far is the same."""
        if view := self._views.get(self._run.target):
            return view.equivalent_releases()
        return (self._expansion or self._run).releases


class _Analysis:
    """Collects the findings of one unit, one class of releases at a time."""

    def __init__(self, reader: Reader, path: str, root: str, target: str, thorough: bool, every_cause: bool) -> None:
        self._every_cause = every_cause
        self._reader = reader
        self._path = path
        self._root = root
        self._target = target
        self._thorough = thorough
        self._walk_cache = judgement.WalkCache()
        self.requirements: list[Requirement] = []
        self.lints: list[Lint] = []
        self.ignores: dict[Ignore, None] = {}
        self.passes: list[Pass] = []

    def _preprocess(self, settings: Settings, target: str, candidates: ReleaseSet) -> Pass:
        run = Pass(self._reader, settings, target, candidates, self._path, self._root)
        self.passes.append(run)
        return run

    def analyse_newest(self, settings: Settings, candidates: ReleaseSet) -> ReleaseSet:
        """Analyses the unit on the newest candidate, and returns all the candidates for which the result holds."""
        run = self._preprocess(settings, self._target, candidates)
        for file in run.files.values():
            self.ignores.update(file.memo.once(_distinct_ignores, file))

        views = _LazyViews(run, lambda target: self._preprocess(settings, target, targets.available(target)))
        requirements = [*directive_sites.requirements(run), *standard_names.requirements(run)]
        ruled_out: ReleaseSet | None
        if self._thorough or self._every_cause or self.ignores:
            # A suppression must not hide a second cause, so a unit that has one needs every cause.
            ruled_out = None
        else:
            ruled_out = union(requirement.fails_on for requirement in requirements if not requirement.doubt)
        if self._needs_full_analysis(run, views, ruled_out):
            requirements += self._judge_sites(views.view(self._target), ruled_out)
        self.lints += guards.lint_conditions(run)
        self.lints += guards.lint_emptied_kernels(run, views.view)

        covered = views.equivalent_releases()
        for requirement in requirements:
            fails_on = requirement.fails_on & covered
            is_kept_though_met = self._thorough and not requirement.fails_on
            if fails_on or is_kept_though_met:
                self.requirements.append(requirement._replace(fails_on=fails_on, live_on=covered))
        return covered

    def _needs_full_analysis(self, run: Pass, views: _LazyViews, ruled_out: ReleaseSet | None) -> bool:
        if not run.chunks:
            return False
        if self._thorough:
            return True
        if ruled_out is not None and not run.releases - ruled_out:
            return False
        return screen.needs_full_analysis(run, views.expansion)

    def _judge_sites(self, view: UnitView, ruled_out: ReleaseSet | None) -> Iterator[Requirement]:
        """Yields the requirements of the sites that count, and records a lint for each guard that is too wide."""
        suspects = screen.find_suspects(view.run, view.expansion.blocks)
        # The cheapest searches come first: once every release is ruled out, the others do not run.
        sites = itertools.chain(
            feature_sites.find(view),
            name_sites.find(view, suspects.names),
            member_sites.find(view, suspects.members),
            assert_sites.find(view),
            asm_sites.find(view, self._thorough),
        )
        try:
            judged = judgement.judge(view, sites, ruled_out, self._walk_cache)
        except RecursionError:
            doubt = "it nests too deeply to follow"
            judged = [(Requirement(Cause.ERROR, "this unit", "may not build", view.names.available, doubt), 0)]
        for requirement, offset in judged:
            if requirement.kind is not Cause.CHIP_SPECIFIC:
                yield requirement
            elif not requirement.doubt and (guard := view.expansion.context_at(offset).open_guard):
                self.lints.append(guards.too_wide_lint(requirement, guard))


def analyse(
    reader: Reader,
    path: str,
    root: str,
    target: str,
    variants: Sequence[tuple[Settings, ReleaseSet]],
    *,
    thorough: bool = False,
    every_cause: bool = False,
) -> Findings:
    """Returns the findings of one source on one target.

    `variants` pairs each distinct `Settings` with the releases that use it. `thorough` skips the cheap pass, and also
    keeps the requirements that every release meets. `every_cause` keeps those that add nothing to the others.
    """
    analysis = _Analysis(reader, path, root, target, thorough, every_cause)
    problem = ""
    try:
        if path.lower().endswith(".ptx"):
            if file := reader.open(path):
                analysis.requirements += _ptx_file_requirements(file, target, thorough)
                analysis.ignores.update(_distinct_ignores(file))
        else:
            for settings, remaining in variants:
                while remaining:
                    remaining -= analysis.analyse_newest(settings, remaining)
    except SourceError as error:
        problem = str(error)
    except RecursionError:
        problem = "it nests too deeply to analyse"
    return Findings(
        _merge_requirements(analysis.requirements, by_location=every_cause or bool(analysis.ignores)),
        _distinct_lints(analysis.lints),
        tuple(analysis.ignores),
        _dependencies(path, analysis.passes),
        problem,
    )
