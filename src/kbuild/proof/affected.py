"""`verify --since`: the entries whose inputs differ from a git revision's."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Iterator, Mapping, Sequence

from kbuild.checker import earlier
from kbuild.checker.telling import Change
from kbuild.config import Config
from kbuild.errors import SelectionError
from kbuild.external.known import Resolver
from kbuild.lock import file, outside_names
from kbuild.lock.file import Key, Lock
from kbuild.lock.fingerprint import Fingerprinter
from kbuild.lock.record import Basis
from kbuild.manifest.linking import Links
from kbuild.manifest.model import Entry, Manifest
from kbuild.sources import layout, text
from kbuild.sources.changes import Revision, changed_spans
from kbuild.sources.includes import Scanner
from kbuild.system import files
from kbuild.system.privacy import project_of

_PROTOTYPE = re.compile(r"__global__[^;{]*;")
_NAME = re.compile(r"(\w+)\s*(?:<[^;{()]*>)?\s*\(")


class _Comparison:
    """Of one manifest and its files."""

    def __init__(self, manifest: Manifest, revision: Revision, fingerprinter: Fingerprinter, config: Config) -> None:
        self._revision = revision
        self._fingerprinter = fingerprinter
        self._reader = fingerprinter.scanner.reader
        self._links = Links(manifest)
        before: Manifest | None = manifest
        if self._touches(manifest.path):
            before = earlier.manifest_at(revision, manifest.path, Resolver(config.dependencies))
        self._entries_before = earlier.declarations(before)
        self._is_linked_alike = before is not None and before.links == manifest.links
        self._has_lost_a_kernel = self._entries_before != earlier.declarations(manifest)
        self._is_configured_anew = self._touches(os.path.join(config.root, "pyproject.toml"))
        self._lock_path = file.path_for(manifest.path)
        self._not_sources = {os.path.realpath(one) for one in (manifest.path, self._lock_path)}
        self._touched: dict[str, bool] = {}
        self._spans: dict[str, Sequence[range] | None] = {}
        self._prototypes: dict[str, set[str]] = {}
        self._old_words: set[str] = set()
        self._real_path = functools.cache(os.path.realpath)

    def _touches(self, path: str) -> bool:
        return self._revision.changes.touch(os.path.realpath(path))

    def _where(self, path: str) -> Sequence[range] | None:
        """None if only its layout changed."""
        if path not in self._spans:
            before, source = self._revision.text(os.path.realpath(path)), self._reader.text_of(path)
            self._old_words |= text.words(before or "")
            was = None if before is None else layout.bare(before)
            if source and was is not None and was == layout.bare(source.text) and not os.path.islink(path):
                self._spans[path] = None
            else:
                self._spans[path] = changed_spans(before or "", source) if source else ()
        return self._spans[path]

    def _unscanned(self, entry: Entry) -> Iterator[str]:
        """What a computed include may name, and what stood in for a header of the toolkit's or the system's."""
        folders = [os.path.realpath(entry.locate(one)) for one in self._fingerprinter.named_by(entry).folders]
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
        self._touched |= {path: self._touches(path) for path in paths - self._touched.keys()}
        touched = {*filter(self._touched.__getitem__, paths), *self._unscanned(entry)}
        strict = set(touched if touched and self._fingerprinter.minds_layout(entry) else ())
        strict |= touched.intersection(self._fingerprinter.named_by(entry).files)
        spans = {
            path: found or () for path in sorted(touched) if (found := self._where(path)) is not None or path in strict
        }
        is_declared_anew = self._entries_before.get(entry.name) != earlier.declared(entry)
        is_its_own = is_declared_anew or any(entry.locate(source.path) in spans for source in entry.sources)
        may_depend_anew = self._is_configured_anew and any(one.is_mapped for one in entry.dependencies)
        if spans or is_its_own or may_depend_anew or any(self._is_unknown_to_git(path, entry) for path in paths):
            return Change(is_its_own, spans)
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


def since(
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
    affected = {}
    for entry, change in found.items():
        comparison = comparisons[entry.manifest]
        has_new_proof = with_proofs and Key.of(entry) in comparison.rewritten_proofs
        if change or has_new_proof or comparison.may_not_link(entry):
            affected[entry] = change or Change(False, {})
    return affected


def uncommitted(entries: Sequence[Entry], manifests: Mapping[str, Manifest], config: Config) -> dict[Entry, Change]:
    """Takes every entry as changed, with the edits that git sees since the last commit, if there is one."""
    try:
        found = since("HEAD", entries, manifests, config)
    except SelectionError:
        found = {}
    return {entry: Change(True, found[entry].spans if entry in found else {}) for entry in entries}
