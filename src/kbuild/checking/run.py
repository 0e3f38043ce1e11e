"""Runs `check`: selects the entries, reads their sources, judges them and reports."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from kbuild.checking import blockers, lock_verdicts, porting, unlisted
from kbuild.checking.analysis.findings import Ignore
from kbuild.checking.assess import Assessment, Assessor
from kbuild.checking.commit import Commit
from kbuild.checking.libraries import Blocker, Library
from kbuild.checking.priority import reading_order
from kbuild.checking.reading.budget import UNLIMITED, Budget
from kbuild.checking.reading.findings_cache import Reading
from kbuild.checking.results import Report
from kbuild.checking.rules import suppress
from kbuild.checking.rules.diagnostic import Diagnostic
from kbuild.checking.summary import Summary, recall_summary, summarise
from kbuild.cuda.releases import Release
from kbuild.project.config import Config
from kbuild.project.lock.freshness import Locks
from kbuild.project.manifest import search
from kbuild.project.selection import choose
from kbuild.project.selection.arguments import valid_arches
from kbuild.project.selection.choose import Request, Selection
from kbuild.project.selection.manifests import Loaded, Manifests
from kbuild.project.sources.includes import Scanner
from kbuild.project.sources.location import Location
from kbuild.project.sources.reader import Reader
from kbuild.system import files
from kbuild.system.privacy import Boundary


class Question(NamedTuple):
    """Says what a check is to find out, beyond whether the declared ranges hold."""

    locked: bool = False  # whether each floor has a fresh proof
    with_obstacles: bool = False  # all that blocks each library
    release: Release | None = None  # what blocks this release, in the place of the declared ranges

    @property
    def needs_blockers(self) -> bool:
        return self.with_obstacles or self.release is not None


_ORDINARY = Question()


class _Batch:
    """Holds the entries of one run that have no stored summary, and so need to be analysed and assessed."""

    def __init__(self, manifests: Sequence[Loaded], selection: Selection | None = None) -> None:
        self._manifests = manifests
        self.reader = Reader()
        self._locks = Locks(Scanner(self.reader), (loaded.manifest for loaded in manifests))
        entries = (entry for loaded in manifests for entry in loaded.manifest.entries)
        if selection:
            entries = (entry for entry in entries if selection.has(entry))
        self._lock_statuses = {entry: self._locks.status(entry) for entry in entries}
        self.reading = Reading(lock_verdicts.entries_to_read(self._lock_statuses), self.reader)

    def _blockers(self, assessments: Sequence[Assessment], assessor: Assessor, budget: Budget) -> list[Blocker]:
        """Lists all that blocks the entries. The first reading stops at one cause, so those with one are read again."""
        blocked = [
            assessment.entry
            for assessment in assessments
            if any(not requirement.doubt for findings in assessment.findings for requirement in findings.requirements)
        ]
        reading = Reading(blocked, self.reader, every_cause=True)
        reading.read(reading.unread(), budget)
        in_full = {
            entry: assessor.assess(entry, reading.findings(entry), self._lock_statuses[entry])
            for entry in set(blocked).difference(reading.unread())
        }
        return blockers.collect(in_full.get(assessment.entry, assessment) for assessment in assessments)

    def summarise(self, budget: Budget, *, with_blockers: bool) -> dict[str, Summary]:
        """Assesses the entries by what has been read, and returns a summary of each manifest."""
        documents = {manifest.path: manifest.document for manifest, _ in self._manifests}
        assessor = Assessor(documents, self.reader, self.reading.unit_factory)
        summaries = {}
        for loaded in self._manifests:
            path = loaded.manifest.path
            assessments = [
                assessor.assess(entry, self.reading.findings(entry), self._lock_statuses[entry])
                for entry in loaded.manifest.entries
                if entry in self._lock_statuses
            ]
            manifest_blockers = self._blockers(assessments, assessor, budget) if with_blockers else None
            summaries[path] = summarise(loaded, assessments, manifest_blockers, self._locks.lock_for(path), self.reader)
        return summaries


def _recall_or_load(paths: Iterable[str], config: Config, with_blockers: bool) -> tuple[dict[str, Summary], Manifests]:
    """Returns the stored summaries that are still valid, and loads only the other manifests."""
    manifests = Manifests(config)
    stored_summaries = {}
    for path in paths:
        if summary := recall_summary(path, manifests.resolve, with_blockers=with_blockers):
            stored_summaries[path] = summary
        else:
            manifests.load([path])
    return stored_summaries, manifests


def _foreign_file_note(path: str) -> Diagnostic:
    message = f"{files.display_path(path)} belongs to some other tool, and was passed over"
    return Diagnostic.create("foreign-file", message, path, None, Location(path, 1, 1, 0))


def _libraries(path: str, summary: Summary, selection: Selection) -> Iterator[Library]:
    """Yields the manifest's libraries, unless the selection cuts the manifest in a way other than by target."""

    def is_wanted(arch: str) -> bool:
        return not selection.arches or arch in selection.arches

    names = {entry.name for entry in summary.entries if is_wanted(entry.arch)}
    if any(map(is_wanted, summary.unassessed_arches)) or names.difference(selection.names.get(path, ())):
        return
    for name, indexes in summary.libraries.items():
        if entries := [summary.entries[index] for index in indexes if summary.entries[index].name in names]:
            yield Library(path, name, entries, summary.blockers or (), is_loose=summary.is_loose)


