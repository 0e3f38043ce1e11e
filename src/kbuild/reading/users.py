"""Which entries use a file."""

from __future__ import annotations

import os
from collections.abc import Sequence

from kbuild.manifest.model import Entry
from kbuild.reading import findings_cache
from kbuild.reading.pace import Pace
from kbuild.reading.units import Unit, Units
from kbuild.sources.includes import Scanner
from kbuild.system.privacy import Boundary


def _could_include(unit: Unit, file: str, scanner: Scanner, boundary: Boundary) -> bool:
    for settings, _ in unit.settings():
        closure = scanner.closure([unit.path], settings.include_dirs)
        if settings.forced_includes or closure.computed or file in map(boundary.real_path, closure.files):
            return True
    return not os.path.exists(file)


def among(entries: Sequence[Entry], file: str, scanner: Scanner, pace: Pace) -> list[Entry]:
    """`file` is a real path. A unit that could include it is analysed to see whether it does, if there is time."""
    reader, boundary = scanner.reader, Boundary(())
    units = Units(reader)
    naming = [file in map(boundary.real_path, units.named_files(entry)) for entry in entries]
    candidates = [
        [] if names_it else [unit for unit in units.of(entry) if _could_include(unit, file, scanner, boundary)]
        for entry, names_it in zip(entries, naming, strict=True)
    ]
    found = findings_cache.findings_of(dict(zip(entries, candidates, strict=True)), reader, pace)
    return [
        entry
        for entry, names_it, listed in zip(entries, naming, candidates, strict=True)
        if names_it
        or any(unit not in found or file in map(boundary.real_path, found[unit].dependencies) for unit in listed)
    ]
