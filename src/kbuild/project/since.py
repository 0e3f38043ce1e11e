"""Finds the entries whose proof a change can affect, for `verify --since`.

It starts from the changed files that an entry may use. It also considers generated files and linking, and it ignores
edits that change only comments and white space.
"""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Iterator, Mapping, Sequence

from kbuild.errors import SelectionError
from kbuild.project import earlier
from kbuild.project.changes import Change, ChangeFinder
from kbuild.project.config import Config
from kbuild.project.dependencies.known import Resolver
from kbuild.project.lock import file, outside_names
from kbuild.project.lock.file import Key, Lock
from kbuild.project.lock.fingerprint import Fingerprinter
from kbuild.project.lock.record import Basis
from kbuild.project.manifest.linking import Links
from kbuild.project.manifest.model import Entry, Manifest
from kbuild.project.revisions import Revision
from kbuild.project.sources import layout, text
from kbuild.project.sources.includes import Scanner
from kbuild.system import files
from kbuild.system.privacy import project_of

_PROTOTYPE = re.compile(r"__global__[^;{]*;")
_NAME = re.compile(r"(\w+)\s*(?:<[^;{()]*>)?\s*\(")


class _Comparison:
    """Compares one manifest and its files with a revision."""

    def __init__(self, manifest: Manifest, revision: Revision, fingerprinter: Fingerprinter, config: Config) -> None:
        self._revision = revision
        self._fingerprinter = fingerprinter
        self._reader = fingerprinter.scanner.reader
        self._links = Links(manifest)
        self._finder = ChangeFinder(revision.changes, fingerprinter, revision, Resolver(config.dependencies))
        before = self._finder.earlier_manifest(manifest.path) if self._finder.is_changed(manifest.path) else manifest
        self._has_same_links = before is not None and before.links == manifest.links
        self._may_have_lost_a_kernel = earlier.declarations(before) != earlier.declarations(manifest)
        self._has_config_changed = self._finder.is_changed(os.path.join(config.root, "pyproject.toml"))
        self._lock_path = file.path_for(manifest.path)
        self._manifest_and_lock = {os.path.realpath(path) for path in (manifest.path, self._lock_path)}
        self._spans: dict[str, Sequence[range] | None] = {}
        self._prototypes: dict[str, set[str]] = {}
        self._old_words: set[str] = set()  # the identifiers in the old text of the changed files seen so far
        self._real_path = functools.cache(os.path.realpath)

    def _changed_spans(self, path: str) -> Sequence[range] | None:
        """Returns the changed places in a file, or None if only its layout changed."""
        if path not in self._spans:
            old_text = self._revision.text(os.path.realpath(path))
            source = self._reader.text_of(path)
            self._old_words |= text.words(old_text or "")
            old_code = None if old_text is None else layout.without_layout(old_text)
            has_same_code = source and old_code is not None and old_code == layout.without_layout(source.text)
            if has_same_code and not os.path.islink(path):
                self._spans[path] = None
            else:
                self._spans[path] = self._finder.spans(path)
        return self._spans[path]

    def _unscanned_changes(self, entry: Entry) -> Iterator[str]:
        """Yields the changed files that a computed include may name, or that hid a toolkit or system header."""
        folders = [os.path.realpath(entry.locate(folder)) for folder in self._fingerprinter.flag_inputs(entry).folders]
        is_computed = self._fingerprinter.scanned(entry).computed
        for path in self._revision.changes.paths - self._manifest_and_lock:
            names = (files.relative(path, folder) for folder in folders if files.is_within(path, folder))
            if is_computed or any(not outside_names.to_record([name], entry) for name in names):
                yield path

    def _is_unknown_to_git(self, path: str, entry: Entry) -> bool:
        """Tells whether this is a file that a script may have changed, or may yet write, without git seeing it."""
        is_generated = any(files.is_within(path, entry.locate(place)) for place in entry.generated)
        if not self._reader.digest(path):
            return is_generated and any(map(entry.is_yet_to_be_generated, entry.generated))
        real_path = self._real_path(path)
        if self._revision.ignored.covers(real_path):
            return True
        return is_generated and self._revision.is_outside(real_path)

    def change_for(self, entry: Entry) -> Change | None:
        """Returns how the change affects the entry's compile, or None if it cannot."""
        paths = self._fingerprinter.fingerprint(entry, Basis(), self._links).paths
        changed_paths = {*filter(self._finder.is_changed, paths), *self._unscanned_changes(entry)}
        # In these files, even a change of layout counts.
        if changed_paths and self._fingerprinter.minds_layout(entry):
            layout_sensitive = changed_paths
        else:
            layout_sensitive = changed_paths.intersection(self._fingerprinter.flag_inputs(entry).files)
        spans = {}
        for path in sorted(changed_paths):
            file_spans = self._changed_spans(path)
            if file_spans is not None or path in layout_sensitive:
                spans[path] = file_spans or ()
        has_changed_source = any(entry.locate(source.path) in spans for source in entry.sources)
        is_direct = self._finder.is_redeclared(entry) or has_changed_source
        may_be_remapped = self._has_config_changed and any(dependency.is_mapped for dependency in entry.dependencies)
        if spans or is_direct or may_be_remapped or any(self._is_unknown_to_git(path, entry) for path in paths):
            return Change(is_direct, spans)
        return None

    @functools.cached_property
    def _rewritten_proofs(self) -> set[Key]:
        """Returns the keys of the lock's lines that are new or have changed."""
        new_lock = file.read(self._lock_path) or Lock({})
        old_lock = file.parse(self._revision.content(os.path.realpath(self._lock_path)) or b"")
        return {key for key, line in new_lock.records.items() if old_lock.records.get(key) != line}

    def has_new_proof(self, entry: Entry) -> bool:
        """Tells whether the entry's line in the lock has changed, or a link line that may vouch for it."""
        key = Key.for_entry(entry)
        return key in self._rewritten_proofs or (key.manifest, entry.arch) in self._relinked

    @functools.cached_property
    def _relinked(self) -> set[tuple[str, str | None]]:
        return {(key.manifest, key.linked_target) for key in self._rewritten_proofs}

    def _kernels_declared_in(self, path: str) -> set[str]:
        """Returns the names in the file's `__global__` prototypes."""
        if path not in self._prototypes:
            source = self._reader.text_of(path)
            code = source.code if source and "__global__" in source.text else ""
            self._prototypes[path] = {
                name for prototype in _PROTOTYPE.findall(code) for name in _NAME.findall(prototype)
            }
        return self._prototypes[path]

    def may_fail_to_link(self, entry: Entry) -> bool:
        """Tells whether another entry may have lost a kernel or a device function that this entry needs.

        Call `change_for` on every entry first, because that collects the old text of the changed files.
        """
        is_relinked = self._may_have_lost_a_kernel or not self._has_same_links
        if is_relinked and self._fingerprinter.flag_inputs(entry).is_relocatable:
            return True
        kernels = set[str]().union(*map(self._kernels_declared_in, self._fingerprinter.scanned(entry).files))
        if not kernels:
            return False
        return is_relinked or not kernels.isdisjoint(self._old_words)


