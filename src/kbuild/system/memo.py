"""Remembers slow facts about large, rarely changing files: a compiler's version or digest."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar, cast

from kbuild.system import files
from kbuild.system.checksummed import Notes
from kbuild.system.folders import cache_dir

T = TypeVar("T")
# Below this size, digesting a file costs about as much as reading a note of it.
_LARGE = 256 << 10


def remembered(topic: str, path: Path, compute: Callable[[], T], *context: str) -> T:
    """`compute()`, or its last result if neither `path` nor `context` has changed. Results are JSON."""
    stamp = files.stamp(path)
    if stamp is None:
        return compute()
    notes, subject = Notes(cache_dir(), "tools"), "\0".join([topic, str(path), *context])
    if (known := notes.recall(subject, stamp)) is not None:
        return cast(T, known)
    value = compute()
    if value is not None and files.stamp(path) == stamp:
        notes.remember(subject, value, stamp)
    return value


def digest_of(path: str | Path) -> str | None:
    """Digests a file, or recalls the digest of a large one that has not changed. None if it cannot be read."""
    state = files.state(path)
    if state is None or state.size < _LARGE:
        return files.digest_of(path)
    real = Path(os.path.realpath(path))
    return remembered("digest", real, lambda: files.digest_of(real))
