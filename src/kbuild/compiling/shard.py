"""`--shard I/N`: the same even split on every machine."""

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


def take(entries: Sequence[Entry], index: int, count: int) -> list[Entry]:
    """`index` counts from 1. Each entry, the largest first, goes to the shard with the least work so far."""
    loads = [(0, shard) for shard in range(1, min(count, len(entries)) + 1)]
    mine = set()
    for negated, position in sorted((-_cost(entry), position) for position, entry in enumerate(entries)):
        load, shard = heapq.heappop(loads)
        heapq.heappush(loads, (load - negated, shard))
        if shard == index:
            mine.add(position)
    return [entry for position, entry in enumerate(entries) if position in mine]
