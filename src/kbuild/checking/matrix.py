"""What a CI matrix of (target, release) cells leaves untested, and the fewest cells that would test it."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from kbuild.checking.results import EntryResult
from kbuild.cuda import flags, gpus, releases, targets
from kbuild.cuda.releases import ReleaseSet
from kbuild.project.config import Cell


class Coverage(NamedTuple):
    counts: dict[str, Counter[releases.Release]]  # for each target, how many entries build on each release
    cells: list[Cell]
    unbuilt: list[EntryResult]
    untested_floors: dict[Cell, list[EntryResult]]
    proposal: list[Cell]  # to add
    newest: list[Cell]  # for each entry, the last release that it declares


def usable(entry: EntryResult) -> ReleaseSet:
    """A bulk build skips an entry outside its declared range, whatever it would build on."""
    return entry.builds_on & entry.declared_range


def compilable(floor: Cell) -> Cell:
    """The cell that tests a floor: the next release that has an nvcc, if the floor's own is not known to be had."""
    arch, release = floor
    following = (flags.with_nvcc() & targets.available(arch)).since(release)
    return arch, following.oldest if following else release


def _ordered(cells: Iterable[Cell]) -> list[Cell]:
    return sorted(set(cells), key=lambda cell: (gpus.preference(cell[0]), cell[1]))


def _fewest(sets: Collection[ReleaseSet]) -> tuple[releases.Release, ...]:
    """The fewest releases that hit every set. There are few enough releases to search exactly."""
    newest_first = sorted(releases.known(), key=lambda release: (release in flags.with_nvcc(), release))[::-1]
    choices = (choice for size in range(len(sets) + 1) for choice in itertools.combinations(newest_first, size))
    return next(choice for choice in choices if all(one & releases.set_of(choice) for one in sets))


def coverage(entries: Sequence[EntryResult], cells: Sequence[Cell]) -> Coverage:
    counts: dict[str, Counter[releases.Release]] = {}
    untested, newest = defaultdict(list), []
    for entry in sorted(entries, key=lambda entry: gpus.preference(entry.arch)):
        counts.setdefault(entry.arch, Counter()).update(usable(entry))
        # A floor from before its target existed can be no cell; `check` reports it.
        testable = entry.declared_range & targets.available(entry.arch)
        if not testable:
            continue
        if (floor := (entry.arch, testable.oldest)) not in cells and compilable(floor) not in cells:
            untested[floor].append(entry)
        newest += [(entry.arch, release) for release in testable & flags.with_nvcc()][-1:]

    def tested(listed: Iterable[Cell]) -> dict[str, ReleaseSet]:
        result: dict[str, ReleaseSet] = defaultdict(lambda: releases.NONE)
        for arch, release in listed:
            result[arch] |= releases.only(release)
        return result

    now, then = tested(cells), tested([*cells, *map(compilable, untested)])
    left = defaultdict(set)
    for entry in entries:
        if usable(entry) and not usable(entry) & then[entry.arch]:
            left[entry.arch].add(usable(entry))
    proposal = [
        *map(compilable, untested),
        *((arch, release) for arch, sets in left.items() for release in _fewest(sets)),
    ]
    unbuilt = [entry for entry in entries if not usable(entry) & now[entry.arch]]
    return Coverage(
        counts,
        _ordered(cells),
        unbuilt,
        {cell: untested[cell] for cell in _ordered(untested)},
        _ordered(proposal),
        _ordered(newest),
    )
