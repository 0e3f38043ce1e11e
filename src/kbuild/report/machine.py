"""The formats that programs read: JSON, and one line for each finding."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable
from typing import Any

from kbuild.checker.results import Report
from kbuild.cuda.releases import ReleaseSet
from kbuild.manifest.model import COMMAND_LINE
from kbuild.report.style import safe
from kbuild.rules.diagnostic import Diagnostic
from kbuild.system import files

VERSION = 1


def dumps(value: Any) -> str:
    """One object, with one item of each list a line: readable, and still written by the C encoder."""

    def spelled(item: Any) -> str:
        if isinstance(item, list) and item and isinstance(item[0], dict):
            return "[\n    " + ",\n    ".join(map(json.dumps, item)) + "\n  ]"
        return json.dumps(item)

    fields = ",\n".join(f"  {json.dumps(key)}: {spelled(item)}" for key, item in {"version": VERSION, **value}.items())
    # An escape that JSON readers undo, and CI runners do not.
    return "{\n" + fields.replace("##[", "#\\u0023[") + "\n}"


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


def fields(report: Report) -> dict[str, Any]:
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


def concise(report: Report) -> str:
    template = "{path}:{line}:{column}: {severity}[{code}]: {message}"
    return "\n".join(dict.fromkeys(safe(template.format_map(diagnostic_fields(one))) for one in report.diagnostics))
