"""Analyses one source for one target: once per class of releases that the source can tell apart."""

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
from kbuild.checking.analysis.detect.sites import View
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


def _ignores(file: SourceFile) -> Iterator[Ignore]:
    """A comment after code covers its line. One on a line of its own covers the next statement or directive."""
    if "kbuild:" in file.text:
        for match in _IGNORE.finditer(file.text):
            if not file.code[match.start()].isspace():
                continue
            end = match.start()
            if not file.code[file.text.rfind("\n", 0, end) + 1 : end].strip():
                following = re.compile(r"\s*(?:#[^\n]*|[^;\n]*asm[^;\"]*(?:\"[^\n]*\"[^;\"]*)*|[^\n]*)").match(
                    file.code, end
                )
                end = following.end() if following else end
            location = Place(file, *match.span()).location
            for code in (match[1] or "").split(","):
                yield Ignore(code.strip(), location, file.line_and_column(end)[0])


def _of_ptx_file(file: SourceFile, target: str, thorough: bool) -> Iterator[Requirement]:
    for need in ptx_needs.of_module(file.text, target):
        if need.fails_on or (thorough and need.isa):
            location = Place(file, need.offset, need.offset + need.length).location
            yield asm_sites.requirement(need)._replace(location=location)


def _distinct_ignores(file: SourceFile) -> dict[Ignore, None]:
    return dict.fromkeys(_ignores(file))


def _merged(requirements: Iterable[Requirement], every_place: bool) -> tuple[Requirement, ...]:
    """One requirement for each thing said, and no doubt about what is certain anyway."""
    merged: dict[tuple[str, str, bool, Location | bool | None], Requirement] = {}
    for requirement in requirements:
        key = (requirement.subject, requirement.reason, bool(requirement.doubt), every_place and requirement.location)
        first = merged.setdefault(key, requirement)
        merged[key] = first._replace(fails_on=first.fails_on | requirement.fails_on)
    certain = {(one.subject, one.reason): one.fails_on for one in merged.values() if not one.doubt}
    return tuple(
        one for one in merged.values() if not one.doubt or one.fails_on - certain.get((one.subject, one.reason), NONE)
    )


class _Looks:
    """The closer looks at one pass. Each is taken only if it is asked for."""

    def __init__(self, run: Pass, on_another_target: Callable[[str], Pass]) -> None:
        self._run = run
        self._on_another_target = on_another_target
        self._expansion: Expansion | None = None
        self._views: dict[str, View] = {}

    def expansion(self) -> Expansion:
        self._expansion = self._expansion or Expansion(self._run)
        return self._expansion

    def view(self, target: str) -> View:
        if target not in self._views:
            is_own = target == self._run.target
            self._views[target] = View(self.expansion() if is_own else Expansion(self._on_another_target(target)))
        return self._views[target]

    def alike(self) -> ReleaseSet:
        """The releases for which all that was seen stands."""
        if view := self._views.get(self._run.target):
            return view.alike()
        return (self._expansion or self._run).releases


class _Analysis:
    def __init__(self, reader: Reader, path: str, root: str, target: str, thorough: bool) -> None:
        self._reader = reader
        self._path = path
        self._root = root
        self._target = target
        self._thorough = thorough
        self._walks = judgement.Walks()
        self.requirements: list[Requirement] = []
        self.lints: list[Lint] = []
        self.ignores: dict[Ignore, None] = {}
        self.passes: list[Pass] = []

    def _preprocessed(self, settings: Settings, target: str, releases: ReleaseSet) -> Pass:
        self.passes.append(run := Pass(self._reader, settings, target, releases, self._path, self._root))
        return run

    def one_class(self, settings: Settings, candidates: ReleaseSet) -> ReleaseSet:
        """Analyse the newest of the candidates, and return all for which the result stands."""
        run = self._preprocessed(settings, self._target, candidates)
        for file in run.files.values():
            self.ignores.update(file.memo.once(_distinct_ignores, file))

        looks = _Looks(run, lambda target: self._preprocessed(settings, target, targets.available(target)))
        found = [*directive_sites.requirements(run), *standard_names.requirements(run)]
        ruled_out = union(one.fails_on for one in found if not one.doubt)
        is_open = run.releases - ruled_out or self.ignores
        if run.chunks and (self._thorough or (is_open and screen.needs_a_closer_look(run, looks.expansion))):
            # A suppression must not hide a second cause, so with one about, every cause is needed.
            found += self._closely(looks.view(self._target), None if self._thorough or self.ignores else ruled_out)
        self.lints += [*guards.of_conditions(run), *guards.emptied_kernels(run, looks.view)]
        alike = looks.alike()
        for requirement in found:
            if requirement.fails_on & alike or (self._thorough and not requirement.fails_on):
                self.requirements.append(requirement._replace(fails_on=requirement.fails_on & alike, live_on=alike))
        return alike

    def _closely(self, view: View, ruled_out: ReleaseSet | None) -> Iterator[Requirement]:
        suspects = screen.suspects(view.run, view.expansion.blocks)
        # The cheapest come first: once every release is ruled out, the others are not even looked for.
        sites = itertools.chain(
            feature_sites.find(view),
            name_sites.find(view, suspects.names),
            member_sites.find(view, suspects.members),
            assert_sites.find(view),
            asm_sites.find(view, self._thorough),
        )
        try:
            judged = judgement.judge(view, sites, ruled_out, self._walks)
        except RecursionError:
            doubt = "it nests too deeply to follow"
            judged = [(Requirement(Cause.ERROR, "this unit", "may not build", view.names.available, doubt), 0)]
        for requirement, offset in judged:
            if requirement.kind is not Cause.CHIP_SPECIFIC:
                yield requirement
            elif not requirement.doubt and (guard := view.expansion.origin(offset, 1)[1].open_guard):
                self.lints.append(guards.too_wide(requirement, guard))


def analyse(
    reader: Reader,
    path: str,
    root: str,
    target: str,
    variants: Sequence[tuple[Settings, ReleaseSet]],
    *,
    thorough: bool = False,
) -> Findings:
    """`variants` gives the settings on each release. `thorough` skips the cheap pass, and keeps what is met too."""
    analysis = _Analysis(reader, path, root, target, thorough)
    problem = ""
    try:
        if path.lower().endswith(".ptx"):
            if file := reader.open(path):
                analysis.requirements += _of_ptx_file(file, target, thorough)
                analysis.ignores.update(dict.fromkeys(_ignores(file)))
        else:
            for settings, remaining in variants:
                while remaining:
                    remaining -= analysis.one_class(settings, remaining)
    except SourceError as error:
        problem = str(error)
    except RecursionError:
        problem = "it nests too deeply to analyse"
    entered: dict[str, int] = {}
    for header, index in set[tuple[str, int]]().union(*(run.entered for run in analysis.passes)):
        entered[header] = entered.get(header, 0) | 1 << index
    return Findings(
        _merged(analysis.requirements, bool(analysis.ignores)),
        tuple({(lint.code, lint.location): lint for lint in reversed(analysis.lints)}.values())[::-1],
        tuple(analysis.ignores),
        tuple({path: None, **{looked_for: None for run in analysis.passes for looked_for in run.dependencies}}),
        problem,
        entered,
    )
