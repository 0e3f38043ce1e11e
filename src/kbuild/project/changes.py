"""Finds the entries that may use a changed file, by scanning their includes. It errs towards too many."""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from kbuild.project import earlier
from kbuild.project.dependencies.known import Resolver
from kbuild.project.lock.fingerprint import Fingerprinter
from kbuild.project.manifest.model import Entry, Manifest
from kbuild.project.revisions import Changes, Revision, changed_spans


class Change(NamedTuple):
    """Describes how a change affects one entry."""

    is_direct: bool  # one of the entry's sources changed, or its declaration in the manifest did
    spans: Mapping[str, Sequence[range]]  # the changed offsets in each changed file that the entry may read


class ChangeFinder:
    """Relates changed files to the entries of one repository."""

    def __init__(
        self,
        changed: Changes,
        fingerprinter: Fingerprinter,
        revision: Revision | None = None,
        resolve: Resolver | None = None,
    ) -> None:
        """Takes the `revision` from before the change. Without one, it knows which files changed but not where."""
        self._fingerprinter = fingerprinter
        self._revision = revision
        self._resolve = resolve
        self._spans: dict[str, Sequence[range]] = {}
        self._manifests: dict[str, Manifest | None] = {}
        self._declarations: dict[str, dict[str, list[object]]] = {}
        self.is_changed = functools.cache(lambda path: changed.covers(os.path.realpath(path)))

    def changed_files(self, entry: Entry) -> set[str]:
        """Returns the changed files that the entry names, or could include."""
        paths = self._fingerprinter.scanned(entry).tried.union(self._fingerprinter.flag_inputs(entry).files)
        return set(filter(self.is_changed, paths))

    def may_use_a_change(self, entry: Entry) -> bool:
        """Tells whether the entry could read a changed file. An include that names a macro could be any file."""
        return bool(self.changed_files(entry)) or self._fingerprinter.scanned(entry).computed

    def spans(self, path: str) -> Sequence[range]:
        """Returns the places in a file that differ from the revision."""
        if path not in self._spans:
            self._spans[path] = ()
            source = self._fingerprinter.scanner.reader.text_of(path)
            if source and self._revision:
                self._spans[path] = changed_spans(self._revision.text(os.path.realpath(path)) or "", source)
        return self._spans[path]

    def earlier_manifest(self, path: str) -> Manifest | None:
        """Returns the manifest as the revision has it, or None if it was absent or invalid there."""
        if path not in self._manifests:
            revision = self._revision
            self._manifests[path] = earlier.manifest_at(revision, path, self._resolve) if revision else None
        return self._manifests[path]

    def is_redeclared(self, entry: Entry) -> bool:
        """Tells whether the entry's declaration in the manifest differs from the revision's."""
        path = entry.manifest
        if self._revision is None or not self.is_changed(path):
            return False
        if path not in self._declarations:
            self._declarations[path] = earlier.declarations(self.earlier_manifest(path))
        return self._declarations[path].get(entry.name) != earlier.entry_settings(entry)
