"""Each unit's findings, kept on disk until a file that they rest on changes. Every command that analyses uses them."""

from __future__ import annotations

import itertools
import os
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from kbuild.checking.analysis.findings import Findings
from kbuild.checking.reading import notes, workers
from kbuild.checking.reading.budget import UNLIMITED, Budget
from kbuild.checking.reading.headers import Headers
from kbuild.checking.reading.units import Unit, Units
from kbuild.project.manifest.model import Entry
from kbuild.project.sources.reader import Reader, Seen

_MOST_UNITS_PER_FOLDER = 10_000


class _Store:
    """The units whose sources are in one folder. They share most of their headers, so each path is stored once."""

    def __init__(self, folder: str, reader: Reader) -> None:
        self._folder, self._reader = folder, reader
        stored = notes.recall("units", folder) or {"seen": {}, "findings": {}, "headers": {}}
        self._seen = {path: Seen(*state) for path, state in stored["seen"].items()}
        self._paths = list(self._seen)
        self._records = stored["findings"]
        self._headers = Headers(stored["headers"], reader)
        self._is_same: dict[int, bool] = {}
        self._has_moved = False
        reader.earlier.update(self._seen)

    def _holds(self, index: int) -> bool:
        if index not in self._is_same:
            path = self._paths[index]
            now = self._reader.look(path)
            self._is_same[index] = now.has_content_of(self._seen[path]) or self._headers.reads_as_before(path)
            self._has_moved |= now != self._seen[path]
        return self._is_same[index]

    def _as_of_now(self, stored: Any) -> Findings:
        findings = Findings.from_json(stored)
        return findings.moved(self._headers.place) if self._headers.have_moved else findings

    def recall(self, unit: Unit) -> Findings | None:
        if not self._records or unit.key not in self._records:
            return None
        stored, indexes = self._records[unit.key]
        if not all(map(self._holds, indexes)):
            return None
        return self._as_of_now(stored)._replace(dependencies=tuple(self._paths[index] for index in indexes))

    def save(self, fresh: Mapping[Unit, Findings]) -> None:
        if not fresh and not self._has_moved:
            return
        read = self._reader.seen
        changed = {index for index, path in enumerate(self._paths) if path in read and not self._holds(index)}
        records = {
            key: (self._as_of_now(found) if self._headers.have_moved else found, [self._paths[n] for n in indexes])
            for key, (found, indexes) in list(self._records.items())[-_MOST_UNITS_PER_FOLDER:]
            if changed.isdisjoint(indexes)
        }
        records.update(
            (unit.key, (found._replace(dependencies=(), entered={}), list(found.dependencies)))
            for unit, found in fresh.items()
        )
        numbers: dict[str, int] = {}
        findings = {
            key: (found, [numbers.setdefault(path, len(numbers)) for path in paths])
            for key, (found, paths) in records.items()
        }
        seen = {path: read.get(path) or self._seen[path] for path in numbers}
        unchanged = {path for index, path in enumerate(self._paths) if index not in changed and path in numbers}
        headers = self._headers.to_store(unchanged, fresh)
        notes.remember("units", self._folder, {"seen": seen, "findings": findings, "headers": headers})


class Reading:
    """The findings of some entries' sources: first those that are remembered, then those that `read` adds."""

    def __init__(self, entries: Iterable[Entry], reader: Reader) -> None:
        self._reader = reader
        self.units = Units(reader)
        self._units_of = {entry: self.units.of(entry) for entry in entries}
        self._by_folder: dict[str, list[Unit]] = defaultdict(list)
        for unit in dict.fromkeys(itertools.chain.from_iterable(self._units_of.values())):
            self._by_folder[os.path.dirname(unit.path)].append(unit)
        self._stores = {folder: _Store(folder, reader) for folder in self._by_folder}
        self._found: dict[Unit, Findings] = {}
        for folder, units in self._by_folder.items():
            for unit in units:
                if findings := self._stores[folder].recall(unit):
                    self._found[unit] = findings

    def unread(self) -> list[Entry]:
        """Returns the entries that have a source with no findings yet."""
        return [entry for entry, units in self._units_of.items() if not all(unit in self._found for unit in units)]

    def read(self, entries: Iterable[Entry], budget: Budget = UNLIMITED) -> None:
        """Analyses the entries' sources in this order, as far as the budget goes, and stores the findings."""
        wanted = [unit for entry in entries for unit in self._units_of[entry] if unit not in self._found]
        fresh = workers.analyse_all(wanted, self._reader, budget)
        for folder, units in self._by_folder.items():
            self._stores[folder].save({unit: fresh[unit] for unit in units if unit in fresh})
        self._found |= fresh

    def findings(self, entry: Entry) -> list[Findings | None]:
        """Returns the findings of each of the entry's sources, or None for one that was not read."""
        return [self._found.get(unit) for unit in self._units_of.get(entry, ())]
