"""Caches facts that are slow to get about large, rarely changing files, such as a compiler's version or digest."""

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
_LARGE_FILE_BYTES = 256 << 10


def remembered(topic: str, path: Path, compute: Callable[[], T], *context: str) -> T:
    """Returns `compute()`, or its last result if neither the file nor `context` has changed. Results must be JSON."""
    stamp = files.stamp(path)
    if stamp is None:
        return compute()
    notes = Notes(cache_dir(), "tools")
    subject = "\0".join([topic, str(path), *context])
    if (cached_value := notes.recall(subject, stamp)) is not None:
        return cast(T, cached_value)
    value = compute()
    if value is not None and files.stamp(path) == stamp:
        notes.remember(subject, value, stamp)
    return value


def digest_of(path: str | Path) -> str | None:
    """Returns a file's digest, or None if it cannot be read. A large file's digest is cached until it changes."""
    state = files.state(path)
    if state is None or state.size < _LARGE_FILE_BYTES:
        return files.digest_of(path)
    real_path = Path(os.path.realpath(path))
    return remembered("digest", real_path, lambda: files.digest_of(real_path))
