"""What has become of the compiles that used a cache."""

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
    hits: Mapping[str, int] = {}  # by rung
    misses: int = 0
    not_cached: Mapping[str, int] = {}  # by reason
    seconds_saved: float = 0.0

    def plus(self, other: Counts) -> Counts:
        return Counts(
            Counter(self.hits) + Counter(other.hits),
            self.misses + other.misses,
            Counter(self.not_cached) + Counter(other.not_cached),
            self.seconds_saved + other.seconds_saved,
        )


def read(cache: Path) -> Counts:
    return Counts(*Notes(cache, _FOLDER).recall("counts") or ())


def add(cache: Path, counts: Counts) -> None:
    with contextlib.suppress(OSError), folder_locked(str(make_cache_folder(cache, _FOLDER))):
        Notes(cache, _FOLDER).remember("counts", read(cache).plus(counts))


def zero(cache: Path) -> None:
    Notes(cache, _FOLDER).remember("counts", Counts())
