"""Finds what a CI matrix leaves untested, and the fewest cells that would test it. A cell is a (target, release)."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from kbuild.checking.entry_result import EntryResult
from kbuild.checking.libraries import Library
from kbuild.cuda import flags, gpus, releases, targets
from kbuild.cuda.releases import ReleaseSet
from kbuild.project.config import Cell


class Coverage(NamedTuple):
    """Says how well a CI matrix covers some entries."""

    counts: dict[str, Counter[releases.Release]]  # for each target, how many entries build on each release
    cells: list[Cell]  # the cells that CI runs
    unbuilt: list[EntryResult]  # the entries that none of those cells builds
    untested_floors: dict[Cell, list[EntryResult]]
    proposal: list[Cell]  # the cells to add
    newest: list[Cell]  # for each entry, the last declared release that has an nvcc


def usable_releases(entry: EntryResult) -> ReleaseSet:
    """Returns the releases on which a bulk build compiles the entry. It skips an entry outside its declared range."""
    return entry.builds_on & entry.declared_range


def cell_for_floor(floor: Cell) -> Cell:
    """Returns the cell that tests a floor: the first release from the floor on that is known to have an nvcc."""
    arch, release = floor
    with_nvcc = (flags.with_nvcc() & targets.available(arch)).since(release)
    return arch, with_nvcc.oldest if with_nvcc else release


def _sorted_cells(cells: Iterable[Cell]) -> list[Cell]:
    return sorted(set(cells), key=lambda cell: (gpus.preference(cell[0]), cell[1]))


def _smallest_hitting_set(sets: Collection[ReleaseSet]) -> tuple[releases.Release, ...]:
    """Returns the fewest releases that include a member of every set. No set may be empty.

    There are few enough releases for an exact search. It prefers releases that have an nvcc, and then newer ones.
    """
    candidates = sorted(releases.known(), key=lambda release: (release in flags.with_nvcc(), release), reverse=True)
    choices = itertools.chain.from_iterable(itertools.combinations(candidates, size) for size in range(len(sets) + 1))

    def hits_every_set(choice: Iterable[releases.Release]) -> bool:
        chosen_releases = releases.set_of(choice)
        return all(release_set & chosen_releases for release_set in sets)

    return next(filter(hits_every_set, choices))


def _releases_by_target(cells: Iterable[Cell]) -> dict[str, ReleaseSet]:
    result: dict[str, ReleaseSet] = defaultdict(lambda: releases.NONE)
    for arch, release in cells:
        result[arch] |= releases.only(release)
    return result


def _buildable_cells(library: Library) -> dict[str, ReleaseSet]:
    """Returns, for each target, the releases on which all the library's entries for that target build."""
    by_target: dict[str, ReleaseSet] = defaultdict(releases.everything)
    for entry in library.entries:
        by_target[entry.arch] &= entry.builds_on | entry.left_out_on
    # Host code is built whatever the target, though it is listed for one or two.
    host_code = releases.intersection(entry.builds_on | entry.left_out_on for entry in library.entries if entry.by_host)
    return {arch: buildable & host_code for arch, buildable in by_target.items()}


def _narrowed_to_libraries(entries: Sequence[EntryResult], libraries: Iterable[Library]) -> list[EntryResult]:
    """Cuts each entry's declared range down to the releases on which a library that holds it builds."""
    allowed: dict[tuple[str, str], ReleaseSet] = {}
    for library in libraries:
        if library.is_loose:
            continue
        by_target = _buildable_cells(library)
        for entry in library.entries:
            # Kernels that no link joins, and that never build together, are taken to be alternatives.
            if by_target[entry.arch] or library.link_name:
                key = (entry.manifest, entry.name)
                allowed[key] = allowed.get(key, releases.NONE) | by_target[entry.arch]
    return [
        entry._replace(
            declared_range=entry.declared_range & allowed.get((entry.manifest, entry.name), entry.declared_range)
        )
        for entry in entries
    ]


def _cells_for_unbuilt_entries(entries: Sequence[EntryResult], cells: Iterable[Cell]) -> list[Cell]:
    """Returns the fewest cells to add to `cells`, so that every entry that can be built is built at least once."""
    tested = _releases_by_target(cells)
    unbuilt_sets = defaultdict(set)
    for entry in entries:
        usable = usable_releases(entry)
        if usable and not (usable & tested[entry.arch]):
            unbuilt_sets[entry.arch].add(usable)
    new_cells = []
    for arch, sets in unbuilt_sets.items():
        new_cells += [(arch, release) for release in _smallest_hitting_set(sets)]
    return new_cells


def coverage(entries: Sequence[EntryResult], cells: Sequence[Cell], libraries: Iterable[Library] = ()) -> Coverage:
    """Works out which entries and floors the cells test, and proposes cells for the rest.

    It proposes only cells on which an entry's whole library builds.
    """
    counts: dict[str, Counter[releases.Release]] = {}
    untested_floors = defaultdict(list)
    newest_cells = []
    for entry in sorted(entries, key=lambda entry: gpus.preference(entry.arch)):
        counts.setdefault(entry.arch, Counter()).update(usable_releases(entry))
    entries = _narrowed_to_libraries(entries, libraries)
    for entry in entries:
        # A floor that is older than its target cannot be a cell. `check` reports such a floor.
        testable = entry.declared_range & targets.available(entry.arch)
        if not testable:
            continue
        floor = (entry.arch, testable.oldest)
        if floor not in cells and cell_for_floor(floor) not in cells:
            untested_floors[floor].append(entry)
        if with_nvcc := testable & flags.with_nvcc():
            newest_cells.append((entry.arch, with_nvcc.newest))

    floor_cells = list(map(cell_for_floor, untested_floors))
    proposal = floor_cells + _cells_for_unbuilt_entries(entries, [*cells, *floor_cells])
    tested = _releases_by_target(cells)
    unbuilt = [entry for entry in entries if not (usable_releases(entry) & tested[entry.arch])]
    return Coverage(
        counts,
        _sorted_cells(cells),
        unbuilt,
        {cell: untested_floors[cell] for cell in _sorted_cells(untested_floors)},
        _sorted_cells(proposal),
        _sorted_cells(newest_cells),
    )
