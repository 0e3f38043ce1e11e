"""Renders the result of `matrix`."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from kbuild.checking.entry_result import EntryResult
from kbuild.checking.matrix import Coverage, cell_for_floor, usable_releases
from kbuild.cli.render.style import Style, plural
from kbuild.cuda import releases, targets
from kbuild.project.config import Cell
from kbuild.system import files


def _cell(cell: Cell) -> dict[str, str]:
    return {"arch": cell[0], "cuda": str(cell[1])}


def _named(entries: Sequence[EntryResult]) -> list[dict[str, str]]:
    return [
        {"manifest": files.display_path(entry.manifest), "name": entry.name, "arch": entry.arch} for entry in entries
    ]


def fields(coverage: Coverage) -> dict[str, Any]:
    return {
        "cells": [
            {**_cell((arch, release)), "entries": counts[release], "in_ci": (arch, release) in coverage.cells}
            for arch, counts in coverage.counts.items()
            for release in targets.available(arch)
        ],
        "unbuilt": _named(coverage.unbuilt),
        "untested_floors": [
            {**_cell(cell), "entries": _named(entries)} for cell, entries in coverage.untested_floors.items()
        ],
        "proposal": list(map(_cell, coverage.proposal)),
    }


def github(coverage: Coverage, all_cells: bool) -> str:
    cells = dict.fromkeys([*coverage.cells, *coverage.proposal, *coverage.newest]) if all_cells else coverage.proposal
    return json.dumps({"include": list(map(_cell, cells))})


def _abridged(entries: Sequence[EntryResult], verbose: bool) -> str:
    names = [entry.name for entry in entries]
    if verbose or len(names) <= 3:
        return ", ".join(names)
    return f"{names[0]}, {names[1]} and {len(names) - 2:,} others"


def _count_in_cell(coverage: Coverage, cell: Cell) -> str:
    arch, release = cell
    count = str(coverage.counts[arch][release]) if release in targets.available(arch) else "-"
    return f"[{count}]" if cell in coverage.cells else f"{count} "


def _grid(coverage: Coverage, style: Style) -> Iterator[str]:
    """Yields the table of targets against releases, in as many bands as the terminal needs."""
    in_ci = {release for _, release in coverage.cells}
    in_use = {release for counts in coverage.counts.values() for release in releases.known() if counts[release]}
    columns = [release for release in releases.known() if release in in_ci | in_use]
    per_band = max(((style.width or 200) - 8) // 8, 1)
    for start in range(0, len(columns), per_band):
        band = columns[start : start + per_band]
        rows = [["", *(f"{release} " for release in band)]]
        for arch in coverage.counts:
            rows.append([arch, *(_count_in_cell(coverage, (arch, release)) for release in band)])
        yield from (*style.table(rows, frozenset(range(1, len(band) + 1))), "")


def _gaps(coverage: Coverage, style: Style, verbose: bool) -> Iterator[str]:
    groups = defaultdict(list)
    for entry in coverage.unbuilt:
        groups[entry.arch, usable_releases(entry)].append(entry)
    for (arch, where), entries in groups.items():
        line = (
            f"{plural(len(entries), 'entry', 'entries')} for {arch}, building on {where}: {_abridged(entries, verbose)}"
        )
        yield from style.wrap("never built: ", line, "warning")
    for (arch, release), entries in coverage.untested_floors.items():
        line = (
            f"{arch} on CUDA {release}, for {plural(len(entries), 'entry', 'entries')}: {_abridged(entries, verbose)}"
        )
        yield from style.wrap("untested floor: ", line, "warning")


def text(coverage: Coverage, style: Style, verbose: bool) -> Iterator[str]:
    yield from _grid(coverage, style)
    legend = "Entries that build in each cell; - is a release without the target"
    yield from style.wrap("", f"{legend}; [n] is a cell that CI runs." if coverage.cells else f"{legend}.")
    if coverage.cells:
        yield from _gaps(coverage, style, verbose)
    for floor in coverage.untested_floors:
        if (cell := cell_for_floor(floor)) != floor:
            line = f"No nvcc {floor[1]} is known to be installable, so {cell[0]}:{cell[1]} stands in for that floor."
            yield from style.wrap("", line)
    if coverage.proposal:
        lead = (
            "Add these cells to close the gaps: "
            if coverage.cells
            else "These cells build every entry and test every floor: "
        )
        yield from style.wrap("", lead + " ".join(f"{arch}:{release}" for arch, release in coverage.proposal))
    elif not coverage.unbuilt:
        yield style.paint("CI builds every entry and tests every floor.", "good")
