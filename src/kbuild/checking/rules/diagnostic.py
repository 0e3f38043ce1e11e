"""Defines the diagnostic, which is what every report format receives."""

from __future__ import annotations

from typing import Any, NamedTuple

from kbuild.checking.analysis.findings import Cause
from kbuild.checking.rules.catalog import RULES, Severity
from kbuild.cuda.releases import Release
from kbuild.project.manifest.document import Document
from kbuild.project.manifest.spans import Pointer, Span
from kbuild.project.sources.location import Location


class Diagnostic(NamedTuple):
    """Describes one problem: its rule, its place, its cause and its fix."""

    code: str
    severity: Severity
    headline: str  # what is wrong with this entry; empty if the cause says it all
    manifest: str
    entry: str | None
    location: Location | None  # of the cause
    cause: str = ""  # entries with one code and one cause are shown together
    fix: str = ""
    declared_at: Location | None = None  # of the entry's min_cuda
    chain: tuple[str, ...] = ()  # the calls from a kernel to the function that holds the cause
    needs: Release | None = None  # the min_cuda that fixes it
    kind: Cause | None = None
    quotable: tuple[str, ...] = ()  # folders outside the project whose lines may be shown
    cause_ids: tuple[str, ...] = ()  # each of its causes, as a baseline lists it
    allows: Release | None = None  # the max_cuda that fixes it; the newest release stands for none

    @property
    def message(self) -> str:
        if self.headline and self.cause:
            return f"{self.headline}: {self.cause}"
        return self.headline or self.cause

    @classmethod
    def create(
        cls,
        code: str,
        headline: str,
        manifest: str,
        entry: str | None,
        location: Location | None,
        cause: str = "",
        fix: str = "",
    ) -> Diagnostic:
        """Makes a diagnostic with its rule's default severity."""
        return cls(code, RULES[code].severity, headline, manifest, entry, location, cause, fix)

    @classmethod
    def from_json(cls, value: Any) -> Diagnostic:
        code, severity, headline, manifest, entry, location, cause, fix, *details = value
        declared_at, chain, needs, kind, quotable, cause_ids, allows = details
        return cls(
            code,
            Severity(severity),
            headline,
            manifest,
            entry,
            Location(*location) if location else None,
            cause,
            fix,
            Location(*declared_at) if declared_at else None,
            tuple(chain),
            Release(*needs) if needs else None,
            Cause(kind) if kind else None,
            tuple(quotable),
            tuple(cause_ids),
            Release(*allows) if allows else None,
        )


def location_of(document: Document, where: Pointer | Span) -> Location:
    """Returns the line and column of a value in a manifest or a configuration file."""
    span = where if isinstance(where, Span) else document.span(where)
    return Location(document.path, *document.line_and_column(span.start), max(span.end - span.start, 1))
