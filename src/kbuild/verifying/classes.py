"""Divides the releases into classes, each of which sees the same text and flags of an entry."""

from __future__ import annotations

from collections import defaultdict

from kbuild.checking.analysis import boundaries
from kbuild.checking.reading.units import UnitFactory
from kbuild.cuda import releases, targets
from kbuild.cuda.releases import ReleaseSet
from kbuild.project.manifest.model import Entry
from kbuild.project.sources.reader import Reader


def release_classes(entry: Entry, reader: Reader) -> list[ReleaseSet]:
    """Groups the releases that have the entry's target by the text that they see."""
    unit_factory = UnitFactory(reader)
    # Each of these sets holds the releases on which some flag or some condition applies.
    dividers = {live_on for _, live_on in unit_factory.command_lines(entry)}
    for unit in unit_factory.units_of(entry):
        dividers |= boundaries.find_boundaries(reader, unit.path, unit.root, unit.target, unit.settings())
    # nvcc is given only the targets that it has.
    dividers.update(targets.available(arch) for arch in entry.command_targets)
    classes = defaultdict(list)
    for release in targets.available(entry.arch):
        classes[tuple(release in divider for divider in dividers)].append(release)
    return list(map(releases.set_of, classes.values()))
