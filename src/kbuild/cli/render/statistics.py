"""Renders the result of `cache stats`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import Any

from kbuild.cache.stats import Counts
from kbuild.cli.render.style import duration, safe
from kbuild.nvcc.rungs import Rung
from kbuild.system import files

_SOURCES_SHOWN = 5


def _costliest(counts: Counts) -> list[tuple[str, float]]:
    ranked = sorted(counts.seconds_by_source.items(), key=lambda item: -item[1])
    return [(files.display_path(path), seconds) for path, seconds in ranked[:_SOURCES_SHOWN]]


def fields(counts: Counts) -> dict[str, Any]:
    return {
        "hits": {str(rung): counts.hits.get(rung, 0) for rung in Rung},
        "misses": counts.misses,
        "ptxas_spared": counts.ptxas_spared,
        "not_cached": dict(Counter(counts.not_cached).most_common()),
        "resumed": counts.resumed,
        "not_resumed": dict(Counter(counts.not_resumed).most_common()),
        "seconds_saved": round(counts.seconds_saved, 2),
        "costliest": [{"source": path, "seconds": round(seconds, 2)} for path, seconds in _costliest(counts)],
    }


def _row(count: int, label: str) -> str:
    return safe(f"{count:>8,}  {label}")


def text(counts: Counts) -> Iterator[str]:
    yield _row(sum(counts.hits.values()), "hits")
    for rung in (Rung.FILES, Rung.TOKENS, Rung.DEVICE_CODE):
        yield _row(counts.hits.get(rung, 0), f"  by {rung}")
    yield _row(counts.misses, "misses")
    if counts.ptxas_spared:
        yield _row(counts.ptxas_spared, "  in which only ptxas was spared")
    yield _row(sum(counts.not_cached.values()), "not cached")
    for reason, count in Counter(counts.not_cached).most_common():
        yield _row(count, f"  {reason}")
    if counts.resumed:
        yield _row(counts.resumed, "steps resumed after their headers")
    for reason, count in Counter(counts.not_resumed).most_common():
        yield _row(count, f"steps not resumed: {reason}")
    verb = "Saved" if counts.seconds_saved >= 0 else "Lost"
    yield f"\n{verb} {duration(abs(counts.seconds_saved))} of CPU time against plain nvcc, kbuild's own work included."
    if costliest := _costliest(counts):
        yield "The sources that took the most compiler time:"
        yield from (safe(f"{duration(seconds):>12}  {path}") for path, seconds in costliest)
