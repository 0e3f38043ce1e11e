"""Puts the releases and targets that a changed kernel can be tried on in order, the most telling first."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from kbuild.checking.analysis import branches
from kbuild.checking.analysis.branches import View
from kbuild.checking.reading.units import Units
from kbuild.cuda import releases
from kbuild.cuda.releases import Release, ReleaseSet
from kbuild.project.changes import Change
from kbuild.project.manifest.model import Entry
from kbuild.project.sources.includes import Scanner
from kbuild.verifying.case import Case
from kbuild.verifying.classes import classes_of


class Cell(NamedTuple):
    entry: Entry
    release: Release


class Cells:
    def __init__(self, changes: Mapping[Entry, Change], scanner: Scanner) -> None:
        self._changes = changes
        self._reader = scanner.reader
        self._units = Units(scanner.reader)
        # For each target, the releases that see the changed text in a way of their own.
        self.distinct: dict[str, set[Release]] = defaultdict(set)

    def _views(self, entry: Entry) -> dict[Release, View]:
        found: dict[Release, View] = defaultdict(frozenset)
        for unit in self._units.of(entry):
            spans = self._changes[entry].spans
            for release, view in branches.views(
                self._reader, unit.path, unit.root, unit.target, unit.settings(), spans
            ).items():
                found[release] |= view
        return found

    def of(self, cases: Sequence[Case], pools: Mapping[Entry, ReleaseSet]) -> list[Cell]:
        """Orders the cells of one kernel's targets. `pools` are the releases that each entry can be tried on.

        First come those that reading suspects, then those that see the changed lines in a new way, then those that
        bring a new release or target, and last the other ends of each range and the other texts of the unit.
        """
        suspected, candidates = [], []
        for case in cases:
            entry, pool = case.entry, pools[case.entry]
            doubts = sorted(case.static.requirements, key=lambda one: bool(one.doubt))
            suspected += [Cell(entry, where.newest) for one in doubts if (where := one.fails_on & pool)][:2]
            views, alike = self._views(entry), defaultdict(list)
            for release in pool:
                alike[views[release]].append(release)
            ends = [pool.oldest, pool.newest] if pool else []
            own_view = [listed[0] for listed in alike.values() if not set(listed) & set(ends)]
            self.distinct[entry.arch].update(own_view)
            tried = releases.set_of([*ends, *own_view])
            classes = [where & pool for where in classes_of(entry, self._reader)]
            own_text = [where.oldest for where in classes if where and not where & tried]
            candidates += [(Cell(entry, release), views[release]) for release in (*own_view, *ends, *own_text)]
        return list(dict.fromkeys([*suspected, *_by_novelty(candidates)]))


def _by_novelty(candidates: list[tuple[Cell, View]]) -> Iterator[Cell]:
    seen: set[object] = set()

    def novelty(candidate: tuple[Cell, View]) -> tuple[bool, int, int]:
        (entry, release), view = candidate
        return view not in seen, len(view) * (view not in seen), (release not in seen) + (entry.arch not in seen)

    while candidates:
        candidates.remove(best := max(candidates, key=novelty))
        seen.update((best[1], best[0].release, best[0].entry.arch))
        yield best[0]
