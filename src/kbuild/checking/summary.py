"""Everything that the rules say of one manifest, kept until a file that it rests on changes."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from kbuild.checking import lock_verdicts
from kbuild.checking.analysis.findings import Ignore
from kbuild.checking.assess import Assessment
from kbuild.checking.reading import notes
from kbuild.checking.results import EntryResult
from kbuild.checking.rules import structural
from kbuild.checking.rules.diagnostic import Diagnostic
from kbuild.checking.rules.suppress import apply_entry_ignores
from kbuild.project.dependencies.dependency import Dependency
from kbuild.project.dependencies.known import Resolver
from kbuild.project.lock.file import Lock, path_for
from kbuild.project.manifest.model import Manifest
from kbuild.project.selection.manifests import Listing, Loaded
from kbuild.project.sources.location import Location
from kbuild.project.sources.reader import Reader, Seen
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

    def listing(self, used_files: Iterable[str]) -> Listing:
        """Lists the entries, and those that use each of the files. An entry that was left unread may use any."""
        left = {entry.name for entry in self.entries if entry.is_left}
        users = {
            file: left.union(self.entries[index].name for index in self.users.get(file, ())) for file in used_files
        }
        return Listing({entry.name: entry.arch for entry in self.entries}, users)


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


def _dependencies(manifest: Manifest) -> dict[str, str]:
    """Returns a digest of how each of the manifest's dependencies was resolved."""
    distinct = {entry.dependencies for entry in manifest.entries}
    found = {dependency.name: dependency for dependencies in distinct for dependency in dependencies}
    declared = {name for entry in manifest.entries for name in entry.dependency_names}
    return {name: _as_found(found.get(name)) for name in declared.union(found)}


def summarise(loaded: Loaded, assessments: Sequence[Assessment], lock: Lock | None, reader: Reader) -> Summary:
    """Sums up the assessments of a manifest's entries, and stores the summary if it covers them all."""
    manifest = loaded.manifest
    summary = _summarise(manifest, assessments, reader)
    summary.diagnostics.extend(lock_verdicts.damage(manifest.path, lock))
    if len(assessments) == len(manifest.entries) and summary.is_whole:
        paths = {path_for(manifest.path), *manifest.searched}
        for assessment in assessments:
            paths.update(assessment.paths, assessment.standing.paths)
        seen = {path: reader.look(path) for path in paths}
        _remember(manifest.path, loaded.stamp, summary, seen, _dependencies(manifest))
    return summary
