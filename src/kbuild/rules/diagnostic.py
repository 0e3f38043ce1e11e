"""One finding, as every report format receives it."""

from __future__ import annotations

from typing import Any, NamedTuple

from kbuild.analysis.findings import Location
from kbuild.manifest.document import Document
from kbuild.manifest.spans import Pointer, Span


class Diagnostic(NamedTuple):
    code: str
    severity: str
    message: str
    manifest: str
    entry: str | None
    location: Location | None  # of the cause
    cause: str = ""  # entries with one code and one cause are shown together
    fix: str = ""
    declared_at: Location | None = None
    chain: tuple[str, ...] = ()
    needs: str = ""  # the min_cuda that fixes it

    @classmethod
    def from_json(cls, value: Any) -> Diagnostic:
        code, severity, message, manifest, entry, place, cause, fix, declared, chain, needs = value
        place, declared = place and Location(*place), declared and Location(*declared)
        return cls(code, severity, message, manifest, entry, place, cause, fix, declared, tuple(chain), needs)


def location_of(document: Document, where: Pointer | Span) -> Location:
    span = where if isinstance(where, Span) else document.span(where)
    return Location(document.path, *document.line_and_column(span.start), max(span.end - span.start, 1))
