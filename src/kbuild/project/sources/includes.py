"""Every file that a source could include under any flags, found without evaluating a single condition.

Too many is harmless to its users, which is what makes it both simple and safe.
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
    includes: list[tuple[str, bool]]  # each name, and whether it is in quotes
    computed: bool


class Closure(NamedTuple):
    files: tuple[str, ...]
    outside: tuple[str, ...]  # the names that no folder has
    computed: bool  # does some `#include` name a macro, or is the source itself missing?
    tried: frozenset[str] = frozenset()  # every path that was looked at


def scan_text(text: str) -> Scan:
    """Finds the names that the text could include."""
    includes, computed = [], False
    for match in _INCLUDE.finditer(text):
        if not text[max(match.start() - 40, 0) : match.start()].rstrip(" \t").endswith(("#", "__has_")):
            continue
        if match.lastindex:
            includes.append((encoding.to_path(match[match.lastindex]), match.lastindex == 1))
        else:
            computed = True
    return Scan(includes, computed)


class Scanner:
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

    def _search(self, name: str, folders: tuple[str, ...]) -> tuple[list[str], dict[str, Scan]]:
        """The paths to look at, and the files among them."""
        if (name, folders) not in self._searches:
            places = [joined(folder, name) for folder in folders]
            self._searches[name, folders] = (places, {place: scan for place in places if (scan := self._scan(place))})
        return self._searches[name, folders]

    def includes_of(self, path: str) -> list[tuple[str, bool]]:
        """Each name that the file includes, and whether it is in quotes."""
        return scan.includes if (scan := self._scan(path)) else []

    def has_computed_include(self, path: str) -> bool:
        scan = self._scan(path)
        return scan is not None and scan.computed

    def closure(self, sources: Sequence[str], include_dirs: Sequence[str]) -> Closure:
        key = (tuple(sources), tuple(include_dirs))
        if key not in self._closures:
            found = {path: scan for path in sources if (scan := self._scan(path))}
            outside: dict[str, None] = {}
            pending, tried = list(found), set(sources)
            for path in pending:
                beside = (os.path.dirname(path), *include_dirs)
                for name, quoted in found[path].includes:
                    places, scans = self._search(name, beside if quoted else key[1])
                    tried.update(places)
                    pending += [place for place in scans if place not in found]
                    found.update(scans)
                    if not scans:
                        outside[name] = None
            computed = any(scan.computed for scan in found.values()) or not found.keys() >= set(sources)
            self._closures[key] = Closure(tuple(found), tuple(outside), computed, frozenset(tried))
        return self._closures[key]
