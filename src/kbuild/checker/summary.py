"""Everything that the rules say of one manifest, kept until a file that it rests on changes."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from kbuild.analysis.findings import Ignore, Location
from kbuild.checker import lock_verdicts
from kbuild.checker.assess import Assessment, assess_all
from kbuild.checker.results import EntryResult
from kbuild.external.dependency import Dependency
from kbuild.external.known import Resolver
from kbuild.lock.file import path_for
from kbuild.lock.freshness import Locks
from kbuild.manifest.model import Entry, Manifest
from kbuild.reading import notes
from kbuild.reading.pace import Pace
from kbuild.rules import structural
from kbuild.rules.diagnostic import Diagnostic
from kbuild.rules.suppress import apply_entry_ignores
from kbuild.selection.manifests import Loaded
from kbuild.sources.includes import Scanner
from kbuild.sources.reader import Reader, Seen
from kbuild.system import files
from kbuild.system.privacy import Boundary, project_of, trusted_dirs

_ABSENT = "absent"


class Summary(NamedTuple):
    entries: list[EntryResult]
    diagnostics: list[Diagnostic]
    users: dict[str, list[int]]  # for the real path of each file read or looked for, the entries' indexes
    ignores: dict[Ignore, bool]
    source_dirs: list[str]  # where its .cu files are, unless it is generated

    @property
    def is_whole(self) -> bool:
        return not any(entry.is_left for entry in self.entries)


def _state(path: str) -> str | None:
    return files.stamp(path) or (None if os.path.lexists(path) else _ABSENT)


def _surroundings(manifest: str) -> list[str]:
    return [os.getcwd(), project_of(manifest), *trusted_dirs()]


def _as_found(dependency: Dependency | None) -> str:
    return files.digest(repr(dependency).encode(errors="surrogatepass"))


def recall(manifest: str, resolve: Resolver) -> Summary | None:
    stored = notes.recall("summary", manifest)
    if not stored or stored["seen_from"] != _surroundings(manifest):
        return None
    if any(state is None or _state(path) != state for path, state in stored["states"].items()):
        return None
    if any(_as_found(resolve(name)) != found for name, found in stored["dependencies"].items()):
        return None
    return Summary(
        [EntryResult.from_json(manifest, fields) for fields in stored["entries"]],
        list(map(Diagnostic.from_json, stored["diagnostics"])),
        stored["users"],
        {Ignore(code, Location(*place), last): used for (code, place, last), used in stored["ignores"]},
        stored["source_dirs"],
    )


def _summarise(manifest: Manifest, assessments: Sequence[Assessment], reader: Reader) -> Summary:
    entries, boundary = [one.entry for one in assessments], Boundary.around(manifest.path)
    sources = (entry.locate(source.path) for entry in entries for source in entry.sources)
    folders = set(map(os.path.dirname, sources)) if manifest.format.is_kept_by_hand else set()
    summary = Summary([], list(structural.findings(manifest, entries, reader)), defaultdict(list), {}, sorted(folders))
    for index, assessment in enumerate(assessments):
        summary.entries.append(assessment.result)
        summary.diagnostics.extend(assessment.diagnostics)
        for ignore, used in assessment.ignores.items():
            summary.ignores[ignore] = used or summary.ignores.get(ignore, False)
        is_spared_by_its_proof = not assessment.findings and not assessment.result.is_left
        for path in assessment.paths | assessment.standing.paths if is_spared_by_its_proof else assessment.paths:
            summary.users[boundary.real_path(path)].append(index)
    is_whole = summary.is_whole and len(entries) == len(manifest.entries)
    return summary._replace(diagnostics=apply_entry_ignores(manifest, entries, summary.diagnostics, is_whole))


def _remember(
    manifest: str, stamp: str | None, summary: Summary, seen: Mapping[str, Seen], dependencies: Mapping[str, str]
) -> None:
    states = {path: state.stamp or (_ABSENT if state.is_absent else None) for path, state in seen.items()}
    record = {
        "seen_from": _surroundings(manifest),
        "states": {manifest: stamp, **states},
        "dependencies": dependencies,
        "source_dirs": summary.source_dirs,
        "entries": [result[1:] for result in summary.entries],
        "diagnostics": summary.diagnostics,
        "users": summary.users,
        "ignores": list(summary.ignores.items()),
    }
    notes.remember("summary", manifest, record)


def compute(manifests: Iterable[Loaded], wanted: Callable[[Entry], bool], pace: Pace) -> dict[str, Summary]:
    """Each manifest comes with its stamp from before it was read. Only the `wanted` entries are summarised."""
    manifests, reader = list(manifests), Reader()
    locks = Locks(Scanner(reader), (manifest for manifest, _ in manifests))
    documents = {manifest.path: manifest.document for manifest, _ in manifests}
    entries = [entry for manifest, _ in manifests for entry in manifest.entries if wanted(entry)]
    assessed = defaultdict(list)
    for assessment in assess_all(entries, documents, reader, locks.standing, pace=pace):
        assessed[assessment.entry.manifest].append(assessment)
    summaries = {}
    for manifest, stamp in manifests:
        assessments = assessed[manifest.path]
        summaries[manifest.path] = _summarise(manifest, assessments, reader)
        summaries[manifest.path].diagnostics.extend(lock_verdicts.damage(manifest.path, locks.beside(manifest.path)))
        if len(assessments) == len(manifest.entries) and summaries[manifest.path].is_whole:
            found = {one.name: one for listed in {entry.dependencies for entry in manifest.entries} for one in listed}
            names = {*found, *(name for entry in manifest.entries for name in entry.dependency_names)}
            dependencies = {name: _as_found(found.get(name)) for name in names}
            paths = {path_for(manifest.path), *manifest.searched}.union(
                *(one.paths | one.standing.paths for one in assessments)
            )
            _remember(
                manifest.path,
                stamp,
                summaries[manifest.path],
                {path: reader.look(path) for path in paths},
                dependencies,
            )
    return summaries
