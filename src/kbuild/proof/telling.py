"""Puts the trials of a change in order, the most telling first."""

from __future__ import annotations

import itertools
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from kbuild.analysis import branches
from kbuild.analysis.branches import View
from kbuild.checker.classes import Classes
from kbuild.checker.units import Units
from kbuild.cuda import releases
from kbuild.cuda.releases import Release, ReleaseSet
from kbuild.lock.fingerprint import Fingerprinter
from kbuild.manifest.model import Entry
from kbuild.proof.affected import Change
from kbuild.proof.case import Case
from kbuild.sources.includes import Scanner
from kbuild.sources.users import Users

# A change of more declarations than this is not followed name by name.
_MOST_NAMES = 32
_MOST_WITNESSES = 3  # of one declaration on one target


class Cell(NamedTuple):
    entry: Entry
    release: Release


class Telling:
    def __init__(self, changes: Mapping[Entry, Change], scanner: Scanner) -> None:
        self._changes = changes
        self._reader = scanner.reader
        self._fingerprinter = Fingerprinter(scanner)
        self._users = Users(scanner.reader)
        self._units = Units(scanner.reader)
        self._classes = Classes(scanner.reader)
        self._costs: dict[tuple[str, ...], int] = {}
        # For each target, the releases that see the changed text in a way of their own.
        self.distinct: dict[str, set[Release]] = defaultdict(set)

    def cost(self, entry: Entry) -> int:
        """The bytes of its own code. Those that few units share count for more, as they are likely to be used."""
        paths = self._fingerprinter.scanned(entry).files
        if paths not in self._costs:
            own = {entry.locate(source.path) for source in entry.sources}
            self._costs[paths] = sum(os.path.getsize(path) * (4 if path in own else 1) for path in paths)
        return self._costs[paths]

    def _uses(self, entry: Entry, name: str) -> bool:
        sources = [entry.locate(source.path) for source in entry.sources]
        return self._users.get_to(name, sources, self._fingerprinter.scanned(entry).files)

    def _cheapest_users(self, name: str, among: Sequence[Entry]) -> list[Entry]:
        """A name may lead to code that a unit never instantiates, so they are of different families of headers."""
        found: dict[frozenset[str], Entry] = {}
        for entry in among:
            headers = frozenset(self._fingerprinter.scanned(entry).files[len(entry.sources) :])
            if headers not in found and len(found) < _MOST_WITNESSES and self._uses(entry, name):
                found[headers] = entry
        return list(found.values())

    def _witnesses(self) -> Iterator[Entry]:
        """For each changed header and each target, cheap entries that between them use what changed."""
        including: dict[tuple[str, str], list[Entry]] = defaultdict(list)
        for entry in sorted(self._changes, key=self.cost):
            for path in self._changes[entry].spans:
                including[path, entry.arch].append(entry)
        choices: list[list[Entry]] = []
        for (path, _), entries in including.items():
            names = sorted(self._users.names_at(path, self._changes[entries[0]].spans[path]))
            users = [found for name in names[:_MOST_NAMES] if (found := self._cheapest_users(name, entries))]
            choices += users or [entries[:1]]
        for rank in itertools.zip_longest(*choices):
            yield from sorted(filter(None, rank), key=self.cost)

    def entries(self) -> list[Entry]:
        """Those whose own source changed, and then the witnesses of the changed headers."""
        own = sorted((entry for entry, change in self._changes.items() if change.is_its_own), key=self.cost)
        return list(dict.fromkeys([*own, *self._witnesses()]))

    def _views(self, entry: Entry) -> dict[Release, View]:
        found: dict[Release, View] = defaultdict(frozenset)
        for unit in self._units.of(entry):
            spans = self._changes[entry].spans
            for release, view in branches.views(
                self._reader, unit.path, unit.root, unit.target, unit.settings(), spans
            ).items():
                found[release] |= view
        return found

    def cells(self, cases: Sequence[Case], pools: Mapping[Entry, ReleaseSet]) -> list[Cell]:
        """For the targets of one kernel. `pools` are the releases that each entry can be tried on.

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
            own_text = [
                (where & pool).oldest for where in self._classes.of(entry) if where & pool and not where & tried
            ]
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
