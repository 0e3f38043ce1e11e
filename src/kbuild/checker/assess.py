"""Puts one entry's requirements together, and judges it."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from kbuild import files
from kbuild.analysis.findings import Findings, Ignore, Requirement
from kbuild.analysis.library import Library
from kbuild.checker import remembered, units
from kbuild.checker.results import EntryResult
from kbuild.cuda import targets
from kbuild.manifest.document import Document
from kbuild.manifest.model import Entry
from kbuild.rules import structural, support
from kbuild.rules.catalog import RULES
from kbuild.rules.diagnostic import Diagnostic, location_of
from kbuild.rules.support import Support


class Assessment(NamedTuple):
    entry: Entry
    result: EntryResult
    requirements: list[Requirement]
    diagnostics: list[Diagnostic]
    ignores: dict[Ignore, bool]  # and whether each hid something
    findings: Sequence[Findings]


def _withheld(requirement: Requirement) -> Requirement:
    """Only words from our own tables remain."""
    from_tables = requirement.kind in ("header", "name", "target") or (
        requirement.kind == "ptx" and not requirement.doubt
    )
    subject = requirement.subject if from_tables else "#error" if requirement.kind == "error" else "code"
    doubt = requirement.doubt and "details are withheld, because it reads files outside the project"
    return requirement._replace(subject=subject, doubt=doubt, chain=())


class Assessor:
    def __init__(self, library: Library, document: Document | None, project: str | None) -> None:
        """Text from files outside `project` is kept out of the diagnostics."""
        self._library = library
        self._document = document
        self._project = project
        self._real_folders: dict[str, str] = {}
        self._real_paths: dict[str, str] = {}

    def real_path(self, path: str) -> str:
        if path not in self._real_paths:
            folder, name = os.path.split(path)
            if folder not in self._real_folders:
                self._real_folders[folder] = os.path.realpath(folder)
            is_link = os.path.islink(path)
            self._real_paths[path] = (
                os.path.realpath(path) if is_link else os.path.join(self._real_folders[folder], name)
            )
        return self._real_paths[path]

    def _is_outside(self, path: str) -> bool:
        if self._project is None or not self._library.look(path).digest:
            return False
        return not files.is_within(self.real_path(path), self._project)

    def _requirements(self, entry: Entry, found: Sequence[Findings]) -> list[Requirement]:
        requirements = [support.of_target(entry.arch)]
        for words, where in units.command_lines(entry, self._library):
            for requirement in support.of_flags(words, where, entry.arch):
                # An unknown flag that the manifest does not spell came from an options file, which may be anywhere.
                written = {word for group in entry.flags.groups for word in group.flags}
                requirements.append(
                    requirement if not requirement.doubt or written >= set(words) else _withheld(requirement)
                )
        for findings in found:
            if findings.requirements and any(map(self._is_outside, findings.dependencies)):
                requirements += map(_withheld, findings.requirements)
            else:
                requirements += findings.requirements
        return support.with_inferences_in_doubt(entry, requirements)

    def _judged(self, entry: Entry, requirements: list[Requirement], ignores: dict[Ignore, bool]) -> list[Diagnostic]:
        """A suppressed cause is set aside and the entry judged again, so that it cannot hide another."""
        while True:
            judgements = list(support.judge(entry, requirements))
            hidden = [
                (ignore, cause)
                for diagnostic, cause in judgements
                for ignore in ignores
                if cause and ignore.covers(diagnostic.code, cause.location)
            ]
            if not hidden:
                return [diagnostic for diagnostic, _ in judgements]
            ignores.update((ignore, True) for ignore, _ in hidden)
            requirements = [one for one in requirements if all(one is not cause for _, cause in hidden)]

    def _declared(self, entry: Entry, diagnostic: Diagnostic) -> Diagnostic:
        if diagnostic.code == "possibly-fails":
            fix = "settle it with `kbuild verify`" if self._document else "settle it with `kbuild scan --verify`"
            diagnostic = diagnostic._replace(fix=fix)
        if self._document is None or entry.min_cuda is None:
            return diagnostic
        declared = location_of(self._document, entry.min_cuda.at)
        return diagnostic._replace(declared_at=declared, location=diagnostic.location or declared)

    def assess(self, entry: Entry, found: Sequence[Findings]) -> Assessment:
        requirements = self._requirements(entry, found)
        ignores = {ignore: False for findings in found for ignore in findings.ignores}
        bounds = [bound for bound in (entry.min_cuda, entry.max_cuda) if bound]
        diagnostics = []
        if targets.is_known(entry.arch) and all(map(structural.is_release, bounds)):
            diagnostics += [self._declared(entry, one) for one in self._judged(entry, requirements, ignores)]
        for findings in found:
            if findings.problem:
                place = location_of(self._document, entry.at) if self._document else None
                message = f"{files.shown(findings.dependencies[0])} cannot be analysed: {findings.problem}"
                diagnostics.append(Diagnostic("unreadable-source", "error", message, entry.manifest, entry.name, place))
            for code, message, fix, location in findings.lints:
                covering = [ignore for ignore in ignores if ignore.covers(code, location)]
                ignores.update(dict.fromkeys(covering, True))
                if any(map(self._is_outside, findings.dependencies)):
                    message = RULES[code].summary
                if not covering and not self._is_outside(location.path):
                    diagnostics.append(
                        Diagnostic(
                            code, RULES[code].severity, message, entry.manifest, entry.name, location, message, fix
                        )
                    )
        builds_on, doubtful = Support.of(requirements)
        is_whole = bool(found) and all(not f.problem and self._library.look(f.dependencies[0]).digest for f in found)
        if not is_whole:
            diagnostics = [diagnostic for diagnostic in diagnostics if diagnostic.code != "floor-too-high"]
        declared = str(entry.floor or entry.min_cuda.text) if entry.min_cuda else None
        ceiling = str(entry.ceiling) if entry.ceiling else None
        result = EntryResult(
            entry.manifest, entry.name, entry.arch, declared, builds_on, is_whole and not doubtful, ceiling
        )
        return Assessment(entry, result, requirements, diagnostics, ignores, found)


def assess_one(entry: Entry, document: Document | None, *, thorough: bool = False) -> Assessment:
    """`thorough` finds the requirements that are met too, and remembers nothing."""
    library = Library()
    listed = units.of_entry(entry, library)
    if thorough:
        found = [units.analyse(unit, library, thorough=True) for unit in listed]
    else:
        found = list(map(remembered.findings_of(listed, library).__getitem__, listed))
    assessor = Assessor(library, document, files.project_of(entry.manifest) if document else None)
    return assessor.assess(entry, found)


def assess_many(entries: Sequence[Entry], documents: Mapping[str, Document]) -> list[Assessment]:
    """An entry whose manifest is not among `documents` is one of loose sources."""
    library = Library()
    units_of = [units.of_entry(entry, library) for entry in entries]
    found = remembered.findings_of((unit for listed in units_of for unit in listed), library)
    assessors = {
        path: Assessor(library, documents.get(path), files.project_of(path))
        for path in {entry.manifest for entry in entries}
    }
    return [
        assessors[entry.manifest].assess(entry, [found[unit] for unit in listed])
        for entry, listed in zip(entries, units_of, strict=True)
    ]
