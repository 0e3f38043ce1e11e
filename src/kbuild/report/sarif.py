"""SARIF 2.1.0, for code scanning."""

from __future__ import annotations

import json
import os
import urllib.parse
from typing import Any

from kbuild.analysis.findings import Location
from kbuild.checker.results import Report
from kbuild.rules.catalog import RULES, Severity
from kbuild.rules.diagnostic import Diagnostic
from kbuild.system import files
from kbuild.version import VERSION


def _location(location: Location) -> dict[str, Any]:
    path = files.shown(location.path)
    uri = ("file://" if os.path.isabs(path) else "") + urllib.parse.quote(os.fsencode(path))
    region = {"startLine": location.line, "startColumn": location.column}
    return {"physicalLocation": {"artifactLocation": {"uri": uri}, "region": region}}


def _result(diagnostic: Diagnostic) -> dict[str, Any]:
    text = f"{diagnostic.message}. Fix: {diagnostic.fix}" if diagnostic.fix else diagnostic.message
    identity = json.dumps([files.shown(diagnostic.manifest), diagnostic.entry, diagnostic.code, diagnostic.cause])
    result = {
        "ruleId": diagnostic.code,
        "ruleIndex": list(RULES).index(diagnostic.code),
        "level": diagnostic.severity,
        # Brackets would start a link, and braces a placeholder.
        "message": {"text": text.replace("[", "\\[").replace("]", "\\]").replace("{", "{{").replace("}", "}}")},
        "locations": [_location(diagnostic.location or Location(diagnostic.manifest, 1, 1))],
        "partialFingerprints": {"kbuild/v1": files.digest(identity.encode())},
    }
    if diagnostic.declared_at and diagnostic.declared_at != diagnostic.location:
        result["relatedLocations"] = [{**_location(diagnostic.declared_at), "message": {"text": "declared here"}}]
    return result


def render(report: Report) -> str:
    rules = [
        {
            "id": code,
            "shortDescription": {"text": rule.summary},
            "fullDescription": {"text": rule.details},
            "defaultConfiguration": {"level": Severity.NOTE if rule.severity is Severity.OFF else rule.severity},
        }
        for code, rule in RULES.items()
    ]
    run = {
        "tool": {"driver": {"name": "kbuild", "version": VERSION, "rules": rules}},
        "columnKind": "unicodeCodePoints",
        "results": list(map(_result, report.diagnostics)),
    }
    log = {"$schema": "https://json.schemastore.org/sarif-2.1.0.json", "version": "2.1.0", "runs": [run]}
    return json.dumps(log, indent=1).replace("##[", "#\\u0023[")
