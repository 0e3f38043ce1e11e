"""What a check yields."""

from __future__ import annotations

from typing import Any, NamedTuple

from kbuild.cuda import releases
from kbuild.cuda.releases import Release, ReleaseSet
from kbuild.rules.catalog import Severity
from kbuild.rules.diagnostic import Diagnostic


class EntryResult(NamedTuple):
    manifest: str
    name: str
    arch: str
    declared: str | None
    builds_on: ReleaseSet
    certain: bool
    declared_range: ReleaseSet

    @property
    def floor(self) -> Release | None:
        return self.builds_on.oldest if self.builds_on else None

    @classmethod
    def from_json(cls, manifest: str, value: Any) -> EntryResult:
        name, arch, declared, builds_on, certain, declared_range = value
        return cls(manifest, name, arch, declared, releases.decode(builds_on), certain, releases.decode(declared_range))


class Report(NamedTuple):
    entries: list[EntryResult]
    diagnostics: list[Diagnostic]
    baselined: int = 0

    def count(self, severity: Severity) -> int:
        return sum(diagnostic.severity is severity for diagnostic in self.diagnostics)

    def fails(self, strict: bool = False) -> bool:
        return bool(self.count(Severity.ERROR) or (strict and self.count(Severity.WARNING)))
