"""Sums up the results of checking one manifest, and caches the summary until a file that it depends on changes."""

from __future__ import annotations

import os
import shlex
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from kbuild.checking import libraries, lock_verdicts
from kbuild.checking.analysis.findings import Ignore
from kbuild.checking.assess import Assessment
from kbuild.checking.entry_result import EntryResult
from kbuild.checking.libraries import Blocker
from kbuild.checking.reading import notes
from kbuild.checking.rules import ceilings, structural
from kbuild.checking.rules.diagnostic import Diagnostic, location_of
from kbuild.checking.rules.suppress import apply_entry_ignores
from kbuild.project.dependencies.dependency import Dependency
from kbuild.project.dependencies.known import Resolver
from kbuild.project.lock.file import Lock, path_for
from kbuild.project.manifest import build_folder
from kbuild.project.manifest.model import Entry, Manifest
from kbuild.project.selection.manifests import Listing, Loaded
from kbuild.project.sources.location import Location
from kbuild.project.sources.reader import FileRecord, Reader
from kbuild.system import files
from kbuild.system.privacy import Boundary, project_of, trusted_dirs

_ABSENT = "absent"


class Summary(NamedTuple):
    """Holds the results of checking one manifest."""

    entries: list[EntryResult]
    diagnostics: list[Diagnostic]
    users: dict[str, list[int]]  # for the real path of each file read or looked for, the entries' indexes
    ignores: dict[Ignore, bool]  # for each suppression comment, whether it hid something
    source_dirs: list[str]  # the folders of its .cu files; empty for a generated manifest
    libraries: dict[str, list[int]]  # the indexes of the entries of each library
    unassessed_arches: set[str]  # the targets of the entries that it leaves out
    is_loose: bool  # each entry is built and loaded alone
    blockers: list[Blocker] | None  # None unless every cause was looked for

    @property
    def is_fully_read(self) -> bool:
        return not any(entry.is_unread for entry in self.entries)

    def listing(self, used_files: Iterable[str]) -> Listing:
        """Lists the entries, and which of them use each of the files. An entry that was left unread may use any."""
        unread_names = {entry.name for entry in self.entries if entry.is_unread}
        users = {}
        for file in used_files:
            users[file] = unread_names.union(self.entries[index].name for index in self.users.get(file, ()))
        return Listing({entry.name: entry.arch for entry in self.entries}, users)


def _current_state(path: str) -> str | None:
    """Returns the file's stamp, `_ABSENT` if there is no such file, or None if the file has no usable stamp."""
    if stamp := files.stamp(path):
        return stamp
    return None if os.path.lexists(path) else _ABSENT


def _state_when_read(seen: FileRecord) -> str | None:
    """Returns the value that `_current_state` had for the file when it was read."""
    if seen.stamp:
        return seen.stamp
    return _ABSENT if seen.is_absent else None


def _context_dirs(manifest: str) -> list[str]:
    """Returns the folders that a summary depends on: they decide how it spells paths, and which text it quotes."""
    return [os.getcwd(), project_of(manifest), os.environ.get(build_folder.VARIABLE, ""), *trusted_dirs()]


def _dependency_digest(dependency: Dependency | None) -> str:
    return files.digest(repr(dependency).encode(errors="surrogatepass"))


def recall_summary(manifest: str, resolve: Resolver, *, with_blockers: bool = False) -> Summary | None:
    """Returns the manifest's stored summary, or None if there is none, it is stale or it lacks the wanted blockers."""
    stored = notes.recall("summary", manifest)
    if not stored or stored["seen_from"] != _context_dirs(manifest):
        return None
    if with_blockers and stored["blockers"] is None:
        return None
    if any(state is None or _current_state(path) != state for path, state in stored["states"].items()):
        return None
    if any(_dependency_digest(resolve(name)) != digest for name, digest in stored["dependencies"].items()):
        return None
    ignores = {
        Ignore(code, Location(*location), last_line): is_used
        for (code, location, last_line), is_used in stored["ignores"]
    }
    return Summary(
        [EntryResult.from_json(manifest, fields) for fields in stored["entries"]],
        list(map(Diagnostic.from_json, stored["diagnostics"])),
        stored["users"],
        ignores,
        stored["source_dirs"],
        stored["libraries"],
        set(),
        stored["is_loose"],
        list(map(Blocker.from_json, stored["blockers"])) if with_blockers else None,
    )


def _source_dirs(manifest: Manifest, entries: Sequence[Entry]) -> list[str]:
    if not manifest.format.is_kept_by_hand:
        return []
    sources = (entry.locate(source.path) for entry in entries for source in entry.sources)
    return sorted(set(map(os.path.dirname, sources)))


def _used_paths(assessment: Assessment) -> set[str]:
    """Returns the files that an entry uses. If its proof made the analysis needless, the proof knows them."""
    is_spared_by_proof = not assessment.findings and not assessment.result.is_unread
    if is_spared_by_proof:
        return assessment.paths | assessment.lock_status.paths
    return assessment.paths