def _build_report(summaries: Mapping[str, Summary], selection: Selection) -> Report:
    """Collects the results and the diagnostics of the selected entries, and reports unused suppression comments."""
    libraries = [library for path in sorted(summaries) for library in _libraries(path, summaries[path], selection)]
    report = Report([], [], libraries=libraries)
    unused_ignores: dict[Ignore, str] = {}
    needed_ignores: set[Ignore] = set()
    for path, summary in sorted(summaries.items()):
        entries = [entry for entry in summary.entries if selection.holds(path, entry.name, entry.arch)]
        names: set[str | None] = {entry.name for entry in entries}
        if entries or path in selection.whole_manifests:
            names.add(None)  # the diagnostics about the manifest itself
        report.entries.extend(entries)
        report.diagnostics.extend(diagnostic for diagnostic in summary.diagnostics if diagnostic.entry in names)
        for ignore, is_used in summary.ignores.items():
            # An entry that was not checked may need the comment.
            if is_used or path not in selection.whole_manifests or not summary.is_fully_read:
                needed_ignores.add(ignore)
            else:
                unused_ignores[ignore] = path
    for ignore, path in unused_ignores.items():
        # The user cannot remove a suppression that is in a dependency.
        if ignore not in needed_ignores and Boundary.around(path).may_quote(ignore.location.path):
            report.diagnostics.append(suppress.unused_suppression(ignore.code, path, ignore.location))
    return report


def _without_repeated_lock_damage(diagnostics: Iterable[Diagnostic]) -> list[Diagnostic]:
    """Keeps one diagnostic for each damaged lock file. All the manifests of its folder report it."""
    unique: dict[Location | int | None, Diagnostic] = {}
    for index, diagnostic in enumerate(diagnostics):
        key = diagnostic.location if diagnostic.code == "damaged-lock" else index
        unique[key] = diagnostic
    return list(unique.values())


def _finish_report(
    report: Report, summaries: Mapping[str, Summary], config: Config, fully_checked: Sequence[str], question: Question
) -> Report:
    """Adds the diagnostics about stale proofs, and applies the configuration's suppressions and severities."""
    diagnostics = _without_repeated_lock_damage(report.diagnostics)
    if question.release:
        all_blockers = {path: summary.blockers or () for path, summary in summaries.items()}
        diagnostics = porting.to_do(question.release, report.entries, diagnostics, all_blockers)
    if question.locked:
        diagnostics += lock_verdicts.report_unproved_floors(report.entries)
    else:
        diagnostics += lock_verdicts.report_stale_proofs(report.entries)
    if report.unread_count or question.release:
        fully_checked = []
    diagnostics = suppress.apply_config_ignores(config, diagnostics, fully_checked)
    return report._replace(diagnostics=suppress.with_severities(diagnostics, config.rules))


