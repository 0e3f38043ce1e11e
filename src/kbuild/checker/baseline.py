"""A baseline file lists today's findings, so that only new ones fail."""

from __future__ import annotations

import json
import os

from kbuild.checker.results import Report
from kbuild.errors import ManifestError
from kbuild.manifest.document import Document
from kbuild.rules.catalog import Severity
from kbuild.rules.diagnostic import Diagnostic
from kbuild.system import files
from kbuild.system.locks import folder_locked

_SCHEMA = "kbuild-baseline/1"
_OF_THE_LOCK = ("damaged-lock", "not-locked")
Key = tuple[str, str, str]


def _name(manifest: str, folder: str) -> str:
    return files.portable(files.relative(manifest, folder))


def _key(diagnostic: Diagnostic, folder: str) -> Key:
    """Lines play no part, so an edit nearby keeps a finding old. A floor that rises further is a new one."""
    finding = f"{diagnostic.code} {diagnostic.needs}" if diagnostic.needs else diagnostic.code
    return _name(diagnostic.manifest, folder), diagnostic.entry or "", finding


def _read(path: str) -> set[Key]:
    document = Document.read(path)
    try:
        if document.data["schema"] == _SCHEMA:
            manifests = document.data["findings"].items()
            return {
                (name.replace("\\", "/"), entry, one)
                for name, entries in manifests
                for entry, found in entries.items()
                for one in found
            }
    except (KeyError, TypeError, AttributeError):
        pass
    raise document.error((), f"not a {_SCHEMA} file; write it again with `kbuild check --write-baseline`")


def apply(report: Report, path: str) -> Report:
    if not os.path.exists(path):
        raise ManifestError(f"{files.shown(path)}: no such baseline; create it with `kbuild check --write-baseline`")
    old, folder = _read(path), os.path.dirname(path)
    kept = [diagnostic for diagnostic in report.diagnostics if _key(diagnostic, folder) not in old]
    return Report(report.entries, kept, len(report.diagnostics) - len(kept))


def _salvaged(path: str) -> set[Key]:
    """A damaged baseline is written afresh. A file that never was one is somebody's, and is not written over."""
    try:
        return _read(path) if os.path.exists(path) else set()
    except ManifestError:
        text = Document.read(path).text
        if "kbuild-baseline" in text or "baseline" in os.path.basename(path) or not text.strip("{}\0 \t\r\n"):
            return set()
        raise ManifestError(f"{files.shown(path)}: not a baseline; remove it, or name another file") from None


def write(report: Report, path: str) -> int:
    """What an existing file says of entries that were not checked this time stays, while their manifest does."""
    with folder_locked(os.path.dirname(os.path.realpath(path))):
        return _write(report, path)


def _write(report: Report, path: str) -> int:
    folder = os.path.dirname(path)
    checked = {(_name(e.manifest, folder), name) for e in report.entries for name in (e.name, "")}
    earlier = _salvaged(path)
    keys = {key for key in earlier if key[:2] not in checked and os.path.exists(os.path.join(folder, key[0]))}
    keys |= {
        _key(diagnostic, folder)
        for diagnostic in report.diagnostics
        if diagnostic.severity is not Severity.NOTE and diagnostic.code not in _OF_THE_LOCK
    }
    findings: dict[str, dict[str, list[str]]] = {}
    for manifest, entry, finding in sorted(keys):
        findings.setdefault(manifest, {}).setdefault(entry, []).append(finding)
    files.rewrite(path, (json.dumps({"schema": _SCHEMA, "findings": findings}, indent=2) + "\n").encode())
    return len(keys)
