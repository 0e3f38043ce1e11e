"""Reads and writes baselines. A baseline file lists a project's known findings, so that only new ones fail."""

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
_LOCK_CODES = ("damaged-lock", "not-locked")
# The manifest's path from the baseline's folder, the entry's name, and the finding's code with one of its causes.
Key = tuple[str, str, str]


def _relative_name(path: str, folder: str) -> str:
    return files.portable(files.relative(path, folder))


def _location_id(diagnostic: Diagnostic, folder: str, reader: Reader) -> str:
    """Identifies a finding by its file and a digest of the text that it points at, so that the text can move."""
    if diagnostic.location is None:
        return ""
    path, line, column, length = diagnostic.location
    source = reader.text_of(path)
    text = "".join(source.text.split("\n", line)[line - 1 : line]) if source else ""
    words = text[column - 1 : column - 1 + length].split()
    digest = files.digest(" ".join(words).encode())
    return f"{_relative_name(path, folder)} {digest[:8]}"


def _keys(diagnostic: Diagnostic, folder: str, reader: Reader) -> set[Key]:
    """Returns a key for each cause of the finding. Line numbers play no part."""
    manifest = _relative_name(diagnostic.manifest, folder)
    cause_ids = diagnostic.cause_ids or [_location_id(diagnostic, folder, reader)]
    return {(manifest, diagnostic.entry or "", f"{diagnostic.code}: {cause_id}") for cause_id in cause_ids}


def _key_without_cause(diagnostic: Diagnostic, folder: str) -> Key:
    """Returns the key in a stored baseline that lists only codes."""
    finding = f"{diagnostic.code} {diagnostic.needs}" if diagnostic.needs else diagnostic.code
    return _relative_name(diagnostic.manifest, folder), diagnostic.entry or "", finding


def _read(path: str) -> Counter[Key]:
    document = Document.read(path)
    try:
        if document.data["schema"] == _SCHEMA:
            keys: Counter[Key] = Counter()
            for manifest, entries in document.data["findings"].items():
                for entry, findings in entries.items():
                    keys.update((manifest.replace("\\", "/"), entry, finding) for finding in findings)
            return keys
    except (KeyError, TypeError, AttributeError):
        pass
    raise document.error((), f"not a {_SCHEMA} file; write it again with `kbuild check --write-baseline`")


def _outdated_note(path: str, manifest: str) -> Diagnostic:
    headline = (
        f"{files.display_path(path)} lists findings without their causes, so it cannot tell a new cause from an old one"
    )
    return Diagnostic.create(
        "outdated-baseline", headline, manifest, None, None, fix="run `kbuild check --write-baseline`"
    )


def apply(report: Report, path: str) -> Report:
    """Hides the findings whose causes are all listed. Each listed cause hides one finding."""
    if not os.path.exists(path):
        raise ManifestError(
            f"{files.display_path(path)}: no such baseline; create it with `kbuild check --write-baseline`"
        )
    unused_keys = _read(path)
    folder = os.path.dirname(path)
    reader = Reader()
    visible = []
    hidden_by_code = []
    for diagnostic in report.diagnostics:
        keys = _keys(diagnostic, folder, reader)
        if all(unused_keys[key] for key in keys):
            unused_keys.subtract(keys)
        elif _key_without_cause(diagnostic, folder) in unused_keys:
            hidden_by_code.append(diagnostic)
        else:
            visible.append(diagnostic)
    hidden_count = len(report.diagnostics) - len(visible)
    if hidden_by_code:
        visible.append(_outdated_note(path, hidden_by_code[0].manifest))
    return report._replace(diagnostics=visible, baselined=hidden_count)


def _read_before_rewrite(path: str) -> Counter[Key]:
    """Reads a baseline that is about to be written again. A missing or damaged baseline counts as empty.

    Raises ManifestError for a file that never was a baseline, so that it is not overwritten.
    """
    try:
        return _read(path) if os.path.exists(path) else Counter()
    except ManifestError:
        text = Document.read(path).text
        is_blank = not text.strip("{}\0 \t\r\n")
        if "kbuild-baseline" in text or "baseline" in os.path.basename(path) or is_blank:
            return Counter()
        raise ManifestError(f"{files.display_path(path)}: not a baseline; remove it, or name another file") from None


def with_every_cause(report: Report, config: Config) -> Report:
    """Adds the causes that the analysis skips because another cause rules out the same releases.

    Without them, fixing one cause would make the skipped ones look new.
    """
    wanted_entries = {
        (diagnostic.manifest, diagnostic.entry) for diagnostic in report.diagnostics if diagnostic.cause_ids
    }
    if not wanted_entries:
        return report
    picked = pick(sorted({manifest for manifest, _ in wanted_entries}), (), config)
    entries = [entry for entry in picked.entries if (entry.manifest, entry.name) in wanted_entries]
    all_cause_ids = {}
    for assessment in assess_all(entries, picked.documents, thorough=True):
        for diagnostic in assessment.diagnostics:
            all_cause_ids[diagnostic.manifest, diagnostic.entry, diagnostic.code] = diagnostic.cause_ids
    diagnostics = []
    for diagnostic in report.diagnostics:
        extra_ids = all_cause_ids.get((diagnostic.manifest, diagnostic.entry, diagnostic.code), ())
        diagnostics.append(diagnostic._replace(cause_ids=(*diagnostic.cause_ids, *extra_ids)))
    return report._replace(diagnostics=diagnostics)


def write(report: Report, path: str) -> int:
    """Writes the report's findings as a baseline, and returns how many items the file lists.

    The file keeps its items for entries that this run did not check, as long as their manifest exists.
    """
    with folder_locked(os.path.dirname(os.path.realpath(path))):
        return _write(report, path)


def _write(report: Report, path: str) -> int:
    folder = os.path.dirname(path)
    checked_entries = set()
    for result in report.entries:
        manifest = _relative_name(result.manifest, folder)
        checked_entries.add((manifest, result.name))
        checked_entries.add((manifest, ""))  # the findings about the manifest itself
    keys = []
    for manifest, entry, finding in _read_before_rewrite(path).elements():
        if (manifest, entry) not in checked_entries and os.path.exists(os.path.join(folder, manifest)):
            keys.append((manifest, entry, finding))
    reader = Reader()
    for diagnostic in report.diagnostics:
        if diagnostic.severity is not Severity.NOTE and diagnostic.code not in _LOCK_CODES:
            keys += _keys(diagnostic, folder, reader)
    findings: dict[str, dict[str, list[str]]] = {}
    for manifest, entry, finding in sorted(keys):
        findings.setdefault(manifest, {}).setdefault(entry, []).append(finding)
    files.rewrite(path, (json.dumps({"schema": _SCHEMA, "findings": findings}, indent=2) + "\n").encode())
    return len(keys)