def _is_whole_project(arguments: Sequence[str], config: Config) -> bool:
    if [os.path.abspath(path) for path in arguments] not in ([], [config.root]):
        return False
    return bool(config.paths) or os.getcwd() == config.root


def check(
    arguments: Sequence[str],
    arches: Sequence[str],
    config: Config,
    question: Question = _ORDINARY,
    budget: Budget = UNLIMITED,
) -> Report:
    """Checks the entries that the arguments select."""
    suppress.check_codes(config)
    request = Request.parse(arguments, arches, config)
    stored_summaries, manifests = _recall_or_load(request.manifests, config, question.needs_blockers)
    stored_listings = {path: summary.listing(request.files) for path, summary in stored_summaries.items()}
    listings = manifests.listings(request.files) | stored_listings
    selection = choose.select(request, listings, manifests.foreign)

    batch = _Batch([loaded for path, loaded in manifests.loaded.items() if selection.touches(path)], selection)
    to_read = batch.reading.unread()
    if to_read and budget.deadline is not None:
        to_read = reading_order(to_read, Commit((), config), batch.reader, manifests.resolve)
    batch.reading.read(to_read, budget)
    new_summaries = batch.summarise(budget, with_blockers=question.needs_blockers)

    if request.files:
        # Scanning finds every entry that could use a file. The analysis shows which of them do.
        listings |= {path: summary.listing(request.files) for path, summary in new_summaries.items()}
        selection = choose.select(request, listings, manifests.foreign)
    summaries = stored_summaries | new_summaries
    report = _build_report(summaries, selection)
    if not arches and all(map(os.path.isdir, arguments)):
        report.diagnostics.extend(unlisted.find_unlisted_sources(summaries, config))
    foreign_notes = [_foreign_file_note(path) for path in manifests.foreign]
    report = report._replace(diagnostics=foreign_notes + report.diagnostics)
    fully_checked = list(selection.whole_manifests)
    if not arches and _is_whole_project(arguments, config):
        fully_checked.append(config.root)
    return _finish_report(report, summaries, config, fully_checked, question)


def check_commit(
    changed: Sequence[str],
    arches: Sequence[str],
    config: Config,
    question: Question = _ORDINARY,
    budget: Budget = UNLIMITED,
) -> Report:
    """Checks the entries that a commit affects. `changed` are its files; files that no entry uses are ignored."""
    suppress.check_codes(config)
    arches = valid_arches(arches)
    manifest_paths = (path for root in choose.roots_of(config) for path in search.manifests_under(root, config.exclude))
    stored_summaries, manifests = _recall_or_load(dict.fromkeys(manifest_paths), config, question.needs_blockers)
    commit = Commit(changed, config)

    batch = _Batch(list(manifests.loaded.values()))
    to_read = batch.reading.unread()
    if to_read and budget.deadline is not None:
        if arches:
            to_read = [entry for entry in to_read if entry.arch in arches]
        to_read = reading_order(to_read, commit, batch.reader, manifests.resolve, affected_only=True)
    batch.reading.read(to_read, budget)
    summaries = stored_summaries | batch.summarise(budget, with_blockers=question.needs_blockers)

    selection = commit.affected(summaries, arches)
    # An entry that the budget did not reach counts as affected, because only its analysis could show otherwise.
    for entry in set(batch.reading.unread()).intersection(to_read):
        selection.names[entry.manifest].add(entry.name)
    report = _build_report(summaries, selection)
    if commit.is_unknown or any(path.lower().endswith(".cu") for path in commit.paths):
        for diagnostic in unlisted.find_unlisted_sources(summaries, config):
            if diagnostic.location and commit.includes(diagnostic.location.path):
                report.diagnostics.append(diagnostic)
    return _finish_report(report, summaries, config, list(selection.whole_manifests), question)
