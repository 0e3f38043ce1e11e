"""Expands the globs in a manifest's list of sources."""

from __future__ import annotations

import fnmatch
import os
from collections.abc import Iterator, Sequence

from kbuild.system import files


def is_glob(pattern: str) -> bool:
    return any(character in pattern for character in "*?[")


class Globber:
    """Expands globs, and records the folders that it lists, since a new file there changes the manifest's entries."""

    def __init__(self, root: str) -> None:
        self._root = root
        self.searched: dict[str, list[tuple[str, bool]]] = {}

    def _listing(self, prefix: str) -> list[tuple[str, bool]]:
        """Returns the name of each child that is not hidden, and whether it is a folder."""
        folder = files.joined(self._root, prefix)
        if folder not in self.searched:
            children = files.listing(folder)
            self.searched[folder] = [(name, is_folder) for name, is_folder in children if not name.startswith(".")]
        return self.searched[folder]

    def _matches(self, prefix: str, parts: Sequence[str]) -> Iterator[str]:
        """Yields the files that match the pattern's remaining `parts` in the subfolder `prefix`."""
        first, *rest = parts
        if first == "**":
            yield from self._matches(prefix, rest or ["*"])
            for name, is_folder in self._listing(prefix):
                if is_folder:
                    yield from self._matches(f"{prefix}{name}/", parts)
        elif rest and not is_glob(first):
            yield from self._matches(f"{prefix}{first}/", rest)
        else:
            for name in fnmatch.filter((name for name, _ in self._listing(prefix)), first):
                if rest:
                    yield from self._matches(f"{prefix}{name}/", rest)
                elif os.path.isfile(files.joined(self._root, prefix + name)):
                    yield prefix + name

    def expand(self, pattern: str) -> list[str]:
        """Returns the files that match the pattern, sorted.

        The pattern itself is returned if a file has that very name. So is a pattern that matches nothing or has more
        than two `**`, which is later reported as a missing source.
        """
        if not is_glob(pattern) or os.path.lexists(files.joined(self._root, pattern)):
            return [pattern]
        parts: list[str] = []
        for part in pattern.split("/"):
            # Several `**` in a row mean what one does, and would cost exponentially more.
            if part != "**" or parts[-1:] != ["**"]:
                parts.append(part)
        if parts.count("**") > 2:
            return [pattern]
        return sorted(set(self._matches("", parts))) or [pattern]
