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
from kbuild.verifying.search import SearchOptions
from kbuild.verifying.toolkits import Toolkits
from kbuild.verifying.trials import Missing, Verdict

# Returns the releases to try a case on, given its trials so far.
ReleaseChooser = Callable[[Case], Iterable[Release]]


class _EditedFile(NamedTuple):
    """Names a changed file that must be compiled at least once."""

    path: str
    is_source: bool  # an entry that may only include a source does not stand in for the one that compiles it


def _try_in_rounds(cases: Sequence[Case], choose: ReleaseChooser, toolkits: Toolkits) -> None:
    """Tries the releases that `choose` picks for each case, and asks again with the results, until it picks no more."""
    active_cases = dict(enumerate(cases))
    while active_cases:
        entries_by_release: dict[Release, dict[int, Entry]] = defaultdict(dict)
        for index, case in active_cases.items():
            for release in set(choose(case)) - case.trials.keys() - case.over_budget:
                entries_by_release[release][index] = case.entry
        for release in sorted(entries_by_release):
            for index, trial in toolkits.try_all(release, entries_by_release[release]).items():
                if trial.missing is Missing.TIME:
                    cases[index].over_budget.add(release)
                else:
                    cases[index].trials[release] = trial
        active_cases = {index: cases[index] for entries in entries_by_release.values() for index in entries}


def _was_compiled(case: Case) -> bool:
    return any(trial.verdict is not Verdict.UNPROVED for trial in case.trials.values())


def _count_trials(cases: Iterable[Case]) -> int:
    return sum(len(case.trials) for case in cases)


class Driver:
    """Holds the shared state of one run of `verify`, and runs its trials within the budget."""

    def __init__(
        self,
        manifests: Mapping[str, Manifest],
        search: SearchOptions,
        options: Options,
        changes: Mapping[Entry, Change],
    ) -> None:
        """Takes the `changes` whose files must be compiled however small the budget is."""
        self.manifests = manifests
        self.documents = {path: manifest.document for path, manifest in manifests.items()}
        self.search = search
        self.options = options
        self.changes = changes
        self.scanner = Scanner()
        # The analysis has a reader of its own, because it drops each source's text when it is done with it.
        self.reader = Reader()
        links = {path: Links(manifest) for path, manifest in manifests.items()}
        self.toolkits = Toolkits(
            options, self.scanner, links, search.nvcc, may_install=search.install, device_only=search.device_only
        )

    def analyse(self, entries: Sequence[Entry]) -> list[Case]:
        """Runs the static analysis, and returns a new case for each entry."""
        return [Case(assessment) for assessment in assess_all(entries, self.documents, self.reader)]

    def prove(self, cases: Sequence[Case], *choosers: ReleaseChooser, has_started: bool = False) -> None:
        """Tries the releases that each chooser picks, one chooser after another, as far as the budget goes.

        `has_started` says that this run has already made a trial by other means.
        """
        count_before = _count_trials(cases)
        for choose in choosers:
            _try_in_rounds(cases, choose, self.toolkits)
        self._compile_the_minimum(cases, has_started=has_started or _count_trials(cases) > count_before)

    def note_saved_files(self, case: Case, extra_paths: Iterable[str] = ()) -> None:
        """Notes the files that were saved during the run, as the case's trials may then be of different texts."""
        paths = case.assessment.paths.union(extra_paths, *(trial.reads.paths for trial in case.trials.values()))
        case.saved_files = self.scanner.reader.saved_since_read(paths)

    def _edited_files(self, entry: Entry) -> set[_EditedFile]:
        if entry not in self.changes:
            return set()
        sources = {entry.locate(source.path) for source in entry.sources}
        return {_EditedFile(path, path in sources) for path in self.changes[entry].spans}

    def _best_release_left(self, case: Case) -> Release:
        """Returns the oldest release that the budget left and that has an nvcc at hand, or else the oldest it left."""
        at_hand = self.toolkits.with_nvcc & self.toolkits.within_reach
        preferred = [release for release in case.over_budget if release in at_hand]
        return min(preferred or case.over_budget)

    def _compile_the_minimum(self, cases: Sequence[Case], *, has_started: bool) -> None:
        """Compiles each edited file once, though the budget is spent. If nothing was tried yet, tries one case."""
        compiled_files: set[_EditedFile] = set()
        for case in filter(_was_compiled, cases):
            compiled_files |= self._edited_files(case.entry)
        forced_trials: dict[Case, Release] = {}
        for case in cases:
            if not case.over_budget:
                continue
            uncompiled_files = self._edited_files(case.entry) - compiled_files
            is_first_trial = not has_started and not forced_trials
            if uncompiled_files or is_first_trial:
                forced_trials[case] = self._best_release_left(case)
                case.over_budget.remove(forced_trials[case])
                compiled_files |= uncompiled_files
        _try_in_rounds(list(forced_trials), lambda case: [forced_trials[case]], self.toolkits.without_deadline())
