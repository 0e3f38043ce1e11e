"""Collects an entry's requirements from its target, flags, sources and lock, and applies the rules to them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from kbuild.checking import lock_verdicts
from kbuild.checking.analysis.findings import Cause, Findings, Ignore, Requirement
from kbuild.checking.entry_result import EntryResult
from kbuild.checking.reading import workers
from kbuild.checking.reading.budget import UNLIMITED, Budget
from kbuild.checking.reading.findings_cache import Reading
from kbuild.checking.reading.units import UnitFactory
from kbuild.checking.rules import structural, support
from kbuild.checking.rules.diagnostic import Diagnostic, location_of
from kbuild.checking.rules.support import Support
from kbuild.checking.rules.suppress import IgnoreComments
from kbuild.cuda import targets
from kbuild.cuda.releases import NONE
from kbuild.project.lock.freshness import UNLOCKED, LockStatus
from kbuild.project.manifest.document import Document
from kbuild.project.manifest.model import Entry
from kbuild.project.sources.reader import Reader
from kbuild.system import files


class Assessment(NamedTuple):
    """Holds everything that `check` concludes about one entry."""

    entry: Entry
    result: EntryResult
    requirements: list[Requirement]
    diagnostics: list[Diagnostic]
    ignores: dict[Ignore, bool]  # for each suppression comment, whether it hid something
    findings: Sequence[Findings]
    paths: set[str]  # every file that was read or looked for
    lock_status: LockStatus


def _has_valid_declaration(entry: Entry) -> bool:
    """Tells whether the entry's target exists, and its min_cuda and max_cuda, where given, are releases."""
    bounds = [bound for bound in (entry.min_cuda, entry.max_cuda) if bound]
    return targets.is_known(entry.arch) and all(map(structural.is_release, bounds))


def _awaits_generation(entry: Entry, all_findings: Sequence[Findings]) -> bool:
    """Tells whether a source or a header of the entry is absent only because the project's build has not run."""
    if not entry.generated:
        return False
    requirements = [requirement for findings in all_findings for requirement in findings.requirements]
    return bool(entry.generation_pending_reason or support.absent_generated_path(entry, requirements))


