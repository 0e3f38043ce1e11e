"""Globs in a list of sources."""

from __future__ import annotations

import fnmatch
import os
from collections.abc import Iterator, Sequence

from kbuild.system import files


def is_glob(pattern: str) -> bool:
    return any(character in pattern for character in "*?[")


class Globber:
    """It notes the folders that it looks in, since a new file there changes what a manifest means."""

    def __init__(self, root: str) -> None:
        self._root = root
        self.searched: dict[str, list[tuple[str, bool]]] = {}

    def _listing(self, inner: str) -> list[tuple[str, bool]]:
        folder = files.joined(self._root, inner)
        if folder not in self.searched:
            self.searched[folder] = [child for child in files.listing(folder) if not child[0].startswith(".")]
        return self.searched[folder]

    def _matches(self, inner: str, parts: Sequence[str]) -> Iterator[str]:
        first, *rest = parts
        if first == "**":
            yield from self._matches(inner, rest or ["*"])
            for name, is_folder in self._listing(inner):
                if is_folder:
                    yield from self._matches(f"{inner}{name}/", parts)
        elif rest and not is_glob(first):
            yield from self._matches(f"{inner}{first}/", rest)
        else:
            for name in fnmatch.filter((name for name, _ in self._listing(inner)), first):
                if rest:
                    yield from self._matches(f"{inner}{name}/", rest)
                elif os.path.isfile(files.joined(self._root, inner + name)):
                    yield inner + name

    def expand(self, pattern: str) -> list[str]:
        """A pattern that matches nothing stays, as a source that is missing; so does a file of that very name."""
        if not is_glob(pattern) or os.path.lexists(files.joined(self._root, pattern)):
            return [pattern]
        parts = pattern.split("/")
        # Several `**` in a row mean what one does, and would cost exponentially more.
        parts = [part for before, part in zip(["", *parts], parts, strict=False) if not before == part == "**"]
        return sorted(set(self._matches("", parts))) or [pattern] if parts.count("**") <= 2 else [pattern]
