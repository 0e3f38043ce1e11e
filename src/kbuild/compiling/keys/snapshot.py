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

_MAX_LINK_DEPTH = 40

# A directory entry's inode, and its ctime if it is a symbolic link or else 0. None if the entry does not exist.
_EntryState = tuple[int, int] | None


def _entry_state(path: str) -> _EntryState:
    try:
        status = os.lstat(path)
    except (OSError, ValueError):
        return None
    link_time = status.st_ctime_ns if stat.S_ISLNK(status.st_mode) else 0
    return status.st_ino, link_time


class _Walker:
    """Follows paths as the kernel does, and keeps each directory entry that it passed."""

    def __init__(self) -> None:
        self.entries: dict[str, _EntryState] = {}
        self._real_paths: dict[str, str | None] = {os.sep: os.sep}

    def follow(self, path: str, depth: int = 0) -> str | None:
        """Returns the real path, or None if something on the way is missing. `depth` counts the links followed."""
        if path not in self._real_paths:
            parent, name = os.path.split(path)
            folder = self.follow(parent, depth) if parent != path else os.sep
            self._real_paths[path] = self._enter(folder, name, depth) if folder else None
        return self._real_paths[path]

    def _enter(self, folder: str, name: str, depth: int) -> str | None:
        """Records the entry `name` of a real folder, and returns its real path."""
        path = os.path.normpath(os.path.join(folder, name))
        if name in ("", ".", ".."):
            return path
        entry = self.entries[path] = _entry_state(path)
        if entry is None or depth > _MAX_LINK_DEPTH:
            return None
        _, link_time = entry
        if not link_time:
            return path
        with contextlib.suppress(OSError):
            return self.follow(os.path.join(folder, os.readlink(path)), depth + 1)
        return None


class Snapshot:
    """Records the listings of folders and the entries on the way to paths, all of them absolute.

    Take the snapshot before the compiler starts.
    """

    def __init__(self, folders: Iterable[str], paths: Iterable[str]) -> None:
        self.started = time.time_ns()
        walker = _Walker()
        self._listings: dict[str, frozenset[str]] = {}
        for real_folder in filter(None, map(walker.follow, folders)):
            with contextlib.suppress(OSError):
                self._listings[real_folder] = frozenset(os.listdir(real_folder))
        for path in paths:
            walker.follow(path)
        self._entries = walker.entries

    def _was_written(self, folder: str) -> bool:
        """Tells whether the folder is gone, or may have been modified since the snapshot."""
        state = files.state(folder)
        return state is None or state.is_young(self.started)

    def _has_changed(self, path: str, entry: _EntryState) -> bool:
        folder, name = os.path.split(path)
        if path in self._entries:
            return entry != self._entries[path]
        exists = entry is not None
        if folder in self._listings:
            existed = name in self._listings[folder]
            if existed != exists:
                return True
        if not exists:
            return folder not in self._listings and self._was_written(folder)
        # Making, renaming or replacing an entry changes both its own time and its folder's.
        with contextlib.suppress(OSError):
            return self._was_written(folder) and files.is_young(os.lstat(path).st_ctime_ns, self.started)
        return True

    def changed_path(self, paths: Iterable[str]) -> str | None:
        """Returns a file, folder or link on the way to the paths that may have come, gone or been replaced since."""
        walker = _Walker()
        for path in paths:
            walker.follow(path)
        return next((path for path, entry in walker.entries.items() if self._has_changed(path, entry)), None)
