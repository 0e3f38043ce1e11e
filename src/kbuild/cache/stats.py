"""Counts a cache's hits, its misses, the compiles that could not be cached, and where the time went."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from kbuild.system.checksummed import Notes
from kbuild.system.folders import make_cache_folder
from kbuild.system.locks import folder_locked

_FOLDER = "stats"
_SOURCES_KEPT = 200


class Counts(NamedTuple):
    """Holds the statistics of a cache, or an amount to add to them. The fields are stored in this order."""

    hits: Mapping[str, int] = {}  # by rung
    misses: int = 0
    not_cached: Mapping[str, int] = {}  # by reason
    seconds_saved: float = 0.0  # less the cache's own work, so it may be negative
    ptxas_spared: int = 0  # the misses in which cicc gave the same PTX as before
    seconds_by_source: Mapping[str, float] = {}  # spent in compiling, for the costliest sources
    resumed: int = 0  # the steps that started after their headers
    not_resumed: Mapping[str, int] = {}  # the steps that would have, by reason

    def plus(self, added: Counts) -> Counts:
        seconds_by_source = Counter(self.seconds_by_source) + Counter(added.seconds_by_source)
        return Counts(
            Counter(self.hits) + Counter(added.hits),
            self.misses + added.misses,
            Counter(self.not_cached) + Counter(added.not_cached),
            self.seconds_saved + added.seconds_saved,
            self.ptxas_spared + added.ptxas_spared,
            dict(seconds_by_source.most_common(_SOURCES_KEPT)),
            self.resumed + added.resumed,
            Counter(self.not_resumed) + Counter(added.not_resumed),
        )


def read(cache: Path) -> Counts:
    fields = Notes(cache, _FOLDER).recall("totals")
    return Counts(*fields) if fields else Counts()


def add(cache: Path, counts: Counts) -> None:
    with contextlib.suppress(OSError), folder_locked(str(make_cache_folder(cache, _FOLDER))):
        Notes(cache, _FOLDER).remember("totals", read(cache).plus(counts))


def zero(cache: Path) -> None:
    """Resets the cache's statistics."""
    Notes(cache, _FOLDER).remember("totals", Counts())