def _report_ungenerated(manifest: Manifest, results: Sequence[EntryResult]) -> Iterator[Diagnostic]:
    """Reports, in one note, the entries that wait for the project's build to generate files."""
    count = sum(result.awaits_generation for result in results)
    if not count:
        return
    entry = manifest.entries[0]
    absent = next(filter(entry.is_yet_to_be_generated, entry.generated), "their sources")
    subject = "1 entry was" if count == 1 else f"{count:,} entries were"
    message = f"{subject} not checked in full, because the build has yet to generate {absent}"
    folder = build_folder.folder_of(entry)
    command = manifest.generated_by
    if not command and folder and os.path.isfile(entry.locate("CMakeLists.txt")):
        command = shlex.join(["cmake", "-B", folder])
    fix = f"run `{command}`" if command else "configure the build"
    if folder and entry.is_yet_to_be_generated(folder):
        fix += f", or name your build folder with --build-dir or {build_folder.VARIABLE}"
    place = location_of(manifest.document, ("generated",))
    yield Diagnostic.create("not-generated", message, manifest.path, None, place, fix=fix)


def _build_summary(manifest: Manifest, assessments: Sequence[Assessment], reader: Reader) -> Summary:
    entries = [assessment.entry for assessment in assessments]
    assessed_names = {entry.name for entry in entries}
    boundary = Boundary.around(manifest.path)
    summary = Summary(
        entries=[],
        diagnostics=list(structural.check_manifest(manifest, entries, reader)),
        users=defaultdict(list),
        ignores={},
        source_dirs=_source_dirs(manifest, entries),
        libraries=libraries.members(manifest, entries),
        unassessed_arches={entry.arch for entry in manifest.entries if entry.name not in assessed_names},
        is_loose=manifest.format.links_each_entry_alone,
        blockers=None,
    )
    for index, assessment in enumerate(assessments):
        summary.entries.append(assessment.result)
        summary.diagnostics.extend(assessment.diagnostics)
        for ignore, is_used in assessment.ignores.items():
            summary.ignores[ignore] = is_used or summary.ignores.get(ignore, False)
        for path in _used_paths(assessment):
            summary.users[boundary.real_path(path)].append(index)
    summary.diagnostics.extend(ceilings.report_unneeded(manifest, {result.name: result for result in summary.entries}))
    summary.diagnostics.extend(_report_ungenerated(manifest, summary.entries))
    is_fully_checked = summary.is_fully_read and len(entries) == len(manifest.entries)
    return summary._replace(diagnostics=apply_entry_ignores(manifest, entries, summary.diagnostics, is_fully_checked))


def _store(
    manifest: str,
    stamp: str | None,
    summary: Summary,
    inputs: Mapping[str, FileRecord],
    dependencies: Mapping[str, str],
) -> None:
    states = {path: _state_when_read(seen) for path, seen in inputs.items()}
    record = {
        "seen_from": _context_dirs(manifest),
        "states": {manifest: stamp, **states},
        "dependencies": dependencies,
        "source_dirs": summary.source_dirs,
        "libraries": summary.libraries,
        "is_loose": summary.is_loose,
        "blockers": summary.blockers,
        "entries": [result[1:] for result in summary.entries],  # without the manifest's path
        "diagnostics": summary.diagnostics,
        "users": summary.users,
        "ignores": list(summary.ignores.items()),
    }
    notes.remember("summary", manifest, record)


def _dependency_digests(manifest: Manifest) -> dict[str, str]:
    """Returns a digest of how each of the manifest's dependencies was resolved."""
    distinct_lists = {entry.dependencies for entry in manifest.entries}
    resolved = {dependency.name: dependency for dependencies in distinct_lists for dependency in dependencies}
    declared_names = {name for entry in manifest.entries for name in entry.dependency_names}
    return {name: _dependency_digest(resolved.get(name)) for name in declared_names.union(resolved)}


def summarise(
    loaded: Loaded, assessments: Sequence[Assessment], blockers: list[Blocker] | None, lock: Lock | None, reader: Reader
) -> Summary:
    """Sums up the assessments of a manifest's entries, and stores the summary if it covers them all."""
    manifest = loaded.manifest
    summary = _build_summary(manifest, assessments, reader)._replace(blockers=blockers)
    summary.diagnostics.extend(lock_verdicts.report_damage(manifest.path, lock))
    if len(assessments) == len(manifest.entries) and summary.is_fully_read:
        paths = {path_for(manifest.path), *manifest.searched}
        paths.update(entry.locate(place) for entry in manifest.entries[:1] for place in entry.generated)
        for assessment in assessments:
            paths.update(assessment.paths, assessment.lock_status.paths)
        inputs = {path: reader.look(path) for path in paths}
        _store(manifest.path, loaded.stamp, summary, inputs, _dependency_digests(manifest))
    return summary
