"""Counts what this process has added to each cache folder, until that is entered in the folder's own tally."""

from __future__ import annotations

import os
import threading
from collections import Counter
from pathlib import Path

from kbuild.system import files
from kbuild.system.folders import make_cache_folder

_added: Counter[Path] = Counter()
_guard = threading.Lock()


def write(cache: Path, path: str, content: bytes, *, sync: bool) -> None:
    """Writes a file into the cache. Every writer comes here, so that all of them count toward the limit."""
    make_cache_folder(cache, os.path.relpath(os.path.dirname(path), cache))
    before = files.state(path)
    files.write_atomically(path, content, sync=sync)
    with _guard:
        _added[cache] += max(len(content) - (before.size if before else 0), 0)


def take(cache: Path) -> int:
    """Returns the bytes that were added since this was last asked."""
    with _guard:
        return _added.pop(cache, 0)


def has_grown() -> bool:
    return any(_added.values())
