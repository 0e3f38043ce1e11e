"""Stores the results of `check` on disk. They stay valid until kbuild's code or tables change."""

from __future__ import annotations

import functools
import os
from typing import Any

from kbuild import checking
from kbuild.cuda import releases
from kbuild.system import files
from kbuild.system.checksummed import Notes
from kbuild.system.folders import cache_dir

_PACKAGES_THAT_AFFECT_RESULTS = ("checking", "cuda", "project", "system")


@functools.cache
def _code_version() -> str:
    """Returns a digest of the names, sizes and times of kbuild's own files.

    The version number would not do, because two commits can share one.
    """
    package_root = os.path.dirname(os.path.dirname(checking.__file__))
    pending = [os.path.join(package_root, name) for name in _PACKAGES_THAT_AFFECT_RESULTS]
    listing = []
    while pending:
        for item in os.scandir(pending.pop()):
            if item.is_file():
                listing.append((item.name, item.stat().st_size, item.stat().st_mtime_ns))
            elif item.name != "__pycache__":
                pending.append(item.path)
    return files.digest(repr(sorted(listing)).encode())


def _notes() -> Notes:
    return Notes(cache_dir(), "check", releases.encode)


def recall(kind: str, subject: str) -> Any:
    """Returns the value that this version of the code stored, or None."""
    return _notes().recall(f"{kind} {subject}", _code_version())


def remember(kind: str, subject: str, value: Any) -> None:
    """Stores a value as JSON. `subject` is the path of the folder or the manifest that the value describes."""
    _notes().remember(f"{kind} {subject}", value, _code_version())
