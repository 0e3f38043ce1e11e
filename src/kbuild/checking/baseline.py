"""A baseline file lists today's findings, so that only new ones fail."""

from __future__ import annotations

import json
import os
from collections import Counter

from kbuild.checking.assess import assess_all
from kbuild.checking.results import Report
from kbuild.checking.rules.catalog import Severity
from kbuild.checking.rules.diagnostic import Diagnostic
from kbuild.errors import ManifestError
from kbuild.project.config import Config
from kbuild.project.manifest.document import Document
from kbuild.project.selection.choose import pick
from kbuild.project.sources.reader import Reader
from kbuild.system import files
from kbuild.system.locks import folder_locked

_SCHEMA = "kbuild-baseline/1"
_OF_THE_LOCK = ("damaged-lock", "not-locked")
Key = tuple[str, str, str]


def _name(manifest: str, folder: str) -> str:
    return files.portable(files.relative(manifest, folder))


def _place(diagnostic: Diagnostic, folder: str, reader: Reader) -> str:
    """Names a finding by its file and a digest of the text that it points at, so that it can move."""
    if diagnostic.location is None:
        return ""
    path, line, column, length = diagnostic.location
    source = reader.text_of(path)
    text = "".join(source.text.split("\n", line)[line - 1 : line]) if source else ""
    words = text[column - 1 : column - 1 + length].split()
    return f"{_name(path, folder)} {files.digest(' '.join(words).encode())[:8]}"


def _keys(diagnostic: Diagnostic, folder: str, reader: Reader) -> set[Key]:
    """Returns a key for each cause of the finding. Line numbers play no part."""
    manifest, entry = _name(diagnostic.manifest, folder), diagnostic.entry or ""
    marks = diagnostic.marks or [_place(diagnostic, folder, reader)]
    return {(manifest, entry, f"{diagnostic.code}: {mark}") for mark in marks}


def _key_without_cause(diagnostic: Diagnostic, folder: str) -> Key:
    """Returns the key in a stored baseline that lists only codes."""
    finding = f"{diagnostic.code} {diagnostic.needs}" if diagnostic.needs else diagnostic.code
    return _name(diagnostic.manifest, folder), diagnostic.entry or "", finding


def _read(path: str) -> Counter[Key]:
    document = Document.read(path)
    try:
        if document.data["schema"] == _SCHEMA:
            manifests = document.data["findings"].items()
            return Counter(
                (name.replace("\\", "/"), entry, one)
                for name, entries in manifests
                for entry, found in entries.items()
                for one in found
            )
    except (KeyError, TypeError, AttributeError):
        pass
    raise document.error((), f"not a {_SCHEMA} file; write it again with `kbuild check --write-baseline`")


def _outdated(path: str, manifest: str) -> Diagnostic:
    headline = f"{files.shown(path)} lists findings without their causes, so it cannot tell a new cause from an old one"
    return Diagnostic.of("outdated-baseline", headline, manifest, None, None, fix="run `kbuild check --write-baseline`")


def apply(report: Report, path: str) -> Report:
    """Hides the findings whose causes are all listed. Each listed cause hides one finding."""
    if not os.path.exists(path):
        raise ManifestError(f"{files.shown(path)}: no such baseline; create it with `kbuild check --write-baseline`")
    unused, folder, reader = _read(path), os.path.dirname(path), Reader()
    kept, hidden_by_code = [], []
    for diagnostic in report.diagnostics:
        keys = _keys(diagnostic, folder, reader)
        if all(map(unused.__getitem__, keys)):
            unused.subtract(keys)
        elif _key_without_cause(diagnostic, folder) in unused:
            hidden_by_code.append(diagnostic)
        else:
            kept.append(diagnostic)
    notes = [_outdated(path, one.manifest) for one in hidden_by_code[:1]]
    return Report(report.entries, kept + notes, len(report.diagnostics) - len(kept))


def _salvaged(path: str) -> Counter[Key]:
    """A damaged baseline is written afresh. A file that never was one is somebody's, and is not written over."""
    try:
        return _read(path) if os.path.exists(path) else Counter()
    except ManifestError:
        text = Document.read(path).text
        if "kbuild-baseline" in text or "baseline" in os.path.basename(path) or not text.strip("{}\0 \t\r\n"):
            return Counter()
        raise ManifestError(f"{files.shown(path)}: not a baseline; remove it, or name another file") from None


def with_every_cause(report: Report, config: Config) -> Report:
    """Adds the causes that reading skips, because another rules out the same releases. One fix can bring them up."""
    marked = {(one.manifest, one.entry) for one in report.diagnostics if one.marks}
    if not marked:
        return report
    picked = pick(sorted({manifest for manifest, _ in marked}), (), config)
    entries = [entry for entry in picked.entries if (entry.manifest, entry.name) in marked]
    marks = {
        (one.manifest, one.entry, one.code): one.marks
        for assessment in assess_all(entries, picked.documents, thorough=True)
        for one in assessment.diagnostics
    }
    diagnostics = [
        one._replace(marks=(*one.marks, *marks.get((one.manifest, one.entry, one.code), ())))
        for one in report.diagnostics
    ]
    return report._replace(diagnostics=diagnostics)


def write(report: Report, path: str) -> int:
    """What an existing file says of entries that were not checked this time stays, while their manifest does."""
    with folder_locked(os.path.dirname(os.path.realpath(path))):
        return _write(report, path)


def _write(report: Report, path: str) -> int:
    folder = os.path.dirname(path)
    checked = {(_name(e.manifest, folder), name) for e in report.entries for name in (e.name, "")}
    earlier, reader = _salvaged(path).elements(), Reader()
    keys = [key for key in earlier if key[:2] not in checked and os.path.exists(os.path.join(folder, key[0]))]
    for diagnostic in report.diagnostics:
        if diagnostic.severity is not Severity.NOTE and diagnostic.code not in _OF_THE_LOCK:
            keys += _keys(diagnostic, folder, reader)
    findings: dict[str, dict[str, list[str]]] = {}
    for manifest, entry, finding in sorted(keys):
        findings.setdefault(manifest, {}).setdefault(entry, []).append(finding)
    files.rewrite(path, (json.dumps({"schema": _SCHEMA, "findings": findings}, indent=2) + "\n").encode())
    return len(keys)
