"""The classes of releases that see the same text of an entry."""

from __future__ import annotations

from collections import defaultdict

from kbuild.checking.analysis import boundaries
from kbuild.checking.reading.units import Units
from kbuild.cuda import releases, targets
from kbuild.cuda.releases import ReleaseSet
from kbuild.project.manifest.model import Entry
from kbuild.project.sources.reader import Reader


def classes_of(entry: Entry, reader: Reader) -> list[ReleaseSet]:
    """Groups the releases that have the entry's target by the text that they see."""
    units = Units(reader)
    sets = {where for _, where in units.command_lines(entry)}
    for unit in units.of(entry):
        sets |= boundaries.of_unit(reader, unit.path, unit.root, unit.target, unit.settings())
    # nvcc is given only the targets that it has.
    sets.update(targets.available(arch) for arch in entry.command_targets)
    classes = defaultdict(list)
    for release in targets.available(entry.arch):
        classes[tuple(release in where for where in sets)].append(release)
    return list(map(releases.set_of, classes.values()))
