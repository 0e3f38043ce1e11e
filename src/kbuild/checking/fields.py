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
def release_names(where: ReleaseSet) -> list[str]:
    return list(map(str, where))


def manifest_name(path: str, shown: Callable[[str], str] = files.shown) -> str | None:
    return None if path.endswith(COMMAND_LINE) else shown(path)


def diagnostic_fields(diagnostic: Diagnostic, shown: Callable[[str], str] = files.shown) -> dict[str, Any]:
    path, line, column, _ = diagnostic.location or (diagnostic.manifest, 1, 1, 0)
    return {
        "code": diagnostic.code,
        "severity": str(diagnostic.severity),
        "message": diagnostic.message,
        "manifest": manifest_name(diagnostic.manifest, shown),
        "entry": diagnostic.entry,
        "path": shown(path),
        "line": line,
        "column": column,
        "fix": diagnostic.fix or None,
    }


def report_fields(report: Report) -> dict[str, Any]:
    shown = functools.cache(files.shown)
    entries = [
        {
            "manifest": manifest_name(entry.manifest, shown),
            "name": entry.name,
            "arch": entry.arch,
            "declared": entry.declared,
            "floor": next(iter(release_names(entry.builds_on)), None),
            "builds_on": release_names(entry.builds_on),
            "certain": entry.certain,
            "read": not entry.is_left,
            "proved": release_names(entry.proved),
        }
        for entry in report.entries
    ]
    return {"entries": entries, "diagnostics": [diagnostic_fields(found, shown) for found in report.diagnostics]}
