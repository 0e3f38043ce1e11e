"""Runs `check`: selects the entries, reads their sources, judges them and reports."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence

from kbuild.checking import lock_verdicts, summary, unlisted
from kbuild.checking.analysis.findings import Ignore
from kbuild.checking.assess import Judge
from kbuild.checking.commit import Commit
from kbuild.checking.priority import reading_order
from kbuild.checking.reading.budget import UNLIMITED, Budget
from kbuild.checking.reading.findings_cache import Reading
from kbuild.checking.results import Report
from kbuild.checking.rules import suppress
from kbuild.checking.rules.diagnostic import Diagnostic
from kbuild.checking.summary import Summary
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


class _Batch:
    """The entries of one run that have no stored summary, and so need reading and judging."""

    def __init__(self, manifests: Sequence[Loaded], chosen: Selection | None = None) -> None:
        self._manifests = manifests
        self.reader = Reader()
        self._locks = Locks(Scanner(self.reader), (loaded.manifest for loaded in manifests))
        entries = (entry for loaded in manifests for entry in loaded.manifest.entries)
        self._standings = {entry: self._locks.standing(entry) for entry in entries if not chosen or chosen.has(entry)}
        self.reading = Reading(lock_verdicts.to_read(self._standings), self.reader)

    def judge(self) -> dict[str, Summary]:
        """Judges the entries by what has been read, and returns a summary of each manifest."""
        documents = {manifest.path: manifest.document for manifest, _ in self._manifests}
        judge, summaries = Judge(documents, self.reader, self.reading.units), {}
        for loaded in self._manifests:
            path = loaded.manifest.path
            entries = filter(self._standings.__contains__, loaded.manifest.entries)
            assessments = [
                judge.assess(entry, self.reading.findings(entry), self._standings[entry]) for entry in entries
            ]
            summaries[path] = summary.summarise(loaded, assessments, self._locks.beside(path), self.reader)
        return summaries


def _open(paths: Iterable[str], config: Config) -> tuple[dict[str, Summary], Manifests]:
    """Returns the stored summaries that still hold, and loads only the other manifests."""
    opened, stored = Manifests(config), {}
    for path in paths:
        if recalled := summary.recall(path, opened.resolve):
            stored[path] = recalled
        else:
            opened.load([path])
    return stored, opened


def _passed_over(path: str) -> Diagnostic:
    message = f"{files.shown(path)} belongs to some other tool, and was passed over"
    return Diagnostic.of("foreign-file", message, path, None, Location(path, 1, 1, 0))


def _report(summaries: Mapping[str, Summary], chosen: Selection) -> Report:
    report = Report([], [])
    idle: dict[Ignore, str] = {}
    needed: set[Ignore] = set()
    for path, known in sorted(summaries.items()):
        entries = [entry for entry in known.entries if chosen.holds(path, entry.name, entry.arch)]
        names: set[str | None] = {entry.name for entry in entries}
        if entries or path in chosen.whole:
            names.add(None)
        report.entries.extend(entries)
        report.diagnostics.extend(found for found in known.diagnostics if found.entry in names)
        for ignore, used in known.ignores.items():
            if used or path not in chosen.whole or not known.is_whole:
                needed.add(ignore)
            else:
                idle[ignore] = path
    for ignore, path in idle.items():
        # A dependency's suppression is not ours to remove.
        if ignore not in needed and Boundary.around(path).holds(ignore.location.path):
            report.diagnostics.append(suppress.unused(ignore.code, path, ignore.location))
    return report


def _configured(report: Report, config: Config, whole: Sequence[str], locked: bool) -> Report:
    # Two manifests of one folder share a lock, and what is wrong with it is said once.
    numbered = enumerate(report.diagnostics)
    found = list({one.location if one.code == "damaged-lock" else n: one for n, one in numbered}.values())
    whole = [] if report.left else whole
    found += lock_verdicts.unproved_floors(report.entries) if locked else lock_verdicts.staleness(report.entries)
    diagnostics = suppress.apply_config_ignores(config, found, whole)
    return Report(report.entries, suppress.with_severities(diagnostics, config.rules))


def _is_whole_project(arguments: Sequence[str], config: Config) -> bool:
    if [os.path.abspath(path) for path in arguments] not in ([], [config.root]):
        return False
    return bool(config.paths) or os.getcwd() == config.root


def check(
    arguments: Sequence[str], arches: Sequence[str], config: Config, *, locked: bool = False, budget: Budget = UNLIMITED
) -> Report:
    """Checks the entries that the arguments select."""
    suppress.check_codes(config)
    request = Request.parse(arguments, arches, config)
    stored, opened = _open(request.manifests, config)
    listings = opened.listings(request.files) | {path: known.listing(request.files) for path, known in stored.items()}
    chosen = choose.select(request, listings, opened.foreign)

    batch = _Batch([loaded for path, loaded in opened.loaded.items() if chosen.touches(path)], chosen)
    to_read = batch.reading.unread()
    if to_read and budget.deadline is not None:
        to_read = reading_order(to_read, Commit((), config), batch.reader, opened.resolve)
    batch.reading.read(to_read, budget)
    judged = batch.judge()

    if request.files:
        # Scanning finds every entry that could use a file. Reading has now shown which do.
        listings |= {path: known.listing(request.files) for path, known in judged.items()}
        chosen = choose.select(request, listings, opened.foreign)
    summaries = stored | judged
    report = _report(summaries, chosen)
    if not arches and all(map(os.path.isdir, arguments)):
        report.diagnostics.extend(unlisted.findings(summaries, config))
    report.diagnostics[:0] = map(_passed_over, opened.foreign)
    whole = list(chosen.whole)
    if not arches and _is_whole_project(arguments, config):
        whole.append(config.root)
    return _configured(report, config, whole, locked)


def check_commit(
    changed: Sequence[str], arches: Sequence[str], config: Config, *, locked: bool = False, budget: Budget = UNLIMITED
) -> Report:
    """Checks the entries that a commit affects. `changed` are its files; those that no entry uses are passed over."""
    suppress.check_codes(config)
    arches = valid_arches(arches)
    manifests = (path for root in choose.roots_of(config) for path in search.under(root, config.exclude))
    stored, opened = _open(dict.fromkeys(manifests), config)
    commit = Commit(changed, config)

    batch = _Batch(list(opened.loaded.values()))
    to_read = batch.reading.unread()
    if to_read and budget.deadline is not None:
        to_read = [entry for entry in to_read if not arches or entry.arch in arches]
        to_read = reading_order(to_read, commit, batch.reader, opened.resolve, affected_only=True)
    batch.reading.read(to_read, budget)
    summaries = stored | batch.judge()

    chosen = commit.affected(summaries, arches)
    # Only reading would have shown that an entry which the budget left does not use the change.
    for entry in set(batch.reading.unread()).intersection(to_read):
        chosen.names[entry.manifest].add(entry.name)
    report = _report(summaries, chosen)
    if commit.is_unknown or any(path.lower().endswith(".cu") for path in commit.paths):
        for diagnostic in unlisted.findings(summaries, config):
            if diagnostic.location and commit.includes(diagnostic.location.path):
                report.diagnostics.append(diagnostic)
    return _configured(report, config, list(chosen.whole), locked)
