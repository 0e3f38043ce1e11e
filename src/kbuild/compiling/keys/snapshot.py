"""Tells whether a path led to the same file, or to none, for the whole of a compile.

What a compile looks at is known only afterwards. So the likely paths are noted beforehand, and any other is judged by
the times of the folders and links on the way to it.
"""

from __future__ import annotations

import contextlib
import os
import stat
import time
from collections.abc import Iterable

from kbuild.system import files

_MOST_LINKS = 40

# A folder's inode, or a link's with its time, or a file's; None where there is nothing.
Entry = tuple[int, int] | None


def _entry(path: str) -> Entry:
    try:
        status = os.lstat(path)
    except (OSError, ValueError):
        return None
    return status.st_ino, status.st_ctime_ns if stat.S_ISLNK(status.st_mode) else 0


class _Walker:
    """Follows paths as the kernel does, and keeps each directory entry that it passed."""

    def __init__(self) -> None:
        self.entries: dict[str, Entry] = {}
        self._ends: dict[str, str | None] = {os.sep: os.sep}

    def follow(self, path: str, depth: int = 0) -> str | None:
        """Returns the real path, or None if something on the way is missing."""
        if path not in self._ends:
            above, name = os.path.split(path)
            folder = self.follow(above, depth) if above != path else os.sep
            self._ends[path] = folder and self._enter(folder, name, depth)
        return self._ends[path]

    def _enter(self, folder: str, name: str, depth: int) -> str | None:
        path = os.path.normpath(os.path.join(folder, name))
        if name in ("", ".", ".."):
            return path
        entry = self.entries[path] = _entry(path)
        if entry is None or depth > _MOST_LINKS:
            return None
        with contextlib.suppress(OSError):
            return self.follow(os.path.join(folder, os.readlink(path)), depth + 1) if entry[1] else path
        return None


class Snapshot:
    """Take it before the compiler starts. All paths are absolute."""

    def __init__(self, folders: Iterable[str], paths: Iterable[str]) -> None:
        self.started = time.time_ns()
        before = _Walker()
        self._listings: dict[str, frozenset[str]] = {}
        for real in filter(None, map(before.follow, folders)):
            with contextlib.suppress(OSError):
                self._listings[real] = frozenset(os.listdir(real))
        for path in paths:
            before.follow(path)
        self._entries = before.entries

    def _was_written(self, folder: str) -> bool:
        state = files.state(folder)
        return state is None or state.is_young(self.started)

    def _has_changed(self, path: str, entry: Entry) -> bool:
        folder, name = os.path.split(path)
        if path in self._entries:
            return entry != self._entries[path]
        if folder in self._listings and (name in self._listings[folder]) != (entry is not None):
            return True
        if entry is None:
            return folder not in self._listings and self._was_written(folder)
        # Making, renaming or replacing an entry changes both its own time and its folder's.
        with contextlib.suppress(OSError):
            return self._was_written(folder) and files.is_young(os.lstat(path).st_ctime_ns, self.started)
        return True

    def changed(self, paths: Iterable[str]) -> str | None:
        """Returns a file, folder or link on the way to the paths that may have come, gone or been replaced since."""
        after = _Walker()
        for path in paths:
            after.follow(path)
        return next((path for path, entry in after.entries.items() if self._has_changed(path, entry)), None)
