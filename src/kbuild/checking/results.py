"""Defines the results of a check."""

from __future__ import annotations

from typing import Any, NamedTuple

from kbuild.checking.rules.catalog import Severity
from kbuild.checking.rules.diagnostic import Diagnostic
from kbuild.cuda import releases
from kbuild.cuda.releases import NONE, Release, ReleaseSet
from kbuild.project.lock.freshness import Freshness


class EntryResult(NamedTuple):
    """Says which releases one entry builds on, and how sure that verdict is."""

    manifest: str
    name: str
    arch: str
    declared: str | None
    builds_on: ReleaseSet
    certain: bool
    declared_range: ReleaseSet
    freshness: Freshness = Freshness.NO_LOCK
    proved: ReleaseSet = NONE  # the releases whose verdict comes from a compiler
    is_floor_proved: bool = False
    is_unread: bool = False  # the budget ran out before all its sources were analysed

    @property
    def floor(self) -> Release | None:
        return self.builds_on.oldest if self.builds_on else None

    @classmethod
    def from_json(cls, manifest: str, value: Any) -> EntryResult:
        name, arch, declared, builds_on, certain, declared_range, freshness, proved, is_floor_proved, _ = value
        return cls(
            manifest,
            name,
            arch,
            declared,
            releases.decode(builds_on),
            certain,
            releases.decode(declared_range),
            Freshness(freshness),
            releases.decode(proved),
            is_floor_proved,
        )


class Report(NamedTuple):
    """Holds the results and the diagnostics of one run."""

    entries: list[EntryResult]
    diagnostics: list[Diagnostic]
    baselined: int = 0  # how many diagnostics the baseline hid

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
