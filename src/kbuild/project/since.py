"""Finds the entries whose proof a change can affect, for `verify --since`.

To the changed files that an entry may use, it adds generated files and links, and takes out edits of layout alone.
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
        self._is_linked_alike = before is not None and before.links == manifest.links
        self._has_lost_a_kernel = earlier.declarations(before) != earlier.declarations(manifest)
        self._is_configured_anew = self._finder.is_changed(os.path.join(config.root, "pyproject.toml"))
        self._lock_path = file.path_for(manifest.path)
        self._not_sources = {os.path.realpath(path) for path in (manifest.path, self._lock_path)}
        self._spans: dict[str, Sequence[range] | None] = {}
        self._prototypes: dict[str, set[str]] = {}
        self._old_words: set[str] = set()
        self._real_path = functools.cache(os.path.realpath)

    def _where(self, path: str) -> Sequence[range] | None:
        """Returns the changed places in a file, or None if only its layout changed."""
        if path not in self._spans:
            before, source = self._revision.text(os.path.realpath(path)), self._reader.text_of(path)
            self._old_words |= text.words(before or "")
            was = None if before is None else layout.bare(before)
            if source and was is not None and was == layout.bare(source.text) and not os.path.islink(path):
                self._spans[path] = None
            else:
                self._spans[path] = self._finder.spans(path)
        return self._spans[path]

    def _unscanned(self, entry: Entry) -> Iterator[str]:
        """Yields the changed files that a computed include may name, or that hid a toolkit or system header."""
        folders = [os.path.realpath(entry.locate(folder)) for folder in self._fingerprinter.named_by(entry).folders]
        is_computed = self._fingerprinter.scanned(entry).computed
        for path in self._revision.changes.paths - self._not_sources:
            names = (files.relative(path, folder) for folder in folders if files.is_within(path, folder))
            if is_computed or any(not outside_names.to_record([name], entry) for name in names):
                yield path

    def _is_unknown_to_git(self, path: str, entry: Entry) -> bool:
        """Tells whether this is a file that a script may have changed, or may yet write, without git seeing it."""
        is_generated = any(files.is_within(path, entry.locate(place)) for place in entry.generated)
        if not self._reader.digest(path):
            return is_generated and any(map(entry.is_yet_to_be_generated, entry.generated))
        real_path = self._real_path(path)
        return self._revision.ignored.touch(real_path) or (is_generated and self._revision.is_outside(real_path))

    def of(self, entry: Entry) -> Change | None:
        paths = self._fingerprinter.of(entry, Basis(), self._links).paths
        touched = {*filter(self._finder.is_changed, paths), *self._unscanned(entry)}
        strict = set(touched if touched and self._fingerprinter.minds_layout(entry) else ())
        strict |= touched.intersection(self._fingerprinter.named_by(entry).files)
        spans = {
            path: found or () for path in sorted(touched) if (found := self._where(path)) is not None or path in strict
        }
        is_direct = self._finder.is_redeclared(entry) or any(
            entry.locate(source.path) in spans for source in entry.sources
        )
        may_depend_anew = self._is_configured_anew and any(dependency.is_mapped for dependency in entry.dependencies)
        if spans or is_direct or may_depend_anew or any(self._is_unknown_to_git(path, entry) for path in paths):
            return Change(is_direct, spans)
        return None

    @functools.cached_property
    def rewritten_proofs(self) -> set[Key]:
        """The lines of the lock that are new or have changed."""
        now = file.read(self._lock_path) or Lock({})
        before = file.parse(self._revision.content(os.path.realpath(self._lock_path)) or b"")
        return {key for key, line in now.records.items() if before.records.get(key) != line}

    def _kernels_declared_in(self, path: str) -> set[str]:
        if path not in self._prototypes:
            source = self._reader.text_of(path)
            code = source.code if source and "__global__" in source.text else ""
            self._prototypes[path] = {name for one in _PROTOTYPE.findall(code) for name in _NAME.findall(one)}
        return self._prototypes[path]

    def may_not_link(self, entry: Entry) -> bool:
        """Could a kernel that it declares, or a device function, have gone from another entry? Ask this last."""
        is_relinked = self._has_lost_a_kernel or not self._is_linked_alike
        if is_relinked and self._fingerprinter.named_by(entry).is_relocatable:
            return True
        declared = set[str]().union(*map(self._kernels_declared_in, self._fingerprinter.scanned(entry).files))
        return bool(declared) and (is_relinked or not declared.isdisjoint(self._old_words))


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
    found = {entry: comparisons[entry.manifest].of(entry) for entry in entries}
    changes = {}
    for entry, change in found.items():
        comparison = comparisons[entry.manifest]
        has_new_proof = with_proofs and Key.of(entry) in comparison.rewritten_proofs
        if change or has_new_proof or comparison.may_not_link(entry):
            changes[entry] = change or Change(False, {})
    return changes


def uncommitted(entries: Sequence[Entry], manifests: Mapping[str, Manifest], config: Config) -> dict[Entry, Change]:
    """Takes every entry as changed, with the edits that git sees since the last commit, if there is one."""
    try:
        found = affected("HEAD", entries, manifests, config)
    except SelectionError:
        found = {}
    return {entry: Change(True, found[entry].spans if entry in found else {}) for entry in entries}
