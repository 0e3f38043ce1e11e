"""Defines the results of a check."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from kbuild.checking.entry_result import EntryResult
from kbuild.checking.libraries import Library
from kbuild.checking.rules.catalog import Severity
from kbuild.checking.rules.diagnostic import Diagnostic


class Report(NamedTuple):
    """Holds the results and the diagnostics of one run."""

    entries: list[EntryResult]
    diagnostics: list[Diagnostic]
    baselined: int = 0  # how many diagnostics the baseline hid
    libraries: Sequence[Library] = ()  # those whose entries were all selected

    @property
    def unread_count(self) -> int:
        """Counts the entries that the budget left unread."""
        return sum(entry.is_unread for entry in self.entries)

    def count(self, severity: Severity) -> int:
        return sum(diagnostic.severity is severity for diagnostic in self.diagnostics)

    def fails(self, strict: bool = False) -> bool:
        """Tells whether the run fails. Errors always fail it; under `strict`, so do warnings and unread entries."""
        if self.count(Severity.ERROR):
            return True
        return strict and bool(self.count(Severity.WARNING) or self.unread_count)
