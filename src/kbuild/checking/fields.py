"""Turns a report into the fields that the JSON output and the Python API share."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from kbuild.checking.libraries import Library, Obstacle
from kbuild.checking.results import Report
from kbuild.checking.rules.diagnostic import Diagnostic
from kbuild.cuda import releases
from kbuild.cuda.releases import ReleaseSet
from kbuild.project.manifest.model import COMMAND_LINE
from kbuild.system import files


@functools.cache
def _release_names(members: ReleaseSet) -> list[str]:
    return list(map(str, members))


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


def _obstacle_fields(obstacle: Obstacle, display_path: Callable[[str], str]) -> dict[str, Any]:
    places = [
        {"path": display_path(place.path), "line": place.line, "column": place.column} for place in obstacle.places
    ]
    return {"cause": obstacle.cause, "entries": obstacle.entries, "places": places}


def _library_fields(library: Library, display_path: Callable[[str], str]) -> dict[str, Any]:
    obstacles = [
        (obstacle.fails_on, _obstacle_fields(obstacle, display_path))
        for obstacle in library.obstacles
        if not obstacle.doubt
    ]
    return {
        "manifest": _manifest_name(library.manifest, display_path),
        "name": library.name,
        "builds_on": _release_names(library.builds_on),
        "certain": library.certain,
        "with_fewer_targets": _release_names(library.with_fewer_targets),
        "blocked_by": {
            str(release): [fields for fails_on, fields in obstacles if release in fails_on]
            for release in releases.everything() - library.builds_on
        },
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
    libraries = [_library_fields(library, display_path) for library in report.libraries]
    return {"entries": entries, "diagnostics": diagnostics, "libraries": libraries}
