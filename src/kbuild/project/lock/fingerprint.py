"""Computes an entry's fingerprint: one digest of every input that a proof depends on.

It needs no compiler, and is the same in every checkout. As in the compile cache, the inputs are every file that the
sources could include, every file that the compiler reported reading, and every file that could shadow one of those.
Scanning the includes finds most of them again, so the lock lists only the rest, as the proof's `Basis`.

An external folder is an include folder that another machine may lack: one that the flags give as an absolute path, or
one of a dependency that is identified by its contents.
"""

from __future__ import annotations

import json
import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from kbuild.cuda import commandline
from kbuild.cuda.headers import is_toolkit_folder
from kbuild.project.dependencies.dependency import Dependency, owner_of
from kbuild.project.lock.outside_names import OutsideNames
from kbuild.project.lock.record import EVERY_KERNEL, FINGERPRINT_DIGITS, Basis, LockRecord
from kbuild.project.manifest import build_folder
from kbuild.project.manifest.linking import Links
from kbuild.project.manifest.model import Entry
from kbuild.project.sources import layout
from kbuild.project.sources.includes import Closure, Scanner
from kbuild.project.sources.shadowing import Search, Shadowing
from kbuild.system import encoding, files
from kbuild.system.files import joined

_LAYOUT_SENSITIVE_FLAG = re.compile("Werror|warning-as-error|promote_warnings|pedantic-errors|traditional")
# A proof does not rest on the name of the build folder, so a fingerprint calls every one by the commonest name.
_USUAL_BUILD_FOLDER = "build"
_BUILD_FOLDER_IN_BASIS = "$BUILD"


class Fingerprint(NamedTuple):
    """Holds the digest of an entry's inputs, and the versions of its dependencies."""

    digest: str
    paths: set[str]  # the fingerprint cannot change unless one of these files or folders does
    versions: dict[str, str]  # of the dependencies that the entry uses and this machine has
    digest_as_spelled: str = ""  # with the build folder's own name, as locks of the format's first releases have it

    def matches(self, record: LockRecord) -> bool:
        """Tells whether the record is for these inputs.

        A dependency that is not installed, as in a hook's bare environment, is assumed to have the recorded version.
        """
        has_new_version = any(self.versions.get(name, version) != version for name, version in record.versions.items())
        return record.inputs in (self.digest, self.digest_as_spelled) and not has_new_version


class FlagInputs(NamedTuple):
    """Holds the files and folders that an entry's flags name, and two properties of the flags."""

    files: list[str]  # options files and the like
    folders: list[str]  # include folders, as spelled
    forced: list[str]  # headers that the flags include, as with `-include`
    is_relocatable: bool
    minds_layout: bool  # a warning about a comment or about indentation could be an error


class _CodeDigest(NamedTuple):
    """Holds the digest of a file without its layout, and whether the layout could still affect the build."""

    digest: str | None
    minds_layout: bool


def digest(value: object, digits: int) -> str:
    """Returns the first `digits` digits of the digest of a JSON value."""
    return files.digest(json.dumps(value).encode())[:digits]


def compile_settings(entry: Entry) -> list[object]:
    """Returns the entry's target, sources, flags and include folders, as a JSON value."""
    sources = [(source.path, source.nvrtc_options) for source in entry.sources]
    return [entry.arch, [words for words, _ in entry.gencodes], sources, entry.flags, entry.include_dirs]


def is_known_by_contents(dependency: Dependency) -> bool:
    """Tells whether a digest of the dependency's files stands in for its version.

    That is so when the project maps it to folders of its own choosing, unless it is a host library with a version.
    """
    if dependency.is_host and dependency.version:
        return False
    return dependency.is_mapped and bool(dependency.include_dirs)


