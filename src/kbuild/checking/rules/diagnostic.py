"""One finding, as every report format receives it."""

from __future__ import annotations

from typing import Any, NamedTuple

from kbuild.checking.analysis.findings import Cause
from kbuild.checking.rules.catalog import RULES, Severity
from kbuild.cuda.releases import Release
from kbuild.project.manifest.document import Document
from kbuild.project.manifest.spans import Pointer, Span
from kbuild.project.sources.location import Location


class Diagnostic(NamedTuple):
    code: str
    severity: Severity
    headline: str  # what is wrong with this entry; empty if the cause says it all
    manifest: str
    entry: str | None
    location: Location | None  # of the cause
    cause: str = ""  # entries with one code and one cause are shown together
    fix: str = ""
    declared_at: Location | None = None
    chain: tuple[str, ...] = ()
    needs: Release | None = None  # the min_cuda that fixes it
    kind: Cause | None = None
    quotable: tuple[str, ...] = ()  # folders outside the project whose lines may be shown
    marks: tuple[str, ...] = ()  # each of its causes, as a baseline lists it

    @property
    def message(self) -> str:
        return f"{self.headline}: {self.cause}" if self.headline and self.cause else self.headline or self.cause

    @classmethod
    def of(
        cls,
        code: str,
        headline: str,
        manifest: str,
        entry: str | None,
        location: Location | None,
        cause: str = "",
        fix: str = "",
    ) -> Diagnostic:
        """Makes a diagnostic with its rule's own severity."""
        return cls(code, RULES[code].severity, headline, manifest, entry, location, cause, fix)

    @classmethod
    def from_json(cls, value: Any) -> Diagnostic:
        code, severity, headline, manifest, entry, place, cause, fix, *details = value
        declared, chain, needs, kind, quotable, marks = details
        place, declared = place and Location(*place), declared and Location(*declared)
        found = cls(code, Severity(severity), headline, manifest, entry, place, cause, fix, declared, tuple(chain))
        return found._replace(
            needs=needs and Release(*needs), kind=kind and Cause(kind), quotable=tuple(quotable), marks=tuple(marks)
        )


def location_of(document: Document, where: Pointer | Span) -> Location:
    span = where if isinstance(where, Span) else document.span(where)
    return Location(document.path, *document.line_and_column(span.start), max(span.end - span.start, 1))
