"""Lets remembered findings outlive an edit of a shared header that leaves its live lines as they were."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Container, Mapping
from typing import Any

from kbuild.checking.analysis.findings import Findings
from kbuild.checking.reading.units import Unit
from kbuild.errors import SourceError
from kbuild.project.sources import live_lines
from kbuild.project.sources.live_lines import LiveLines
from kbuild.project.sources.location import Location
from kbuild.project.sources.reader import Reader
from kbuild.system import encoding, files

# Reading fewer sources again costs less than it would to keep track.
_FEWEST_USERS = 3


class Headers:
    def __init__(self, stored: Mapping[str, Any], reader: Reader) -> None:
        self._reader = reader
        self._entered: dict[str, int] = {path: int(entered, 16) for path, (entered, _) in stored.items()}
        self._lines = {path: LiveLines(*lines) for path, (_, lines) in stored.items() if lines}
        self._before: dict[str, LiveLines] = {}

    @property
    def have_moved(self) -> bool:
        return bool(self._before)

    def _lines_of(self, path: str, entered: int) -> LiveLines | None:
        file = self._reader.text_of(path)
        # A suppression is a comment that counts, and a file that was saved meanwhile is not what was analysed.
        if (
            file
            and "kbuild:" not in file.text
            and files.digest(encoding.to_bytes(file.text)) == self._reader.digest(path)
        ):
            with contextlib.suppress(SourceError):
                return live_lines.of(file, entered)
        return None

    def reads_as_before(self, path: str) -> bool:
        """Tells whether a file that has changed still has the same live lines."""
        if (before := self._lines.get(path)) and (file := self._reader.text_of(path)):
            with contextlib.suppress(SourceError):
                now = self._lines_of(path, entered := live_lines.entered_by(file, before.choices))
                if now and now.digest == before.digest:
                    self._before[path], self._lines[path], self._entered[path] = before, now, entered
        return path in self._before

    def place(self, location: Location) -> Location:
        if before := self._before.get(location.path):
            return location._replace(line=before.moved(location.line, self._lines[location.path]))
        return location

    def to_store(self, unchanged: Container[str], fresh: Mapping[Unit, Findings]) -> dict[str, Any]:
        """`unchanged` are the files on which earlier findings still rest."""
        kept = {path: branches for path, branches in self._entered.items() if path in unchanged}
        entered, users = dict(kept), defaultdict(set)
        for unit, findings in fresh.items():
            # Where the analysis stopped, it is not known what it would have read.
            for path in findings.dependencies:
                entered[path] = entered.get(path, 0) | (-1 if findings.problem else findings.entered.get(path, 0))
                users[path].add(unit.path)
        result = {}
        for path, branches in entered.items():
            lines = self._lines.get(path)
            if branches < 0 or (not lines and len(users[path]) < _FEWEST_USERS):
                lines = None
            elif not lines or kept.get(path) != branches:
                lines = self._lines_of(path, branches)
            if branches or lines:
                result[path] = (f"{branches:x}", lines)
        return result
