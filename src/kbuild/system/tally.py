"""Counts the bytes that this process has added to each cache folder.

`Store.trim` moves the count into the folder's tally, which is a file with a running total of the cache's size.
"""

from __future__ import annotations

import os
import threading
from collections import Counter
from pathlib import Path

from kbuild.system import files
from kbuild.system.folders import make_cache_folder

_added_bytes: Counter[Path] = Counter()
_lock = threading.Lock()


def write(cache: Path, path: str, content: bytes, *, sync: bool) -> None:
    """Writes a file into the cache. Every writer calls this, so that all files count toward the size limit."""
    make_cache_folder(cache, os.path.relpath(os.path.dirname(path), cache))
    old_state = files.state(path)
    old_size = old_state.size if old_state else 0
    files.write_atomically(path, content, sync=sync)
    add(cache, max(len(content) - old_size, 0))


def add(cache: Path, byte_count: int) -> None:
    with _lock:
        _added_bytes[cache] += byte_count


def take(cache: Path) -> int:
    """Returns the bytes that were added to the cache since the last call, and resets the count."""
    with _lock:
        return _added_bytes.pop(cache, 0)


def has_grown() -> bool:
    """Tells whether this process has added bytes to any cache that `take` has not yet reported."""
    return any(_added_bytes.values())
