"""Keeps what `check` has worked out, for as long as the code and the tables that did so stay the same."""

from __future__ import annotations

import functools
import os
from typing import Any

from kbuild import checking
from kbuild.cuda import releases
from kbuild.system import files
from kbuild.system.checksummed import Notes
from kbuild.system.folders import cache_dir

_DECIDING_PACKAGES = ("checking", "cuda", "project", "system")


@functools.cache
def _version() -> str:
    """It moves between two commits that share a version number too."""
    home = os.path.dirname(os.path.dirname(checking.__file__))
    pending = [os.path.join(home, name) for name in _DECIDING_PACKAGES]
    listing = []
    for folder in pending:
        for item in os.scandir(folder):
            if item.is_file():
                listing.append((item.name, item.stat().st_size, item.stat().st_mtime_ns))
            elif item.name != "__pycache__":
                pending.append(item.path)
    return files.digest(repr(sorted(listing)).encode())


def _notes() -> Notes:
    return Notes(cache_dir(), "check", releases.encode)


def recall(kind: str, subject: str) -> Any:
    return _notes().recall(f"{kind} {subject}", _version())


def remember(kind: str, subject: str, value: Any) -> None:
    _notes().remember(f"{kind} {subject}", value, _version())
