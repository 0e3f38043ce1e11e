"""Which of a program's entries a GPU and a toolkit would use. `select` and the JIT both ask here."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from kbuild.cuda import gpus
from kbuild.cuda.releases import Release
from kbuild.manifest.model import Entry


class Decision(NamedTuple):
    entry: Entry
    reason: str  # why it would not be used; empty if it would


def out_of_range(entry: Entry, release: Release) -> str:
    """Why this toolkit is not for this entry; empty if it is."""
    if entry.floor and release < entry.floor:
        return f"needs CUDA {entry.floor}; the toolkit is {release}"
    if entry.ceiling and release > entry.ceiling:
        return f"builds up to CUDA {entry.ceiling}; the toolkit is {release}"
    return ""


def decide(
    entries: Sequence[Entry], gpu: int, release: Release | None, objection: Callable[[Entry], str] = lambda _: ""
) -> list[Decision]:
    reasons = [
        gpus.obstacle(entry.arch, gpu) or (release and out_of_range(entry, release)) or objection(entry)
        for entry in entries
    ]
    usable = sorted(
        (e for e, reason in zip(entries, reasons, strict=True) if not reason), key=lambda e: gpus.preference(e.arch)
    )
    best = {(entry.manifest, entry.program): entry for entry in usable}
    return [
        Decision(
            entry,
            reason
            or (
                ""
                if (winner := best[entry.manifest, entry.program]) is entry
                else f"the entry for {winner.arch} fits the chip better"
            ),
        )
        for entry, reason in zip(entries, reasons, strict=True)
    ]
