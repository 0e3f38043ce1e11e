"""What a check yields."""

from __future__ import annotations

from typing import Any, NamedTuple

from kbuild.checking.rules.catalog import Severity
from kbuild.checking.rules.diagnostic import Diagnostic
from kbuild.cuda import releases
from kbuild.cuda.releases import NONE, Release, ReleaseSet
from kbuild.project.lock.freshness import Freshness


class EntryResult(NamedTuple):
    manifest: str
    name: str
    arch: str
    declared: str | None
    builds_on: ReleaseSet
    certain: bool
    declared_range: ReleaseSet
    freshness: Freshness = Freshness.NO_LOCK
    proved: ReleaseSet = NONE  # where the verdict is a compiler's
    is_floor_proved: bool = False
    is_left: bool = False  # unread, as the budget ran out

    @property
    def floor(self) -> Release | None:
        return self.builds_on.oldest if self.builds_on else None

    @classmethod
    def from_json(cls, manifest: str, value: Any) -> EntryResult:
        name, arch, declared, builds_on, certain, in_range, freshness, proved, is_floor_proved, _ = value
        builds_on, in_range, proved = map(releases.decode, (builds_on, in_range, proved))
        return cls(
            manifest, name, arch, declared, builds_on, certain, in_range, Freshness(freshness), proved, is_floor_proved
        )


class Report(NamedTuple):
    entries: list[EntryResult]
    diagnostics: list[Diagnostic]
    baselined: int = 0

    @property
    def left(self) -> int:
        return sum(entry.is_left for entry in self.entries)

    def count(self, severity: Severity) -> int:
        return sum(diagnostic.severity is severity for diagnostic in self.diagnostics)

    def fails(self, strict: bool = False) -> bool:
        return bool(self.count(Severity.ERROR) or (strict and (self.count(Severity.WARNING) or self.left)))
