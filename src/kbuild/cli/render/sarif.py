"""Renders a report as SARIF 2.1.0, for code scanning."""

from __future__ import annotations

import json
import os
import urllib.parse
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kbuild.checking.results import Report
from kbuild.checking.rules.catalog import RULES, Severity
from kbuild.checking.rules.diagnostic import Diagnostic
from kbuild.cli.render.github import from_the_top
from kbuild.project.sources.location import Location
from kbuild.system import files
from kbuild.version import VERSION

_MOST_RESULTS = 25_000  # GitHub refuses a run that has more
# Brackets would start a link, and braces a placeholder.
_ESCAPES = str.maketrans({"\\": "\\\\", "[": "\\[", "]": "\\]", "{": "{{", "}": "}}"})


def _location(location: Location) -> dict[str, Any]:
    path = from_the_top(location.path)
    artifact = {"uri": urllib.parse.quote(os.fsencode(path)), "uriBaseId": "%SRCROOT%"}
    if os.path.isabs(path):
        artifact = {"uri": Path(location.path).as_uri()}
    line, column = location.line, location.column
    region = {"startLine": line, "startColumn": column, "endLine": line, "endColumn": column + max(location.length, 1)}
    return {"physicalLocation": {"artifactLocation": artifact, "region": region}}


def _result(diagnostic: Diagnostic, repeats: Counter[str]) -> dict[str, Any]:
    text = f"{diagnostic.message}. Fix: {diagnostic.fix}" if diagnostic.fix else diagnostic.message
    identity = json.dumps([from_the_top(diagnostic.manifest), diagnostic.entry, diagnostic.code, diagnostic.cause])
    fingerprint = files.digest(identity.encode())
    repeats[fingerprint] += 1
    result = {
        "ruleId": diagnostic.code,
        "ruleIndex": list(RULES).index(diagnostic.code),
        "level": diagnostic.severity,
        "message": {"text": text.translate(_ESCAPES)},
        "locations": [_location(diagnostic.location or Location(diagnostic.manifest, 1, 1))],
        # Code scanning reads only the second.
        "partialFingerprints": {
            "kbuild/v1": fingerprint,
            "primaryLocationLineHash": f"{fingerprint[:16]}:{repeats[fingerprint]}",
        },
    }
    if diagnostic.declared_at and diagnostic.declared_at != diagnostic.location:
        result["relatedLocations"] = [
            {"id": 1, **_location(diagnostic.declared_at), "message": {"text": "declared here"}}
        ]
    return result


def _within_the_limit(diagnostics: Sequence[Diagnostic]) -> Sequence[Diagnostic]:
    """Returns as many findings as fit: the most severe first, and one for each cause before a second for any."""
    if len(diagnostics) <= _MOST_RESULTS:
        return diagnostics
    seen: Counter[tuple[str, str]] = Counter()

    def rank(diagnostic: Diagnostic) -> tuple[int, int]:
        seen[diagnostic.code, diagnostic.cause] += 1
        return list(Severity).index(diagnostic.severity), seen[diagnostic.code, diagnostic.cause]

    return sorted(diagnostics, key=rank)[:_MOST_RESULTS]


def render(report: Report) -> str:
    rules = [
        {
            "id": code,
            "shortDescription": {"text": rule.summary},
            "fullDescription": {"text": rule.details},
            "help": {"text": f"{rule.summary} {rule.details}"},
            "defaultConfiguration": {"level": Severity.NOTE if rule.severity is Severity.OFF else rule.severity},
        }
        for code, rule in RULES.items()
    ]
    repeats: Counter[str] = Counter()
    run: dict[str, Any] = {
        "tool": {"driver": {"name": "kbuild", "version": VERSION, "rules": rules}},
        "columnKind": "unicodeCodePoints",
        "results": [_result(diagnostic, repeats) for diagnostic in _within_the_limit(report.diagnostics)],
    }
    if (left_out := len(report.diagnostics) - _MOST_RESULTS) > 0:
        notice = {"level": "warning", "message": {"text": f"{left_out} more results are left out"}}
        run["invocations"] = [{"executionSuccessful": True, "toolExecutionNotifications": [notice]}]
    log = {"$schema": "https://json.schemastore.org/sarif-2.1.0.json", "version": "2.1.0", "runs": [run]}
    return json.dumps(log, indent=1).replace("##[", "#\\u0023[")
