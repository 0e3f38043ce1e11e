"""Puts one entry's requirements together, and judges it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from kbuild.analysis.findings import Findings, Ignore, Requirement
from kbuild.checker import redact, remembered, units, workers
from kbuild.checker.results import EntryResult
from kbuild.cuda import targets
from kbuild.manifest.document import Document
from kbuild.manifest.model import Entry
from kbuild.rules import structural, support
from kbuild.rules.diagnostic import Diagnostic, location_of
from kbuild.rules.support import Support
from kbuild.rules.suppress import Comments
from kbuild.sources.privacy import Boundary, project_of
from kbuild.sources.reader import Reader
from kbuild.system import files


class Assessment(NamedTuple):
    entry: Entry
    result: EntryResult
    requirements: list[Requirement]
    diagnostics: list[Diagnostic]
    ignores: dict[Ignore, bool]  # and whether each hid something
    findings: Sequence[Findings]
    paths: set[str]  # every file that was read or looked for


class Assessor:
    """For the entries of one manifest. Loose sources have no `document`."""

    def __init__(self, reader: Reader, manifest: str, document: Document | None) -> None:
        self._reader = reader
        self._document = document
        self._boundary = Boundary(project_of(manifest))

    def _of_flags(self, entry: Entry) -> Iterator[Requirement]:
        written = {word for group in entry.flags.groups for word in group.flags}
        for words, where in units.command_lines(entry, self._reader):
            for requirement in support.of_flags(words, where, entry.arch):
                # An unknown flag that the manifest does not spell came from an options file, which may be anywhere.
                is_own = not requirement.doubt or written.issuperset(words)
                yield requirement if is_own else redact.requirement(requirement)

    def _placed(self, entry: Entry, diagnostic: Diagnostic) -> Diagnostic:
        if diagnostic.code == "possibly-fails":
            command = f"verify '{files.shown(entry.manifest)}#{entry.name}'" if self._document else "scan --verify"
            diagnostic = diagnostic._replace(fix=f"settle it with `kbuild {command}`")
        if self._document is None or entry.min_cuda is None:
            return diagnostic
        declared = location_of(self._document, entry.min_cuda.at)
        return diagnostic._replace(declared_at=declared, location=diagnostic.location or declared)

    def _of_source(self, entry: Entry, findings: Findings, comments: Comments) -> Iterator[Diagnostic]:
        if findings.problem:
            place = location_of(self._document, entry.at) if self._document else None
            headline = f"{files.shown(findings.dependencies[0])} cannot be analysed: {findings.problem}"
            yield Diagnostic.of("unreadable-source", headline, entry.manifest, entry.name, place)
        for code, message, fix, location in findings.lints:
            if not comments.hide(code, location):
                yield Diagnostic.of(code, "", entry.manifest, entry.name, location, message, fix)

    def assess(self, entry: Entry, found: Sequence[Findings]) -> Assessment:
        found = [redact.findings(findings, self._boundary, self._reader) for findings in found]
        of_sources = (requirement for findings in found for requirement in findings.requirements)
        requirements = [support.of_target(entry.arch), *self._of_flags(entry), *of_sources]
        requirements = support.with_inferences_in_doubt(entry, requirements)
        comments = Comments(ignore for findings in found for ignore in findings.ignores)
        is_whole = bool(found) and all(not one.problem and self._reader.digest(one.dependencies[0]) for one in found)
        diagnostics = []
        bounds = [bound for bound in (entry.min_cuda, entry.max_cuda) if bound]
        if targets.is_known(entry.arch) and all(map(structural.is_release, bounds)):
            judged = (one for one in comments.judge(entry, requirements) if is_whole or one.code != "floor-too-high")
            diagnostics += [self._placed(entry, diagnostic) for diagnostic in judged]
        for findings in found:
            diagnostics += self._of_source(entry, findings, comments)
        builds_on, doubtful = Support.of(requirements)
        declared = str(entry.floor or entry.min_cuda.text) if entry.min_cuda else None
        is_certain = is_whole and not doubtful
        result = EntryResult(
            entry.manifest, entry.name, entry.arch, declared, builds_on, is_certain, entry.declared_range
        )
        paths = units.named_files(entry, self._reader).union(*(findings.dependencies for findings in found))
        return Assessment(entry, result, requirements, diagnostics, comments.used, found, paths)


def assess_all(
    entries: Sequence[Entry], documents: Mapping[str, Document], reader: Reader | None = None, *, thorough: bool = False
) -> list[Assessment]:
    """`thorough` finds the requirements that are met too, and remembers nothing."""
    reader = reader or Reader()
    units_of = [units.of_entry(entry, reader) for entry in entries]
    wanted = [unit for listed in units_of for unit in listed]
    if thorough:
        found = {unit: workers.analyse(unit, reader, thorough=True) for unit in wanted}
    else:
        found = remembered.findings_of(wanted, reader)
    assessors = {path: Assessor(reader, path, documents.get(path)) for path in {entry.manifest for entry in entries}}
    return [
        assessors[entry.manifest].assess(entry, [found[unit] for unit in listed])
        for entry, listed in zip(entries, units_of, strict=True)
    ]