def affected(
    name: str, entries: Sequence[Entry], manifests: Mapping[str, Manifest], config: Config, *, with_proofs: bool = False
) -> dict[Entry, Change]:
    """Returns the entries that can be affected. `with_proofs` adds those whose line in the lock has changed."""
    revisions = {top: Revision(top, name) for top in set(map(project_of, manifests))}
    fingerprinter = Fingerprinter(Scanner())
    comparisons = {
        path: _Comparison(manifest, revisions[project_of(path)], fingerprinter, config)
        for path, manifest in manifests.items()
    }
    compile_changes = {entry: comparisons[entry.manifest].change_for(entry) for entry in entries}
    changes = {}
    for entry, change in compile_changes.items():
        comparison = comparisons[entry.manifest]
        has_new_proof = with_proofs and comparison.has_new_proof(entry)
        if change or has_new_proof or comparison.may_fail_to_link(entry):
            changes[entry] = change or Change(False, {})
    return changes


def uncommitted(entries: Sequence[Entry], manifests: Mapping[str, Manifest], config: Config) -> dict[Entry, Change]:
    """Returns every entry as changed, with the edits that git sees since the last commit, if there is one."""
    try:
        changes = affected("HEAD", entries, manifests, config)
    except SelectionError:
        changes = {}
    return {entry: Change(True, changes[entry].spans if entry in changes else {}) for entry in entries}
