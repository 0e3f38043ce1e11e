"""Finds every file that a source could include under any flags, without evaluating a single condition.

Finding too many files is harmless to its callers, which is what makes it both simple and safe.
"""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from kbuild.project.sources.reader import Reader
from kbuild.system import encoding
from kbuild.system.files import joined

_INCLUDE = re.compile(
    r'include(?:_next)?\b[ \t(]*(?:/\*.{0,999}?\*/|\\\r?\n|[ \t])*(?:"([^"\n]*)"|<([^<>\n]*)>|[A-Za-z_])', re.ASCII
)


class Scan(NamedTuple):
    """Holds the `#include` and `__has_include` names of one file."""

    includes: list[tuple[str, bool]]  # each name, and whether it is in quotes
    computed: bool  # some `#include` names a macro


class Closure(NamedTuple):
    """Holds the files that some sources could include, directly or indirectly, with the sources first."""

    files: tuple[str, ...]
    outside: tuple[str, ...]  # the names that no folder has
    computed: bool  # some `#include` names a macro, or a source is missing
    tried: frozenset[str] = frozenset()  # every path that was looked at


def scan_text(text: str) -> Scan:
    """Finds the names that the text could include."""
    includes = []
    computed = False
    for match in _INCLUDE.finditer(text):
        before = text[max(match.start() - 40, 0) : match.start()]
        if not before.rstrip(" \t").endswith(("#", "__has_")):
            continue
        if match.lastindex:
            includes.append((encoding.to_path(match[match.lastindex]), match.lastindex == 1))
        else:
            computed = True
    return Scan(includes, computed)


class Scanner:
    """Follows includes, and caches each file's scan and each search."""

    def __init__(self, reader: Reader | None = None) -> None:
        self.reader = reader or Reader()
        self._scans: dict[str, Scan | None] = {}
        self._searches: dict[tuple[str, tuple[str, ...]], tuple[list[str], dict[str, Scan]]] = {}
        self._closures: dict[tuple[tuple[str, ...], tuple[str, ...]], Closure] = {}

    def _scan(self, path: str) -> Scan | None:
        if path not in self._scans:
            if self.reader.digest(path):
                source = self.reader.text_of(path)
                self._scans[path] = scan_text(source.text if source else "")
            else:
                self._scans[path] = None
        return self._scans[path]

    def _scan_existing(self, paths: Sequence[str]) -> dict[str, Scan]:
        """Returns the scan of each of the paths that is a readable file."""
        return {path: scan for path in paths if (scan := self._scan(path))}

    def _search(self, name: str, folders: tuple[str, ...]) -> tuple[list[str], dict[str, Scan]]:
        """Returns the name's path in each folder, and the scans of those that exist."""
        if (name, folders) not in self._searches:
            places = [joined(folder, name) for folder in folders]
            self._searches[name, folders] = (places, self._scan_existing(places))
        return self._searches[name, folders]

    def includes_of(self, path: str) -> list[tuple[str, bool]]:
        """Returns each name that the file includes, and whether it is in quotes."""
        return scan.includes if (scan := self._scan(path)) else []

    def has_computed_include(self, path: str) -> bool:
        scan = self._scan(path)
        return scan is not None and scan.computed

    def closure(self, sources: Sequence[str], include_dirs: Sequence[str]) -> Closure:
        """Returns the files that the sources could include. It follows every match of a name, not just the first."""
        key = (tuple(sources), tuple(include_dirs))
        if key not in self._closures:
            self._closures[key] = self._follow_includes(*key)
        return self._closures[key]

    def _follow_includes(self, sources: tuple[str, ...], include_dirs: tuple[str, ...]) -> Closure:
        scans = self._scan_existing(sources)
        outside: dict[str, None] = {}
        pending = list(scans)
        tried = set(sources)
        for path in pending:
            quoted_dirs = (os.path.dirname(path), *include_dirs)
            for name, is_quoted in scans[path].includes:
                places, matches = self._search(name, quoted_dirs if is_quoted else include_dirs)
                tried.update(places)
                pending += [place for place in matches if place not in scans]
                scans.update(matches)
                if not matches:
                    outside[name] = None
        lacks_a_source = not scans.keys() >= set(sources)
        computed = lacks_a_source or any(scan.computed for scan in scans.values())
        return Closure(tuple(scans), tuple(outside), computed, frozenset(tried))
