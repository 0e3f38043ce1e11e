"""Defines `kbuild.check`."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass

from kbuild.api import arguments
from kbuild.api.arguments import Selector
from kbuild.cache.store import keep_to_the_limit
from kbuild.checking import baseline, run
from kbuild.checking.fields import report_fields
from kbuild.project import config


@dataclass(frozen=True)
class CheckedEntry:
    """Says which CUDA releases one entry builds on."""

    manifest: str
    name: str
    arch: str
    declared: str
    floor: str | None
    builds_on: tuple[str, ...]
    certain: bool
    proved: tuple[str, ...] = ()
    read: bool = True


@dataclass(frozen=True)
class Diagnostic:
    """Describes one finding, with its place and its fix."""

    code: str
    severity: str
    message: str
    manifest: str
    entry: str | None
    path: str
    line: int
    column: int
    fix: str | None


@dataclass(frozen=True)
class CheckResult:
    """Holds the verdicts and the findings of `check`."""

    entries: tuple[CheckedEntry, ...]
    diagnostics: tuple[Diagnostic, ...]

    @property
    def ok(self) -> bool:
        return all(diagnostic.severity != "error" for diagnostic in self.diagnostics)


def check(*selectors: Selector, arch: str | Sequence[str] = ()) -> CheckResult:
    """Does what `kbuild check` does. Findings are results; `KbuildError` means that the job could not be done."""
    settings = config.load()
    report = run.check([os.fspath(selector) for selector in selectors], arguments.listed(arch), settings)
    keep_to_the_limit(settings.cache.get("max-size"))
    fields = report_fields(baseline.apply(report, settings.baseline) if settings.baseline else report)
    entries = (
        CheckedEntry(**{**entry, "builds_on": tuple(entry["builds_on"]), "proved": tuple(entry["proved"])})
        for entry in fields["entries"]
    )
    return CheckResult(tuple(entries), tuple(Diagnostic(**diagnostic) for diagnostic in fields["diagnostics"]))
