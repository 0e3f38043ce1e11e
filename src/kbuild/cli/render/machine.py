"""Renders the formats that programs read: JSON, and one line for each finding."""

from __future__ import annotations

import json
from typing import Any

from kbuild.checking.fields import diagnostic_fields
from kbuild.checking.results import Report
from kbuild.cli.render.style import safe

VERSION = 1


def dumps(value: Any) -> str:
    """Returns a JSON object with one list item a line, which is readable and still uses the fast C encoder."""

    def encode(item: Any) -> str:
        if isinstance(item, list) and item and isinstance(item[0], dict):
            return "[\n    " + ",\n    ".join(map(json.dumps, item)) + "\n  ]"
        return json.dumps(item)

    fields = ",\n".join(f"  {json.dumps(key)}: {encode(item)}" for key, item in {"version": VERSION, **value}.items())
    # An escape that JSON readers undo, and CI runners do not.
    return "{\n" + fields.replace("##[", "#\\u0023[") + "\n}"


def concise(report: Report) -> str:
    """Returns one line for each distinct finding."""
    template = "{path}:{line}:{column}: {severity}[{code}]: {message}"
    lines = (safe(template.format_map(diagnostic_fields(diagnostic))) for diagnostic in report.diagnostics)
    return "\n".join(dict.fromkeys(lines))
