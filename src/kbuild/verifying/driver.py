"""Runs the trials of `verify`. Its callers differ only in which releases they want tried, and in what order."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from kbuild.checking.assess import assess_all
from kbuild.compiling.options import Options
from kbuild.cuda.releases import Release
from kbuild.project.changes import Change
from kbuild.project.manifest.linking import Links
from kbuild.project.manifest.model import Entry, Manifest
from kbuild.project.sources.includes import Scanner
from kbuild.project.sources.reader import Reader
from kbuild.verifying.case import Case
from kbuild.verifying.search import Search
from kbuild.verifying.toolkits import Toolkits
from kbuild.verifying.trials import Lack, Verdict

Wanted = Callable[[Case], Iterable[Release]]


class _Edit(NamedTuple):
    path: str
    is_source: bool  # an entry that may only include a source does not stand in for the one that compiles it


def _in_rounds(cases: Sequence[Case], wanted: Wanted, toolkits: Toolkits) -> None:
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


def _was_compiled(case: Case) -> bool:
    return any(trial.verdict is not Verdict.UNPROVED for trial in case.trials.values())


def _count_trials(cases: Iterable[Case]) -> int:
    return sum(len(case.trials) for case in cases)


class Driver:
    def __init__(
        self, manifests: Mapping[str, Manifest], search: Search, options: Options, changes: Mapping[Entry, Change]
    ) -> None:
        """Takes the `changes` whose files must be compiled however small the budget is."""
        self.manifests = manifests
        self.documents = {path: manifest.document for path, manifest in manifests.items()}
        self.search = search
        self.options = options
        self.changes = changes
        self.scanner = Scanner()
        # The analysis drops a source's text when it is done, which the scanner's reader must not.
        self.reader = Reader()
        links = {path: Links(manifest) for path, manifest in manifests.items()}
        self.toolkits = Toolkits(
            options, self.scanner, links, search.nvcc, may_install=search.install, device_only=search.device_only
        )

    def read(self, entries: Sequence[Entry]) -> list[Case]:
        """Returns a case for each entry, with what reading says of it."""
        return [Case(assessment) for assessment in assess_all(entries, self.documents, self.reader)]

    def prove(self, cases: Sequence[Case], *passes: Wanted, has_started: bool = False) -> None:
        """Tries the releases that each pass wants, one pass after another, as far as the budget goes."""
        known = _count_trials(cases)
        for wanted in passes:
            _in_rounds(cases, wanted, self.toolkits)
        self._compile_the_minimum(cases, has_started=has_started or _count_trials(cases) > known)

    def note_saved_files(self, case: Case, also: Iterable[str] = ()) -> None:
        """Notes the files that were saved during the run, as the case's trials may then be of different texts."""
        paths = case.static.paths.union(also, *(trial.reads.paths for trial in case.trials.values()))
        case.saved = self.scanner.reader.saved_since_read(paths)

    def _edits(self, entry: Entry) -> set[_Edit]:
        if entry not in self.changes:
            return set()
        sources = {entry.locate(source.path) for source in entry.sources}
        return {_Edit(path, path in sources) for path in self.changes[entry].spans}

    def _best_left(self, case: Case) -> Release:
        """Returns the oldest release that was left and has an nvcc at hand, or else the oldest that was left."""
        at_hand = self.toolkits.with_nvcc & self.toolkits.within_reach
        return min([release for release in case.left if release in at_hand] or case.left)

    def _compile_the_minimum(self, cases: Sequence[Case], *, has_started: bool) -> None:
        """Compiles each edited file once, though the budget is spent. If nothing was tried yet, tries one case."""
        compiled = set[_Edit]().union(*(self._edits(case.entry) for case in cases if _was_compiled(case)))
        chosen: dict[Case, Release] = {}
        for case in cases:
            uncompiled = self._edits(case.entry) - compiled
            is_first_trial = not has_started and not chosen
            if case.left and (uncompiled or is_first_trial):
                chosen[case] = self._best_left(case)
                case.left.remove(chosen[case])
                compiled |= uncompiled
        _in_rounds(list(chosen), lambda case: [chosen[case]], self.toolkits.without_deadline())
