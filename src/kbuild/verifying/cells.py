"""Orders the targets and releases that a changed kernel can be tried on, so that the likeliest to fail come first."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from kbuild.checking.analysis import branches
from kbuild.checking.analysis.branches import TrueConditions
from kbuild.checking.reading.units import UnitFactory
from kbuild.cuda import releases
from kbuild.cuda.releases import Release, ReleaseSet
from kbuild.project.changes import Change
from kbuild.project.manifest.model import Entry
from kbuild.project.sources.includes import Scanner
from kbuild.verifying.case import Case
from kbuild.verifying.classes import release_classes

_MAX_SUSPECTS_PER_ENTRY = 2


class Cell(NamedTuple):
    """Names a trial to run: an entry, which has one target, and a release."""

    entry: Entry
    release: Release


class _Candidate(NamedTuple):
    """Pairs a cell with its view: the `#if` conditions around the changed lines that hold in that cell."""

    cell: Cell
    view: TrueConditions


def _suspected_cells(case: Case, pool: ReleaseSet) -> list[Cell]:
    """Returns a few cells that the analysis expects to fail, with certain failures before doubts."""
    cells = []
    for requirement in sorted(case.assessment.requirements, key=lambda requirement: bool(requirement.doubt)):
        if failing := requirement.fails_on & pool:
            cells.append(Cell(case.entry, failing.newest))
    return cells[:_MAX_SUSPECTS_PER_ENTRY]


def _order_by_novelty(candidates: list[_Candidate]) -> Iterator[Cell]:
    """Empties `candidates`, yielding at each step the cell that differs most from the ones before it."""
    seen_views: set[TrueConditions] = set()
    seen_releases: set[Release] = set()
    seen_targets: set[str] = set()

    def novelty(candidate: _Candidate) -> tuple[bool, int, int]:
        cell, view = candidate
        has_new_view = view not in seen_views
        new_view_size = len(view) if has_new_view else 0
        has_new_release = cell.release not in seen_releases
        has_new_target = cell.entry.arch not in seen_targets
        return has_new_view, new_view_size, int(has_new_release) + int(has_new_target)

    while candidates:
        best = max(candidates, key=novelty)
        candidates.remove(best)
        seen_views.add(best.view)
        seen_releases.add(best.cell.release)
        seen_targets.add(best.cell.entry.arch)
        yield best.cell


class CellRanker:
    """Chooses and orders the cells of each changed kernel."""

    def __init__(self, changes: Mapping[Entry, Change], scanner: Scanner) -> None:
        self._changes = changes
        self._reader = scanner.reader
        self._unit_factory = UnitFactory(scanner.reader)
        # For each target, the releases that see the changed lines differently from both ends of the range.
        self.releases_with_new_view: dict[str, set[Release]] = defaultdict(set)

    def _views(self, entry: Entry) -> dict[Release, TrueConditions]:
        """Returns each release's view of the changed lines, over all the entry's sources."""
        views: dict[Release, TrueConditions] = defaultdict(frozenset)
        for unit in self._unit_factory.units_of(entry):
            spans = self._changes[entry].spans
            unit_views = branches.true_conditions_by_release(
                self._reader, unit.path, unit.root, unit.target, unit.settings(), spans
            )
            for release, view in unit_views.items():
                views[release] |= view
        return views

    def _candidates(self, entry: Entry, pool: ReleaseSet) -> list[_Candidate]:
        """Picks the ends of the pool, and a release for each other view and for each other text of the entry."""
        views = self._views(entry)
        releases_by_view = defaultdict(list)
        for release in pool:
            releases_by_view[views[release]].append(release)
        ends = [pool.oldest, pool.newest] if pool else []
        with_new_view = [group[0] for group in releases_by_view.values() if set(group).isdisjoint(ends)]
        self.releases_with_new_view[entry.arch].update(with_new_view)

        covered = releases.set_of([*ends, *with_new_view])
        with_new_text = []
        for release_class in release_classes(entry, self._reader):
            members = release_class & pool
            if members and not (members & covered):
                with_new_text.append(members.oldest)
        return [_Candidate(Cell(entry, release), views[release]) for release in (*with_new_view, *ends, *with_new_text)]

    def rank(self, cases: Sequence[Case], pools: Mapping[Entry, ReleaseSet]) -> list[Cell]:
        """Orders the cells of one kernel's targets. `pools` are the releases that each entry can be tried on.

        First come the cells that the analysis suspects, then those that see the changed lines in a new way, then those
        that bring a new release or target, and last the other ends of each range and the other texts of the unit.
        """
        suspected_cells = []
        candidates = []
        for case in cases:
            suspected_cells += _suspected_cells(case, pools[case.entry])
            candidates += self._candidates(case.entry, pools[case.entry])
        return list(dict.fromkeys([*suspected_cells, *_order_by_novelty(candidates)]))
