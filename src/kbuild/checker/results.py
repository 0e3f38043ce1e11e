"""What a check yields."""

from __future__ import annotations

from typing import NamedTuple

from kbuild.cuda import releases
from kbuild.cuda.releases import Release, ReleaseSet
from kbuild.rules.diagnostic import Diagnostic


class EntryResult(NamedTuple):
    manifest: str
    name: str
    arch: str
    declared: str | None
    builds_on: ReleaseSet
    certain: bool
    ceiling: str | None = None

    @property
    def floor(self) -> Release | None:
        return next(iter(releases.members(self.builds_on)), None)

    @property
    def declared_range(self) -> ReleaseSet:
        low = releases.parse(self.declared or "") or releases.known()[0]
        return releases.between(low, releases.parse(self.ceiling or ""))


class Report(NamedTuple):
    entries: list[EntryResult]
    diagnostics: list[Diagnostic]
    baselined: int = 0

    def count(self, severity: str) -> int:
        return sum(diagnostic.severity == severity for diagnostic in self.diagnostics)

    def fails(self, strict: bool = False) -> bool:
        return bool(self.count("error") or (strict and self.count("warning")))
