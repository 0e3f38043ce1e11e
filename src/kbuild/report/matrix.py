"""The result of `matrix`."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from kbuild import files
from kbuild.adopt.coverage import Coverage, usable
from kbuild.checker.results import EntryResult
from kbuild.config import Cell
from kbuild.cuda import releases, targets
from kbuild.report.style import Style, plural


def _cell(cell: Cell) -> dict[str, str]:
    return {"arch": cell[0], "cuda": str(cell[1])}


def _named(entries: Sequence[EntryResult]) -> list[dict[str, str]]:
    return [{"manifest": files.shown(entry.manifest), "name": entry.name, "arch": entry.arch} for entry in entries]


def fields(coverage: Coverage) -> dict[str, Any]:
    return {
        "cells": [
            {**_cell((arch, release)), "entries": counts[release], "in_ci": (arch, release) in coverage.cells}
            for arch, counts in coverage.counts.items()
            for release in releases.members(targets.available(arch))
        ],
        "unbuilt": _named(coverage.unbuilt),
        "untested_floors": [
            {**_cell(cell), "entries": _named(found)} for cell, found in coverage.untested_floors.items()
        ],
        "proposal": list(map(_cell, coverage.proposal)),
    }


def github(coverage: Coverage) -> str:
    return json.dumps({"include": list(map(_cell, coverage.proposal))})


def _some(entries: Sequence[EntryResult], everything: bool) -> str:
    shown = entries if everything or len(entries) <= 3 else entries[:2]
    return ", ".join(entry.name for entry in shown) + f" and {len(entries) - 2:,} others" * (len(shown) < len(entries))


def _grid(coverage: Coverage, style: Style) -> Iterator[str]:
    columns = [
        r
        for r in releases.known()
        if any(counts[r] for counts in coverage.counts.values()) or any(r == c[1] for c in coverage.cells)
    ]
    per_band = max(((style.width or 200) - 8) // 8, 1)
    for start in range(0, len(columns), per_band):
        band = columns[start : start + per_band]
        rows = [["", *(f"{release} " for release in band)]]
        for arch, counts in coverage.counts.items():
            numbers = [str(counts[r]) if targets.available(arch) & releases.only(r) else "-" for r in band]
            rows.append(
                [
                    arch,
                    *(f"[{n}]" if (arch, r) in coverage.cells else f"{n} " for n, r in zip(numbers, band, strict=True)),
                ]
            )
        yield from (*style.table(rows, frozenset(range(1, len(band) + 1))), "")


def text(coverage: Coverage, style: Style, verbose: bool) -> Iterator[str]:
    yield from _grid(coverage, style)
    yield from style.wrap(
        "",
        "Entries that build in each cell; - is a release without the target"
        + "; [n] is a cell that CI runs" * bool(coverage.cells)
        + ".",
    )
    groups = defaultdict(list)
    for entry in coverage.unbuilt if coverage.cells else ():
        groups[entry.arch, releases.describe(usable(entry))].append(entry)
    for (arch, where), entries in groups.items():
        yield from style.wrap(
            "never built: ",
            f"{plural(len(entries), 'entry', 'entries')} for {arch}, building on {where}: {_some(entries, verbose)}",
            "warning",
        )
    for (arch, release), entries in coverage.untested_floors.items() if coverage.cells else ():
        yield from style.wrap(
            "untested floor: ",
            f"{arch} on CUDA {release}, for {plural(len(entries), 'entry', 'entries')}: {_some(entries, verbose)}",
            "warning",
        )
    if coverage.proposal:
        lead = (
            "Add these cells to close the gaps: "
            if coverage.cells
            else "These cells build every entry and test every floor: "
        )
        yield from style.wrap("", lead + " ".join(f"{arch}:{release}" for arch, release in coverage.proposal))
    elif not coverage.unbuilt:
        yield style.paint("CI builds every entry and tests every floor.", "good")
