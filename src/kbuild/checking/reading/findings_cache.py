"""Caches each unit's findings on disk, until a file that they depend on changes.

Every command that analyses sources goes through this cache.
"""

from __future__ import annotations

import itertools
import os
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from kbuild.checking.analysis.findings import Findings
from kbuild.checking.reading import notes, workers
from kbuild.checking.reading.budget import UNLIMITED, Budget
from kbuild.checking.reading.units import Unit, UnitFactory
from kbuild.project.manifest.model import Entry
from kbuild.project.sources.reader import FileRecord, Reader

_MAX_UNITS_PER_FOLDER = 10_000


class _FolderCache:
    """Caches the findings of the units whose sources are in one folder.

    Those units share most of their headers, so each path is stored once, and a record refers to it by index.
    """

    def __init__(self, folder: str, reader: Reader) -> None:
        self._folder = folder
        self._reader = reader
        stored = notes.recall("units", folder) or {"seen": {}, "findings": {}}
        self._stored_states = {path: FileRecord(*state) for path, state in stored["seen"].items()}
        self._paths = list(self._stored_states)
        self._records = stored["findings"]
        self._is_unchanged_by_index: dict[int, bool] = {}
        self._has_outdated_states = False
        reader.earlier.update(self._stored_states)

    def _is_unchanged(self, index: int) -> bool:
        """Tells whether the file with this index has the same content as when stored."""
        if index not in self._is_unchanged_by_index:
            path = self._paths[index]
            state = self._reader.look(path)
            stored_state = self._stored_states[path]
            self._is_unchanged_by_index[index] = state.has_content_of(stored_state)
            self._has_outdated_states |= state != stored_state
        return self._is_unchanged_by_index[index]

    def recall(self, unit: Unit) -> Findings | None:
        """Returns the unit's cached findings, or None if there are none or they are stale."""
        if not self._records or unit.key not in self._records:
            return None
        stored, indexes = self._records[unit.key]
        if not all(map(self._is_unchanged, indexes)):
            return None
        return Findings.from_json(stored)._replace(dependencies=tuple(self._paths[index] for index in indexes))

    def _surviving_records(self, changed_indexes: set[int]) -> dict[str, tuple[Any, list[str]]]:
        """Returns the findings and the paths of the newest records that depend on no changed file."""
        records = {}
        for key, (findings, indexes) in list(self._records.items())[-_MAX_UNITS_PER_FOLDER:]:
            if changed_indexes.isdisjoint(indexes):
                records[key] = (findings, [self._paths[index] for index in indexes])
        return records

    def save(self, new_findings: Mapping[Unit, Findings]) -> None:
        """Adds the new findings to the cache, and drops the records that are known to be stale."""
        if not new_findings and not self._has_outdated_states:
            return
        current_states = self._reader.seen
        changed_indexes = {
            index for index, path in enumerate(self._paths) if path in current_states and not self._is_unchanged(index)
        }
        records = self._surviving_records(changed_indexes)
        for unit, findings in new_findings.items():
            records[unit.key] = (findings._replace(dependencies=()), list(findings.dependencies))

        path_indexes: dict[str, int] = {}
        indexed_records = {}
        for key, (findings, paths) in records.items():
            indexed_records[key] = (findings, [path_indexes.setdefault(path, len(path_indexes)) for path in paths])
        states = {path: current_states.get(path) or self._stored_states[path] for path in path_indexes}
        notes.remember("units", self._folder, {"seen": states, "findings": indexed_records})


class Reading:
    """Collects the findings of some entries' sources: first from the cache, then from the analyses that `read` runs."""

    def __init__(self, entries: Iterable[Entry], reader: Reader, *, every_cause: bool = False) -> None:
        self._reader = reader
        self.unit_factory = UnitFactory(reader, every_cause=every_cause)
        self._units_by_entry = {entry: self.unit_factory.units_of(entry) for entry in entries}
        self._units_by_folder: dict[str, list[Unit]] = defaultdict(list)
        for unit in dict.fromkeys(itertools.chain.from_iterable(self._units_by_entry.values())):
            self._units_by_folder[os.path.dirname(unit.path)].append(unit)
        self._caches = {folder: _FolderCache(folder, reader) for folder in self._units_by_folder}
        self._findings: dict[Unit, Findings] = {}
        for folder, units in self._units_by_folder.items():
            for unit in units:
                if findings := self._caches[folder].recall(unit):
                    self._findings[unit] = findings

    def unread(self) -> list[Entry]:
        """Returns the entries that have a source with no findings yet."""
        return [
            entry for entry, units in self._units_by_entry.items() if any(unit not in self._findings for unit in units)
        ]

    def read(self, entries: Iterable[Entry], budget: Budget = UNLIMITED) -> None:
        """Analyses the entries' sources in this order, as far as the budget goes, and stores the findings."""
        unread_units: list[Unit] = []
        for entry in entries:
            unread_units += [unit for unit in self._units_by_entry[entry] if unit not in self._findings]
        new_findings = workers.analyse_all(unread_units, self._reader, budget)
        for folder, units in self._units_by_folder.items():
            self._caches[folder].save({unit: new_findings[unit] for unit in units if unit in new_findings})
        self._findings |= new_findings

    def findings(self, entry: Entry) -> list[Findings | None]:
        """Returns the findings of each of the entry's sources, or None for a source that was not read."""
        return [self._findings.get(unit) for unit in self._units_by_entry.get(entry, ())]
