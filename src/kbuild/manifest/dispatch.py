"""Which of a program's entries a GPU and a toolkit would use. `select` and the JIT both ask here."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from kbuild.cuda import gpus, releases, targets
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


def lacks_target(entry: Entry, release: Release) -> bool:
    is_measured = releases.known()[0] <= release <= releases.known()[-1]
    return is_measured and targets.is_known(entry.arch) and release not in targets.available(entry.arch)


def _obstacle(entry: Entry, gpu: int, release: Release | None) -> str:
    reason = gpus.obstacle(entry.arch, gpu, release)
    if reason or release is None:
        return reason
    if reason := out_of_range(entry, release):
        return reason
    # One chip can have two targets, of which each release has one.
    return f"CUDA {release} has no target {entry.arch}" if lacks_target(entry, release) else ""


def decide(
    entries: Sequence[Entry], gpu: int, release: Release | None, objection: Callable[[Entry], str] = lambda _: ""
) -> list[Decision]:
    reasons = [_obstacle(entry, gpu, release) or objection(entry) for entry in entries]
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
