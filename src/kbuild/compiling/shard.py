"""Implements `--shard I/N`, which splits the entries evenly and in the same way on every machine."""

from __future__ import annotations

import heapq
import os
from collections.abc import Sequence

from kbuild.project.manifest.model import Entry

# Starting a compiler and reading the toolkit's headers costs about as much as this many bytes of kernel.
_FIXED_COST = 50_000


def _cost(entry: Entry) -> int:
    paths = (entry.locate(source.path) for source in entry.sources)
    return _FIXED_COST + sum(os.path.getsize(path) for path in paths if os.path.isfile(path))


def select_shard(entries: Sequence[Entry], index: int, count: int) -> list[Entry]:
    """Returns the entries of shard `index`, which counts from 1.

    Each entry, starting with the largest, goes to the shard with the least work so far.
    """
    loads = [(0, shard) for shard in range(1, min(count, len(entries)) + 1)]
    chosen_positions = set()
    for negated_cost, position in sorted((-_cost(entry), position) for position, entry in enumerate(entries)):
        load, shard = heapq.heappop(loads)
        heapq.heappush(loads, (load - negated_cost, shard))
        if shard == index:
            chosen_positions.add(position)
    return [entry for position, entry in enumerate(entries) if position in chosen_positions]