def _released_versions(entry: Entry, outside_names: Collection[str]) -> dict[str, str]:
    """Returns the version number of each dependency that the entry declares, or whose headers it includes."""
    declared_names = {name for name, _ in entry.depends}
    versions = {}
    for dependency in entry.dependencies:
        if not dependency.version or is_known_by_contents(dependency):
            continue
        if dependency.name in declared_names or any(owner_of(name, (dependency,)) for name in outside_names):
            versions[dependency.name] = dependency.version
    return versions


def _portable_name(path: str, root: str) -> str:
    """Returns a name for the file that is the same in every checkout.

    A file outside `root` goes by its base name, because it may be at any distance from `root` in another checkout.
    """
    return files.portable(files.relative(path, root)) if files.is_within(path, root) else os.path.basename(path)


def _name_in_any_build(path: str, entry: Entry, stand_in: str) -> str | None:
    """Returns the path of a file in the entry's build folder with `stand_in` for that folder, or None if it is not."""
    folder = build_folder.folder_of(entry)
    if folder and files.is_within(path, entry.locate(folder)):
        return f"{stand_in}/{files.portable(files.relative(path, entry.locate(folder)))}"
    return None


def _inputs_digest(entry: Entry, named_contents: Sequence[tuple[str, str | None]]) -> str:
    dependency_names = sorted({name for name, _ in entry.depends})
    settings = [*compile_settings(entry), entry.by_host, entry.command, dependency_names]
    return digest([settings, named_contents], FINGERPRINT_DIGITS)


def _digest_in_any_build(entry: Entry, contents: Sequence[tuple[str, str | None]]) -> str:
    """Returns the digest of an entry's inputs that is the same wherever its build folder is."""
    named_contents = [
        (_name_in_any_build(path, entry, _USUAL_BUILD_FOLDER) or _portable_name(path, entry.root), value)
        for path, value in contents
    ]
    return _inputs_digest(build_folder.moved(entry, _USUAL_BUILD_FOLDER), named_contents)


def _combined(parts: Sequence[tuple[object, Fingerprint | None]], first: Fingerprint | None = None) -> Fingerprint:
    """Returns one fingerprint for an entry's own, if there is one, and the roles and fingerprints of a link's."""
    leading = [first] if first else []
    fingerprints = [*leading, *(fingerprint for _, fingerprint in parts if fingerprint)]
    versions_by_name = defaultdict(set)
    for fingerprint in fingerprints:
        for name, version in fingerprint.versions.items():
            versions_by_name[name].add(version)

    def digest_of_all(digest_of: Callable[[Fingerprint], str]) -> str:
        roles = ([role, digest_of(fingerprint) if fingerprint else ""] for role, fingerprint in parts)
        return digest([*map(digest_of, leading), *roles], FINGERPRINT_DIGITS)

    return Fingerprint(
        digest_of_all(lambda fingerprint: fingerprint.digest),
        set[str]().union(*(fingerprint.paths for fingerprint in fingerprints)),
        {name: min(found) if len(found) == 1 else digest(sorted(found), 8) for name, found in versions_by_name.items()},
        digest_of_all(lambda fingerprint: fingerprint.digest_as_spelled),
    )


