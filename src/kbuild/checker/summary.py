"""Everything that the rules say of one manifest, kept until a file that it rests on changes."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from kbuild import files
from kbuild.analysis.findings import Findings, Ignore, Location
from kbuild.checker import memory
from kbuild.checker.results import EntryResult
from kbuild.rules.diagnostic import Diagnostic

if TYPE_CHECKING:
    from kbuild.analysis.library import Library
    from kbuild.manifest.model import Entry, Manifest

_ABSENT = "absent"


class Summary(NamedTuple):
    entries: list[EntryResult]
    diagnostics: list[Diagnostic]
    users: dict[str, list[int]]  # for the real path of each file read or looked for, the entries' indexes
    ignores: dict[Ignore, bool]


def _state(path: str) -> str | None:
    return files.stamp(path) or (None if os.path.lexists(path) else _ABSENT)


def recall(manifest: str) -> Summary | None:
    stored = memory.recall("summary", manifest)
    if not stored or stored["seen_from"] != [os.getcwd(), files.project_of(manifest)]:
        return None
    if any(state is None or _state(path) != state for path, state in stored["states"].items()):
        return None
    return Summary(
        [EntryResult(manifest, *fields) for fields in stored["entries"]],
        list(map(Diagnostic.from_json, stored["diagnostics"])),
        stored["users"],
        {Ignore(code, Location(*place), last): used for (code, place, last), used in stored["ignores"]},
    )


def _summarise(
    manifest: Manifest, entries: Sequence[Entry], found: Sequence[Sequence[Findings]], library: Library
) -> Summary:
    from kbuild.checker.assess import Assessor
    from kbuild.rules import structural
    from kbuild.rules.suppress import apply_entry_ignores

    assessor = Assessor(library, manifest.document, files.project_of(manifest.path))
    summary = Summary([], list(structural.findings(manifest, entries, library)), defaultdict(list), {})
    for index, (entry, of_entry) in enumerate(zip(entries, found, strict=True)):
        assessment = assessor.assess(entry, of_entry)
        summary.entries.append(assessment.result)
        summary.diagnostics.extend(assessment.diagnostics)
        for ignore, used in assessment.ignores.items():
            summary.ignores[ignore] = used or summary.ignores.get(ignore, False)
        paths = {path for findings in of_entry for path in findings.dependencies}
        for path in paths or {entry.locate(source.path) for source in entry.sources}:
            summary.users[assessor.real_path(path)].append(index)
    return summary._replace(diagnostics=apply_entry_ignores(manifest, entries, summary.diagnostics))


def compute(
    manifests: Mapping[str, tuple[Manifest, str | None]], wanted: Callable[[Entry], bool]
) -> dict[str, Summary]:
    """Each manifest comes with its stamp from before it was read. Only the `wanted` entries are summarised."""
    from kbuild.analysis.library import Library
    from kbuild.checker import remembered, units

    library = Library()
    entries = {path: list(filter(wanted, manifest.entries)) for path, (manifest, _) in manifests.items()}
    units_of = {path: [units.of_entry(entry, library) for entry in chosen] for path, chosen in entries.items()}
    options_files = list(library.seen)
    needed = {path: list({unit: None for listed in lists for unit in listed}) for path, lists in units_of.items()}
    findings = remembered.findings_of((unit for listed in needed.values() for unit in listed), library)
    summaries = {}
    for path, (manifest, stamp) in manifests.items():
        found = [[findings[unit] for unit in listed] for listed in units_of[path]]
        summary = summaries[path] = _summarise(manifest, entries[path], found, library)
        if len(entries[path]) < len(manifest.entries):
            continue
        paths = {dependency for unit in needed[path] for dependency in findings[unit].dependencies}
        paths.update(options_files, (entry.locate(source.path) for entry in entries[path] for source in entry.sources))
        seen = {dependency: library.look(dependency) for dependency in paths}
        states = {p: s.stamp or (None if s.digest or s.problem else _ABSENT) for p, s in seen.items()}
        record = {
            "seen_from": [os.getcwd(), files.project_of(path)],
            "states": {path: stamp, **states},
            "entries": [result[1:] for result in summary.entries],
            "diagnostics": summary.diagnostics,
            "users": summary.users,
            "ignores": list(summary.ignores.items()),
        }
        memory.remember("summary", path, record)
    return summaries
