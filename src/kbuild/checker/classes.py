"""The classes of releases that see the same text of an entry."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence

from kbuild.cuda import releases, targets
from kbuild.cuda.releases import ReleaseSet
from kbuild.manifest.model import Entry
from kbuild.reading.units import Units
from kbuild.sources.reader import Reader


class Classes:
    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._units = Units(reader)
        self._boundaries: dict[tuple[Entry, frozenset[str]], set[ReleaseSet]] = {}

    def _of_one(self, entry: Entry, read: frozenset[str]) -> set[ReleaseSet]:
        from kbuild.analysis import boundaries  # `check` seldom needs it

        if (entry, read) not in self._boundaries:
            found = {where for _, where in self._units.command_lines(entry)}
            for unit in self._units.of(entry):
                found |= boundaries.of_unit(self._reader, unit.path, unit.root, unit.target, unit.settings(), read)
            self._boundaries[entry, read] = found
        return self._boundaries[entry, read]

    def of(self, entry: Entry, linked_with: Sequence[Entry] = (), read: Collection[str] = ()) -> list[ReleaseSet]:
        """`read` are files of the project that a compiler read, and that reading may not get to."""
        sets = self._of_one(entry, frozenset(read)).union(*(self._of_one(one, frozenset()) for one in linked_with))
        # nvcc is given only the targets that it has.
        sets.update(targets.available(arch) for arch in entry.command_targets)
        classes = defaultdict(list)
        for release in targets.available(entry.arch):
            classes[tuple(release in where for where in sets)].append(release)
        return list(map(releases.set_of, classes.values()))
