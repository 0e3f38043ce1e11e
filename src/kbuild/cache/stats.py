"""Counts a cache's hits, its misses and the compiles that could not be cached."""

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


class Counts(NamedTuple):
    """Holds the statistics of a cache, or an amount to add to them."""

    hits: Mapping[str, int] = {}  # by rung
    misses: int = 0
    not_cached: Mapping[str, int] = {}  # by reason
    seconds_saved: float = 0.0

    def plus(self, added: Counts) -> Counts:
        return Counts(
            Counter(self.hits) + Counter(added.hits),
            self.misses + added.misses,
            Counter(self.not_cached) + Counter(added.not_cached),
            self.seconds_saved + added.seconds_saved,
        )


def read(cache: Path) -> Counts:
    fields = Notes(cache, _FOLDER).recall("counts")
    return Counts(*fields) if fields else Counts()


def add(cache: Path, counts: Counts) -> None:
    with contextlib.suppress(OSError), folder_locked(str(make_cache_folder(cache, _FOLDER))):
        Notes(cache, _FOLDER).remember("counts", read(cache).plus(counts))


def zero(cache: Path) -> None:
    """Resets the cache's statistics."""
    Notes(cache, _FOLDER).remember("counts", Counts())
