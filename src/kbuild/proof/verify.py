"""Decides which releases to try each entry on, and tries them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from kbuild.build.options import Options
from kbuild.checker.assess import assess_all
from kbuild.cuda import releases, targets
from kbuild.cuda.releases import Release
from kbuild.manifest.dispatch import out_of_range
from kbuild.manifest.linking import Links
from kbuild.manifest.model import Entry, Manifest
from kbuild.proof.case import Case
from kbuild.proof.toolkits import Toolkits
from kbuild.proof.trials import Lack
from kbuild.sources.includes import Scanner
from kbuild.sources.reader import Reader


class Search(NamedTuple):
    all_releases: bool = False
    find: bool = False
    install: bool = False
    device_only: bool = False
    nvcc: str | None = None
    only: tuple[Release, ...] = ()

    def toolkits(self, options: Options, scanner: Scanner, links: Mapping[str, Links]) -> Toolkits:
        return Toolkits(options, scanner, links, self.nvcc, may_install=self.install, device_only=self.device_only)


def in_rounds(cases: Sequence[Case], wanted: Callable[[Case], Iterable[Release]], toolkits: Toolkits) -> None:
    """Tries what each case wants, and asks again with the results, until none wants more."""
    active = dict(enumerate(cases))
    while active:
        entries: dict[Release, dict[int, Entry]] = defaultdict(dict)
        for index, case in active.items():
            for release in set(wanted(case)) - case.trials.keys() - case.left:
                entries[release][index] = case.entry
        for release in sorted(entries):
            for index, trial in toolkits.try_all(release, entries[release]).items():
                if trial.lack is Lack.TIME:
                    cases[index].left.add(release)
                else:
                    cases[index].trials[release] = trial
        active = {index: cases[index] for listed in entries.values() for index in listed}


def _searching(case: Case) -> list[Release]:
    """Upwards until one builds, and again from the declared floor, so that `--fix` has a release to raise it to."""
    available, found = targets.available(case.entry.arch), []
    for start in {releases.known()[0], case.entry.floor or releases.known()[0]}:
        end = case.lowest_that_builds(start)
        untried = (r for r in available.since(start) if r not in case.trials and (end is None or r < end))
        found += list(untried)[:1]
    return found


def wanted_of(case: Case, search: Search, toolkits: Toolkits) -> list[Release]:
    entry, available = case.entry, targets.available(case.entry.arch)
    if search.only:
        return [release for release in search.only if not out_of_range(entry, release)]
    # Beyond the tables, a release is taken to have the targets of the last one in them.
    newest = max((r for r in toolkits.found if r in available and not out_of_range(entry, r)), default=None)
    found = list(filter(None, (entry.floor or case.static.result.floor, newest)))
    if search.all_releases:
        found += available
    if search.find and case.trials:
        found += _searching(case)
    # A floor that has no nvcc is proved only in part, so the next release that has one is tried too.
    if entry.floor in case.trials and entry.floor not in toolkits.with_nvcc and not case.trials[entry.floor].is_whole:
        found += [*(toolkits.with_nvcc & toolkits.within_reach & entry.declared_range & available)][:1]
    # Where the declared floor fails, the one that reading gives is the likeliest to be right.
    likely = case.floor_by_reading()
    if (
        likely
        and likely in toolkits.within_reach
        and entry.floor in case.trials
        and not case.trials[entry.floor].verdict.passed
    ):
        found.append(likely)
    return found


def cases_of(entries: Sequence[Entry], manifests: Mapping[str, Manifest], reader: Reader) -> list[Case]:
    documents = {path: manifest.document for path, manifest in manifests.items()}
    return [Case(assessment) for assessment in assess_all(entries, documents, reader)]


def note_saved_files(case: Case, reader: Reader, also: Iterable[str] = ()) -> None:
    """Its trials are of one text only if none of its files was saved meanwhile."""
    paths = case.static.paths.union(also, *(trial.reads.paths for trial in case.trials.values()))
    case.saved = reader.saved_since_read(paths)


def verify(entries: Sequence[Entry], manifests: Mapping[str, Manifest], search: Search, options: Options) -> list[Case]:
    scanner = Scanner()
    toolkits = search.toolkits(options, scanner, {path: Links(manifest) for path, manifest in manifests.items()})
    toolkits.require_any()
    cases = cases_of(entries, manifests, Reader())
    in_rounds(cases, lambda case: wanted_of(case, search, toolkits), toolkits)
    for case in cases:
        note_saved_files(case, scanner.reader)
    return cases
