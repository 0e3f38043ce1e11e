"""Puts one entry's requirements together, and judges it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from kbuild.checking import lock_verdicts
from kbuild.checking.analysis.findings import Cause, Findings, Ignore, Requirement
from kbuild.checking.reading import workers
from kbuild.checking.reading.budget import UNLIMITED, Budget
from kbuild.checking.reading.findings_cache import Reading
from kbuild.checking.reading.units import Units
from kbuild.checking.results import EntryResult
from kbuild.checking.rules import structural, support
from kbuild.checking.rules.diagnostic import Diagnostic, location_of
from kbuild.checking.rules.support import Support
from kbuild.checking.rules.suppress import Comments
from kbuild.cuda import targets
from kbuild.cuda.releases import NONE
from kbuild.project.lock.freshness import UNLOCKED, Standing
from kbuild.project.manifest.document import Document
from kbuild.project.manifest.model import Entry
from kbuild.project.sources.reader import Reader
from kbuild.system import files


class Assessment(NamedTuple):
    entry: Entry
    result: EntryResult
    requirements: list[Requirement]
    diagnostics: list[Diagnostic]
    ignores: dict[Ignore, bool]  # and whether each hid something
    findings: Sequence[Findings]
    paths: set[str]  # every file that was read or looked for
    standing: Standing


class _ManifestJudge:
    def __init__(self, reader: Reader, units: Units, document: Document | None) -> None:
        """Loose sources have no `document`."""
        self._reader = reader
        self._units = units
        self._document = document

    def _of_flags(self, entry: Entry) -> Iterator[Requirement]:
        for words, where in self._units.command_lines(entry):
            yield from support.of_flags(words, where, entry.arch)

    def _how_to_settle(self, entry: Entry, requirements: Sequence[Requirement]) -> str:
        if support.may_await_a_header(entry, requirements):
            return "configure the build, so that it generates its headers, and check again"
        command = f"verify '{files.shown(entry.manifest)}#{entry.name}'" if self._document else "scan --verify"
        return f"settle it with `kbuild {command}`"

    def _placed(self, entry: Entry, diagnostic: Diagnostic, requirements: Sequence[Requirement]) -> Diagnostic:
        if diagnostic.code == "possibly-fails" and diagnostic.kind not in (Cause.PROOF, Cause.UNTRIED):
            diagnostic = diagnostic._replace(fix=self._how_to_settle(entry, requirements))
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

    def _requirements(self, entry: Entry, found: Sequence[Findings], standing: Standing) -> list[Requirement]:
        of_sources = [requirement for findings in found for requirement in findings.requirements]
        of_sources = support.with_absent_headers_in_doubt(entry, of_sources)
        by_reading = support.with_inferences_in_doubt(entry, [*self._of_flags(entry), *of_sources])
        found_so = lock_verdicts.requirements(entry, standing.fresh, by_reading) if standing.fresh else by_reading
        return [*support.of_targets(entry), *lock_verdicts.earlier_failures(entry, standing), *found_so]

    def assess(self, entry: Entry, read: Sequence[Findings | None], standing: Standing) -> Assessment:
        """`read` is empty if a proof made reading needless, and has None for each source that the budget left."""
        found, is_left = [one for one in read if one], None in read
        requirements, proof = self._requirements(entry, found, standing), standing.fresh
        comments = Comments(ignore for findings in found for ignore in findings.ignores)
        is_read = bool(found) and all(not one.problem and self._reader.digest(one.dependencies[0]) for one in found)
        is_whole = (is_read and not is_left) or (proof is not None and not proof.untried(entry.arch))
        diagnostics = []
        bounds = [bound for bound in (entry.min_cuda, entry.max_cuda) if bound]
        if targets.is_known(entry.arch) and all(map(structural.is_release, bounds)):
            judged = comments.judge(entry, lock_verdicts.worth_reporting(requirements, standing))
            judged = [one for one in judged if is_whole or one.code != "floor-too-high"]
            diagnostics += [self._placed(entry, one, requirements) for one in judged]
        for findings in found:
            diagnostics += self._of_source(entry, findings, comments)
        if proof:
            # A comment that hid a doubt is needed again as soon as the proof is stale.
            comments.used.update((ignore, True) for ignore in comments.used if ignore.code in ("", "possibly-fails"))
        builds_on, doubtful = Support.of(requirements)
        result = EntryResult(
            entry.manifest,
            entry.name,
            entry.arch,
            str(entry.floor or entry.min_cuda.text) if entry.min_cuda else None,
            builds_on,
            is_whole and not doubtful,
            entry.declared_range,
            standing.freshness,
            proof.tried if proof else NONE,
            proof is not None and proof.proves_floor_of(entry),
            is_left,
        )
        paths = self._units.named_files(entry).union(*(findings.dependencies for findings in found))
        return Assessment(entry, result, requirements, diagnostics, comments.used, found, paths, standing)


class Judge:
    """Assesses the entries of any manifest, from what has been read and proved of them."""

    def __init__(self, documents: Mapping[str, Document], reader: Reader, units: Units | None = None) -> None:
        self._documents = documents
        self._reader = reader
        self._units = units or Units(reader)

    def assess(self, entry: Entry, read: Sequence[Findings | None] = (), standing: Standing = UNLOCKED) -> Assessment:
        return _ManifestJudge(self._reader, self._units, self._documents.get(entry.manifest)).assess(
            entry, read, standing
        )


def assess_all(
    entries: Sequence[Entry],
    documents: Mapping[str, Document],
    reader: Reader | None = None,
    standing_of: Callable[[Entry], Standing] = lambda _: UNLOCKED,
    *,
    thorough: bool = False,
    budget: Budget = UNLIMITED,
) -> list[Assessment]:
    """Reads the entries and judges them. `thorough` finds the requirements that are met too, and remembers nothing."""
    reader = reader or Reader()
    standings = {entry: standing_of(entry) for entry in entries}
    read: dict[Entry, Sequence[Findings | None]]
    if thorough:
        units = Units(reader)
        analyse = functools.cache(functools.partial(workers.analyse, reader=reader, thorough=True))
        read = {entry: [analyse(unit) for unit in units.of(entry)] for entry in entries}
    else:
        reading = Reading(lock_verdicts.to_read(standings), reader)
        reading.read(reading.unread(), budget)
        units, read = reading.units, {entry: reading.findings(entry) for entry in entries}
    judge = Judge(documents, reader, units)
    return [judge.assess(entry, read[entry], standings[entry]) for entry in entries]
