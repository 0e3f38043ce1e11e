"""Keeps cached findings valid after an edit of a shared header that does not change its live lines.

A header's live lines are all its lines but comments, blank lines and the `#if` branches that no unit enters.
"""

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

# If fewer sources include a header, analysing them again costs less than tracking its live lines.
_MIN_USERS = 3
# The mask of a file whose entered branches are not known. It has every bit set, so it survives any `|`.
_UNKNOWN_BRANCHES = -1


class HeaderTracker:
    """Tracks the live lines of the headers that one folder's sources include."""

    def __init__(self, stored: Mapping[str, Any], reader: Reader) -> None:
        self._reader = reader
        # For each file, a mask with a bit for each directive whose branch some unit enters.
        self._entered: dict[str, int] = {path: int(entered, 16) for path, (entered, _) in stored.items()}
        self._lines = {path: LiveLines(*lines) for path, (_, lines) in stored.items() if lines}
        self._lines_before_edit: dict[str, LiveLines] = {}

    @property
    def has_edits(self) -> bool:
        """Tells whether a header was edited and kept its live lines. Those may have other line numbers."""
        return bool(self._lines_before_edit)

    def _live_lines(self, path: str, entered: int) -> LiveLines | None:
        """Returns the file's live lines, or None if they cannot stand for its content."""
        file = self._reader.text_of(path)
        # A suppression is a comment that affects the findings, and live lines leave comments out.
        if not file or "kbuild:" in file.text:
            return None
        # A file that was saved during the run is not the text that was analysed.
        if files.digest(encoding.to_bytes(file.text)) != self._reader.digest(path):
            return None
        with contextlib.suppress(SourceError):
            return live_lines.of(file, entered)
        return None

    def has_same_live_lines(self, path: str) -> bool:
        """Tells whether a file that has changed still has the same live lines, and if so, notes where they are."""
        if (old_lines := self._lines.get(path)) and (file := self._reader.text_of(path)):
            with contextlib.suppress(SourceError):
                entered = live_lines.entered_by(file, old_lines.choices)
                new_lines = self._live_lines(path, entered)
                if new_lines and new_lines.digest == old_lines.digest:
                    self._lines_before_edit[path] = old_lines
                    self._lines[path] = new_lines
                    self._entered[path] = entered
        return path in self._lines_before_edit

    def relocate(self, location: Location) -> Location:
        """Maps a cached location to the line where the same code is after the edit."""
        if old_lines := self._lines_before_edit.get(location.path):
            return location._replace(line=old_lines.moved(location.line, self._lines[location.path]))
        return location

    def to_json(self, unchanged_paths: Container[str], new_findings: Mapping[Unit, Findings]) -> dict[str, Any]:
        """Returns the state to store. `unchanged_paths` are the files that earlier findings still depend on."""
        old_masks = {path: mask for path, mask in self._entered.items() if path in unchanged_paths}
        masks = dict(old_masks)
        users = defaultdict(set)
        for unit, findings in new_findings.items():
            for path in findings.dependencies:
                # If the analysis stopped early, it is not known which branches it would have entered.
                entered = _UNKNOWN_BRANCHES if findings.problem else findings.entered.get(path, 0)
                masks[path] = masks.get(path, 0) | entered
                users[path].add(unit.path)
        result = {}
        for path, mask in masks.items():
            lines = self._lines.get(path)
            is_worth_tracking = bool(lines) or len(users[path]) >= _MIN_USERS
            if mask < 0 or not is_worth_tracking:
                lines = None
            elif not lines or old_masks.get(path) != mask:
                lines = self._live_lines(path, mask)
            if mask or lines:
                result[path] = (f"{mask:x}", lines)
        return result
