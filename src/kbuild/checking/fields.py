"""Turns a report into the fields that the JSON output and the Python API share."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from kbuild.checking.results import Report
from kbuild.checking.rules.diagnostic import Diagnostic
from kbuild.cuda.releases import ReleaseSet
from kbuild.project.manifest.model import COMMAND_LINE
from kbuild.system import files


@functools.cache
def _release_names(releases: ReleaseSet) -> list[str]:
    return list(map(str, releases))


def _manifest_name(path: str, display_path: Callable[[str], str]) -> str | None:
    """Returns the manifest's path as it is displayed, or None for sources that were named on the command line."""
    return None if path.endswith(COMMAND_LINE) else display_path(path)


def diagnostic_fields(
    diagnostic: Diagnostic, display_path: Callable[[str], str] = files.display_path
) -> dict[str, Any]:
    path, line, column, _ = diagnostic.location or (diagnostic.manifest, 1, 1, 0)
    return {
        "code": diagnostic.code,
        "severity": str(diagnostic.severity),
        "message": diagnostic.message,
        "manifest": _manifest_name(diagnostic.manifest, display_path),
        "entry": diagnostic.entry,
        "path": display_path(path),
        "line": line,
        "column": column,
        "fix": diagnostic.fix or None,
    }


def report_fields(report: Report) -> dict[str, Any]:
    display_path = functools.cache(files.display_path)
    entries = [
        {
            "manifest": _manifest_name(entry.manifest, display_path),
            "name": entry.name,
            "arch": entry.arch,
            "declared": entry.declared,
            "floor": next(iter(_release_names(entry.builds_on)), None),
            "builds_on": _release_names(entry.builds_on),
            "certain": entry.certain,
            "read": not entry.is_unread,
            "proved": _release_names(entry.proved),
        }
        for entry in report.entries
    ]
    diagnostics = [diagnostic_fields(diagnostic, display_path) for diagnostic in report.diagnostics]
    return {"entries": entries, "diagnostics": diagnostics}
