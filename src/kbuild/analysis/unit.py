"""Analyses one source for one target: once per class of releases that the source can tell apart."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence

from kbuild.analysis.detect import (
    asm_sites,
    assert_sites,
    directive_sites,
    feature_sites,
    guards,
    member_sites,
    name_sites,
    ptx_needs,
    screen,
    standard_names,
)
from kbuild.analysis.detect.sites import Doubts, Unit
from kbuild.analysis.findings import Findings, Ignore, Lint, Requirement
from kbuild.analysis.library import Library
from kbuild.analysis.preprocess.directives import Pass, Place
from kbuild.analysis.preprocess.expansion import Expansion
from kbuild.analysis.settings import Settings
from kbuild.analysis.source import SourceFile
from kbuild.cuda import targets
from kbuild.cuda.releases import ReleaseSet, union
from kbuild.errors import SourceError

_IGNORE = re.compile(r"kbuild: ?ignore(?:\[([\w, -]*)\])?")


def _ignores(file: SourceFile) -> Iterator[Ignore]:
    """A comment after code covers its line. One on a line of its own covers the next statement or directive."""
    for match in _IGNORE.finditer(file.text) if "kbuild:" in file.text else ():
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


def _merged(requirements: Iterable[Requirement], every_place: bool) -> tuple[Requirement, ...]:
    """One requirement for each thing said, and no doubt about what is certain anyway."""
    merged: dict[object, Requirement] = {}
    for requirement in requirements:
        key = (requirement.subject, requirement.reason, bool(requirement.doubt), every_place and requirement.location)
        first = merged.setdefault(key, requirement)
        merged[key] = first._replace(fails_on=first.fails_on | requirement.fails_on)
    certain = {(one.subject, one.reason): one.fails_on for one in merged.values() if not one.doubt}
    return tuple(
        one for one in merged.values() if not one.doubt or one.fails_on & ~certain.get((one.subject, one.reason), 0)
    )


class _Analysis:
    def __init__(self, library: Library, path: str, root: str, target: str, thorough: bool) -> None:
        self._library = library
        self._path = path
        self._root = root
        self._target = target
        self._thorough = thorough
        self._doubts: Doubts = {}
        self.requirements: list[Requirement] = []
        self.lints: list[Lint] = []
        self.ignores: dict[Ignore, None] = {}
        self.passes: list[Pass] = []

    def _preprocessed(self, settings: Settings, target: str, releases: ReleaseSet) -> Pass:
        self.passes.append(run := Pass(self._library, settings, target, releases))
        return run.run(self._path, self._root)

    def one_class(self, settings: Settings, candidates: ReleaseSet) -> ReleaseSet:
        """Analyse the newest of the candidates, and return all for which the result stands."""
        run = self._preprocessed(settings, self._target, candidates)
        for file in run.files.values():
            if Ignore not in file.summaries:
                file.summaries[Ignore] = dict.fromkeys(_ignores(file))
            self.ignores.update(file.summaries[Ignore])

        expand = functools.cache(lambda: Expansion(run))

        @functools.cache
        def look(target: str) -> Unit:
            if target == self._target:
                return Unit(expand())
            other = self._preprocessed(settings, target, targets.available(target))
            return Unit(Expansion(other))

        found = [*directive_sites.requirements(run), *standard_names.requirements(run)]
        ruled_out = union(one.fails_on for one in found if not one.doubt)
        is_open = run.releases & ~ruled_out or self.ignores
        if run.chunks and (self._thorough or (is_open and screen.needs_a_closer_look(run, expand))):
            # A suppression must not hide a second cause, so with one about, every cause is needed.
            found += self._closely(look(self._target), None if self._thorough or self.ignores else ruled_out)
        self.lints += [*guards.of_conditions(run), *guards.emptied_kernels(run, look)]
        for requirement in found:
            if requirement.fails_on & run.releases or (self._thorough and not requirement.fails_on):
                fails_on = requirement.fails_on & run.releases
                self.requirements.append(requirement._replace(fails_on=fails_on, live_on=run.releases))
        return run.releases

    def _closely(self, unit: Unit, ruled_out: ReleaseSet | None) -> Iterator[Requirement]:
        suspects = screen.suspects(unit.run, unit.expansion.made_words)
        # The cheapest come first: once every release is ruled out, the others are not even looked for.
        sites = itertools.chain(
            feature_sites.find(unit),
            name_sites.find(unit, suspects.names),
            member_sites.find(unit, suspects.members),
            assert_sites.find(unit),
            asm_sites.find(unit, self._thorough),
        )
        try:
            judged = unit.judge(sites, ruled_out, self._doubts)
        except RecursionError:
            doubt = "it nests too deeply to follow"
            judged = [(Requirement("error", "this unit", "may not build", unit.names.available, doubt), 0)]
        for requirement, offset in judged:
            if requirement.kind != asm_sites.CHIP_SPECIFIC:
                yield requirement
            elif not requirement.doubt and (guard := unit.expansion.origin(offset, 1)[1].open_guard):
                self.lints.append(guards.too_wide(requirement, guard))


def analyse(
    library: Library,
    path: str,
    root: str,
    target: str,
    variants: Sequence[tuple[Settings, ReleaseSet]],
    *,
    thorough: bool = False,
) -> Findings:
    """`variants` gives the settings on each release. `thorough` skips the cheap pass, and keeps what is met too."""
    analysis = _Analysis(library, path, root, target, thorough)
    problem = ""
    try:
        if path.endswith(".ptx"):
            if file := library.open(path):
                analysis.requirements += _of_ptx_file(file, target, thorough)
                analysis.ignores.update(dict.fromkeys(_ignores(file)))
        else:
            for settings, remaining in variants:
                while remaining:
                    remaining &= ~analysis.one_class(settings, remaining)
    except SourceError as error:
        problem = str(error)
    except RecursionError:
        problem = "it nests too deeply to analyse"
    return Findings(
        _merged(analysis.requirements, bool(analysis.ignores)),
        tuple({(lint.code, lint.location): lint for lint in reversed(analysis.lints)}.values())[::-1],
        tuple(analysis.ignores),
        tuple({path: None, **{looked_for: None for run in analysis.passes for looked_for in run.dependencies}}),
        problem,
    )
