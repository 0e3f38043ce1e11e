"""Each unit's findings, kept on disk until a file that they rest on changes. Every command that analyses uses them."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from kbuild.analysis.findings import Findings
from kbuild.manifest.model import Entry
from kbuild.reading import notes, workers
from kbuild.reading.headers import Headers
from kbuild.reading.pace import Pace
from kbuild.reading.units import Unit
from kbuild.sources.reader import Reader, Seen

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


def findings_of(units_of: Mapping[Entry, Sequence[Unit]], reader: Reader, pace: Pace) -> dict[Unit, Findings]:
    by_folder: dict[str, list[Unit]] = defaultdict(list)
    for unit in dict.fromkeys(unit for listed in units_of.values() for unit in listed):
        by_folder[os.path.dirname(unit.path)].append(unit)
    stores = {folder: _Store(folder, reader) for folder in by_folder}
    known = {
        unit: found for folder, listed in by_folder.items() for unit in listed if (found := stores[folder].recall(unit))
    }
    stale = [entry for entry, listed in units_of.items() if not all(unit in known for unit in listed)]
    wanted = [unit for entry in pace.choose(stale, reader) for unit in units_of[entry] if unit not in known]
    fresh = workers.analyse_all(wanted, reader, pace)
    for folder, listed in by_folder.items():
        stores[folder].save({unit: fresh[unit] for unit in listed if unit in fresh})
    return known | fresh