class Fingerprinter:
    """Computes the fingerprints of entries, and caches the work that they share. Make one for each run."""

    def __init__(self, scanner: Scanner, *, scans_toolkits: bool = True) -> None:
        """Takes whether to scan a toolkit's own include folder if the flags name one. That takes seconds."""
        self.scanner = scanner
        self._scans_toolkits = scans_toolkits
        self._reader = scanner.reader
        self._shadowing = Shadowing()
        self._outside = OutsideNames(scanner.reader)
        self._content_digests: dict[str, str | None] = {}
        self._code_digests: dict[str, _CodeDigest] = {}
        self._flag_inputs: dict[Entry, FlagInputs] = {}
        self._scan_only_closures: dict[Entry, tuple[Closure, Closure]] = {}
        self._unlinked_fingerprints: dict[tuple[Entry, Basis], Fingerprint] = {}

    def content_digest(self, path: str) -> str | None:
        """Returns the digest that the file would have with Unix line endings, or None if it is absent."""
        if path not in self._content_digests:
            source = self._reader.text_of(path)
            if source and "\r" in source.text:
                self._content_digests[path] = files.digest(encoding.to_bytes(source.text.replace("\r\n", "\n")))
            else:
                self._content_digests[path] = self._reader.digest(path)
        return self._content_digests[path]

    def _code_digest(self, path: str) -> _CodeDigest:
        """Digests a file without its layout, or as it is if the layout cannot be removed safely."""
        if path not in self._code_digests:
            source = self._reader.text_of(path)
            if source and (bare := layout.without_layout(source.text)) is not None:
                self._code_digests[path] = _CodeDigest(files.digest(bare), layout.minds_layout(bare))
            else:
                self._code_digests[path] = _CodeDigest(
                    self.content_digest(path), bool(source and "__LINE__" in source.text)
                )
        return self._code_digests[path]

    def _minds_layout(self, entry: Entry, paths: Iterable[str]) -> bool:
        return self.flag_inputs(entry).minds_layout or any(self._code_digest(path).minds_layout for path in paths)

    def minds_layout(self, entry: Entry) -> bool:
        """Tells whether a comment, a blank line or indentation could decide if the entry builds."""
        project_closure, _ = self._closures(entry, Basis())
        return self._minds_layout(entry, project_closure.files)

    def flag_inputs(self, entry: Entry) -> FlagInputs:
        """Returns the files and folders that the entry's flags name."""
        if entry not in self._flag_inputs:
            self._flag_inputs[entry] = self._read_flags(entry)
        return self._flag_inputs[entry]

    def _read_flags(self, entry: Entry) -> FlagInputs:
        named_files: list[str] = []

        def read_options_file(name: str) -> str | None:
            path = entry.locate(name)
            named_files.append(path)
            return self._reader.options(path, None)

        words = [word for group in entry.flags.groups for word in group.flags]
        for target_flags, _ in entry.gencodes:
            words += target_flags
        for source in entry.sources:
            words += source.nvrtc_options or ()
        line = commandline.parse(commandline.expanded(tuple(words), read_options_file))
        named_files += map(entry.locate, line.named_files)
        is_relocatable = "true" in line.items("--relocatable-device-code") or line.is_relocatable
        minds_layout = any(_LAYOUT_SENSITIVE_FLAG.search(word) or "__LINE__" in word for word in line.words)
        folders = [*line.searched_dirs, *entry.include_dirs]
        return FlagInputs(named_files, folders, line.forced_includes, is_relocatable, minds_layout)

    def _is_scanned(self, external_dir: str) -> bool:
        return self._scans_toolkits or not is_toolkit_folder(external_dir)

    def _include_folders(self, entry: Entry) -> tuple[list[str], dict[str, Sequence[str]]]:
        """Returns the project's include folders, and the external ones by their spelling or their dependency's name."""
        project_dirs = []
        external: dict[str, Sequence[str]] = {}
        for folder in self.flag_inputs(entry).folders:
            if not os.path.isabs(folder):
                project_dirs.append(entry.locate(folder))
            elif os.path.isdir(path := os.path.normpath(folder)) and self._is_scanned(path):
                external[folder] = [path]
        for dependency in entry.dependencies:
            if is_known_by_contents(dependency):
                external[dependency.name] = dependency.include_dirs
        return list(dict.fromkeys(project_dirs)), external

    def _closure(self, entry: Entry, basis: Basis, folders: Sequence[str], extra_files: Iterable[str]) -> Closure:
        """Returns the files that the sources and `extra_files` could include, and the files that could shadow them.

        The result's `tried` also holds the folders in which a new file would change the result.
        """
        scanner = self.scanner
        forced = self.flag_inputs(entry).forced
        sources = [entry.locate(source.path) for source in entry.sources]
        candidates = [joined(folder, name) for name in forced for folder in (entry.root, *folders)]
        scanned = scanner.closure([*sources, *filter(self._reader.digest, candidates)], folders)
        # Scanning already covers whatever could shadow the files that it finds by name.
        inputs = [*extra_files, *filter(scanner.has_computed_include, scanned.files)]
        search = Search(entry.root, folders, [files.relative(path, entry.root) for path in inputs], scanned.computed)
        searched_dirs, input_names = search.folders_and_names()
        shadowing_dirs = searched_dirs if search.is_computed else folders
        outside_names, watched_dirs = self._outside.find_in(shadowing_dirs, entry, basis.outside)
        candidates += [*inputs, *self._shadowing.shadowing_files(search, outside_names)]
        closure = scanner.closure([*sources, *filter(self._reader.digest, candidates)], folders)
        places = (joined(folder, name) for folder in searched_dirs for name in (*input_names, "cuda_runtime.h"))
        return closure._replace(tried=closure.tried.union(candidates, watched_dirs, places))

    def _closures(self, entry: Entry, basis: Basis) -> tuple[Closure, Closure]:
        """Returns the entry's closure in the project alone, and its full closure, which covers external folders too."""
        is_scan_only = not (basis.also or basis.outside)
        if is_scan_only and entry in self._scan_only_closures:
            return self._scan_only_closures[entry]
        project_dirs, external = self._include_folders(entry)
        external_dirs = [folder for folders in external.values() for folder in folders]
        project_files = []
        external_files: list[str] = []
        for name in basis.also:
            if name.startswith("<"):
                external_files += (joined(folder, name[1:-1]) for folder in external_dirs)
            else:
                folder = build_folder.folder_of(entry) or _BUILD_FOLDER_IN_BASIS
                project_files.append(entry.locate(build_folder.renamed(name, _BUILD_FOLDER_IN_BASIS, folder)))
        project_closure = self._closure(entry, basis, project_dirs, project_files)
        full_closure = project_closure
        if external_dirs:
            full_closure = self._closure(entry, basis, [*project_dirs, *external_dirs], project_files + external_files)
        if is_scan_only:
            return self._scan_only_closures.setdefault(entry, (project_closure, full_closure))
        return project_closure, full_closure

    def _file_digests(self, entry: Entry, paths: Sequence[str]) -> list[tuple[str, str | None]]:
        """Returns the path and the digest of each of these files, and of each file that the flags name."""
        if self._minds_layout(entry, paths):
            digests = {path: self.content_digest(path) for path in paths}
        else:
            digests = {path: self._code_digest(path).digest for path in paths}
        flag_files = [
            (path, self.content_digest(path)) for path in self.flag_inputs(entry).files if path not in digests
        ]
        return [*digests.items(), *flag_files]

    def _dependency_versions(self, entry: Entry, closure: Closure) -> dict[str, str]:
        """Returns each dependency's version. For external folders, that is a digest of the closure's files there."""
        versions = _released_versions(entry, closure.outside)
        _, external = self._include_folders(entry)
        for name, folders in external.items():
            paths = [path for path in closure.files if any(files.is_within(path, folder) for folder in folders)]
            versions[name] = digest(
                [(_portable_name(path, folders[0]), self.content_digest(path)) for path in paths], 8
            )
        return versions

    def _unlinked_fingerprint(self, entry: Entry, basis: Basis) -> Fingerprint:
        """Returns the fingerprint of the entry alone, without the entries that it is linked with."""
        if (entry, basis) not in self._unlinked_fingerprints:
            project_closure, full_closure = self._closures(entry, basis)
            contents = self._file_digests(entry, project_closure.files)
            as_spelled = _inputs_digest(entry, [(_portable_name(path, entry.root), value) for path, value in contents])
            self._unlinked_fingerprints[entry, basis] = Fingerprint(
                digest=_digest_in_any_build(entry, contents) if entry.generated else as_spelled,
                digest_as_spelled=as_spelled,
                paths={*project_closure.tried, *full_closure.tried, *self.flag_inputs(entry).files},
                versions=self._dependency_versions(entry, full_closure),
            )
        return self._unlinked_fingerprints[entry, basis]

    def _link_roles(self, entry: Entry, basis: Basis, links: Links) -> Iterator[tuple[object, Entry | None]]:
        """Yields the facts about linking that the entry's verdict depends on, each with the entry that it is about.

        A fact about a whole link comes with None.
        """
        is_relocatable = self.flag_inputs(entry).is_relocatable
        if not basis.needs and not is_relocatable:
            return
        for link in links.links_for(entry):
            yield [link.is_open, is_relocatable and len(link.objects) > 1], None
            needed_kernels = link.kernels if EVERY_KERNEL in basis.needs else link.kernels.intersection(basis.needs)
            for name in sorted(needed_kernels):
                if name != entry.program:
                    yield [name in link.objects, name in link.shared], links.entry_of(name, entry.arch)

    def linked_entries(self, entry: Entry, basis: Basis, links: Links) -> list[Entry]:
        """Returns the linked entries that this entry's verdict depends on."""
        return [linked_entry for _, linked_entry in self._link_roles(entry, basis, links) if linked_entry]

    def fingerprint(self, entry: Entry, basis: Basis, links: Links) -> Fingerprint:
        """Returns the fingerprint of the entry, together with the linked entries that its verdict depends on."""
        unlinked_basis = basis._replace(needs=())
        parts = [
            (role, self._unlinked_fingerprint(linked_entry, unlinked_basis) if linked_entry else None)
            for role, linked_entry in self._link_roles(entry, basis, links)
        ]
        return _combined(parts, self._unlinked_fingerprint(entry, unlinked_basis))

    def own_fingerprint(self, entry: Entry, basis: Basis) -> Fingerprint:
        """Returns the fingerprint for a line that leaves the link to a link line."""
        return self._unlinked_fingerprint(entry, basis._replace(needs=()))

    def link_fingerprint(self, entry: Entry, basis: Basis, links: Links) -> Fingerprint:
        """Returns the fingerprint of all the kernels in the entry's links, which is the same for each of them."""
        parts: list[tuple[object, Fingerprint | None]] = []
        for link in links.links_for(entry):
            parts.append(([link.name, link.is_open], None))
            for name in sorted(link.kernels):
                member = links.entry_of(name, entry.arch)
                role = [name, name in link.objects, name in link.shared]
                parts.append((role, self.own_fingerprint(member, basis) if member else None))
        return _combined(parts)

    def scanned(self, entry: Entry) -> Closure:
        """Returns the files that scanning alone finds for the entry, in the project and in external folders."""
        _, full_closure = self._closures(entry, Basis())
        return full_closure

    def unscanned(self, entries: Sequence[Entry], read: Iterable[str]) -> set[str]:
        """Returns the `Basis.also` of entries that are linked together.

        `read` holds the files that their compiles read or looked for. The result names those that scanning would miss.
        """
        project_files: set[str] = set()
        all_files: set[str] = set()
        tried_paths: set[str] = set()
        external_dirs: list[str] = []
        for entry in entries:
            project_closure, full_closure = self._closures(entry, Basis())
            project_files.update(project_closure.files)
            all_files.update(full_closure.files)
            tried_paths.update(full_closure.tried)
            _, external = self._include_folders(entry)
            for folders in external.values():
                external_dirs += folders
        names = set()
        for path in all_files.union(read) - project_files:
            external_dir = next((folder for folder in external_dirs if files.is_within(path, folder)), None)
            if external_dir:
                if path not in tried_paths:
                    names.add(f"<{_portable_name(path, external_dir)}>")
            elif path in all_files or path not in tried_paths:
                name = _name_in_any_build(path, entries[0], _BUILD_FOLDER_IN_BASIS)
                names.add(name or files.portable(files.relative(path, entries[0].root)))
        return names