class _ManifestAssessor:
    """Assesses the entries of one manifest. For sources that have no manifest, `document` is None."""

    def __init__(self, reader: Reader, unit_factory: UnitFactory, document: Document | None) -> None:
        self._reader = reader
        self._unit_factory = unit_factory
        self._document = document

    def _flag_requirements(self, entry: Entry) -> Iterator[Requirement]:
        for words, live_on in self._unit_factory.command_lines(entry):
            yield from support.flag_requirements(words, live_on, entry.arch)

    def _how_to_settle(self, entry: Entry, requirements: Sequence[Requirement]) -> str:
        """Returns the advice for a possibly-fails warning."""
        if support.may_lack_generated_header(entry, requirements):
            return "configure the build, so that it generates its headers, and check again"
        command = f"verify '{files.display_path(entry.manifest)}#{entry.name}'" if self._document else "scan --verify"
        return f"settle it with `kbuild {command}`"

    def _add_details(self, entry: Entry, diagnostic: Diagnostic, requirements: Sequence[Requirement]) -> Diagnostic:
        """Adds the location of the entry's min_cuda to a diagnostic, and for a doubt, how to settle it."""
        if diagnostic.code == "possibly-fails" and diagnostic.kind not in (Cause.PROOF, Cause.UNTRIED):
            diagnostic = diagnostic._replace(fix=self._how_to_settle(entry, requirements))
        if self._document is None or entry.min_cuda is None:
            return diagnostic
        declared_at = location_of(self._document, entry.min_cuda.at)
        return diagnostic._replace(declared_at=declared_at, location=diagnostic.location or declared_at)

    def _source_diagnostics(self, entry: Entry, findings: Findings, comments: IgnoreComments) -> Iterator[Diagnostic]:
        """Reports a source's lints, and the problem that stopped its analysis, if there was one."""
        if findings.problem:
            place = location_of(self._document, entry.at) if self._document else None
            headline = f"{files.display_path(findings.dependencies[0])} cannot be analysed: {findings.problem}"
            yield Diagnostic.create("unreadable-source", headline, entry.manifest, entry.name, place)
        for code, message, fix, location in findings.lints:
            if not comments.hide(code, location):
                yield Diagnostic.create(code, "", entry.manifest, entry.name, location, message, fix)

    def _requirements(
        self, entry: Entry, all_findings: Sequence[Findings], lock_status: LockStatus
    ) -> list[Requirement]:
        from_sources = [requirement for findings in all_findings for requirement in findings.requirements]
        from_sources = support.with_absent_headers_in_doubt(entry, from_sources)
        requirements = support.with_inferences_in_doubt(entry, [*self._flag_requirements(entry), *from_sources])
        if lock_status.fresh:
            requirements = list(lock_verdicts.apply_proof(entry, lock_status.fresh, requirements))
        return [*support.target_requirements(entry), *lock_verdicts.earlier_failures(entry, lock_status), *requirements]

    def _was_analysed(self, findings: Findings) -> bool:
        """Tells whether the source exists, and its analysis ran to the end."""
        return not findings.problem and bool(self._reader.digest(findings.dependencies[0]))

    def assess(self, entry: Entry, source_findings: Sequence[Findings | None], lock_status: LockStatus) -> Assessment:
        all_findings = [findings for findings in source_findings if findings]
        is_unread = None in source_findings
        proof = lock_status.fresh
        requirements = self._requirements(entry, all_findings, lock_status)
        comments = IgnoreComments(ignore for findings in all_findings for ignore in findings.ignores)
        is_fully_analysed = bool(all_findings) and all(map(self._was_analysed, all_findings)) and not is_unread
        is_fully_proved = proof is not None and not proof.untried(entry.arch)
        awaits_generation = not proof and _awaits_generation(entry, all_findings)
        is_complete = (is_fully_analysed or is_fully_proved) and not awaits_generation

        diagnostics = []
        if _has_valid_declaration(entry):
            for diagnostic in comments.judge(entry, lock_verdicts.worth_reporting(requirements, lock_status)):
                if is_complete or diagnostic.code != "floor-too-high":
                    diagnostics.append(self._add_details(entry, diagnostic, requirements))
        for findings in all_findings:
            diagnostics += self._source_diagnostics(entry, findings, comments)
        if proof:
            # A comment that hid a doubt is needed again as soon as the proof is stale.
            for ignore in comments.used:
                if ignore.code in ("", "possibly-fails"):
                    comments.used[ignore] = True

        builds_on, doubtful = Support.from_requirements(requirements)
        result = EntryResult(
            entry.manifest,
            entry.name,
            entry.arch,
            declared=str(entry.floor or entry.min_cuda.text) if entry.min_cuda else None,
            builds_on=builds_on,
            certain=is_complete and not doubtful,
            declared_range=entry.declared_range,
            freshness=lock_status.freshness,
            proved=proof.tried if proof else NONE,
            is_floor_proved=proof is not None and proof.proves_floor_of(entry),
            is_unread=is_unread,
            doubtful=doubtful if is_complete else builds_on - (proof.tried if proof else NONE),
            left_out_on=entry.left_out_on,
            sources=[source.path for source in entry.sources],
            by_host=entry.by_host,
            awaits_generation=awaits_generation,
        )
        paths = self._unit_factory.named_files(entry).union(*(findings.dependencies for findings in all_findings))
        return Assessment(entry, result, requirements, diagnostics, comments.used, all_findings, paths, lock_status)


class Assessor:
    """Assesses the entries of any manifest, from their findings and their proofs."""

    def __init__(
        self, documents: Mapping[str, Document], reader: Reader, unit_factory: UnitFactory | None = None
    ) -> None:
        self._documents = documents
        self._reader = reader
        self._unit_factory = unit_factory or UnitFactory(reader)

    def assess(
        self, entry: Entry, source_findings: Sequence[Findings | None] = (), lock_status: LockStatus = UNLOCKED
    ) -> Assessment:
        """Assesses one entry.

        `source_findings` is empty if a proof made the analysis needless. It has None for each source that the budget
        did not reach.
        """
        assessor = _ManifestAssessor(self._reader, self._unit_factory, self._documents.get(entry.manifest))
        return assessor.assess(entry, source_findings, lock_status)


def assess_all(
    entries: Sequence[Entry],
    documents: Mapping[str, Document],
    reader: Reader | None = None,
    lock_status_of: Callable[[Entry], LockStatus] = lambda _: UNLOCKED,
    *,
    thorough: bool = False,
    budget: Budget = UNLIMITED,
) -> list[Assessment]:
    """Analyses and assesses the entries. `thorough` also finds the requirements that are met, and uses no cache."""
    reader = reader or Reader()
    lock_statuses = {entry: lock_status_of(entry) for entry in entries}
    findings: dict[Entry, Sequence[Findings | None]]
    if thorough:
        unit_factory = UnitFactory(reader)
        analyse = functools.cache(functools.partial(workers.analyse, reader=reader, thorough=True))
        findings = {entry: [analyse(unit) for unit in unit_factory.units_of(entry)] for entry in entries}
    else:
        reading = Reading(lock_verdicts.entries_to_read(lock_statuses), reader)
        reading.read(reading.unread(), budget)
        unit_factory = reading.unit_factory
        findings = {entry: reading.findings(entry) for entry in entries}
    assessor = Assessor(documents, reader, unit_factory)
    return [assessor.assess(entry, findings[entry], lock_statuses[entry]) for entry in entries]
