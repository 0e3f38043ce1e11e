"""`check --budget`: which of the entries that are not remembered to read, and which first."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Hashable, Sequence

from kbuild.checker import earlier
from kbuild.checker.telling import Change, Telling
from kbuild.errors import SelectionError
from kbuild.external.known import Resolver
from kbuild.lock.fingerprint import Fingerprinter
from kbuild.manifest.model import Entry
from kbuild.reading.units import Units
from kbuild.sources.changes import Changes, Revision, changed_spans
from kbuild.sources.includes import Scanner
from kbuild.sources.reader import Reader
from kbuild.system.privacy import project_of


class Priority:
    def __init__(
        self, changed: Changes, base: str, is_wanted: Callable[[Entry, bool], bool], resolve: Resolver | None = None
    ) -> None:
        """`base` is the revision before the change. `is_wanted` is told whether the entry may use a changed file."""
        self._is_touched = functools.cache(lambda path: changed.touch(os.path.realpath(path)))
        self._base = base
        self._is_wanted = is_wanted
        self._resolve = resolve
        self._revisions: dict[str, Revision | None] = {}
        self._declarations: dict[str, dict[str, list[object]]] = {}
        self._spans: dict[str, Sequence[range]] = {}
        self.chosen: list[Entry] = []

    def _revision(self, manifest: str) -> Revision | None:
        if (top := project_of(manifest)) not in self._revisions:
            self._revisions[top] = None
            with contextlib.suppress(SelectionError):
                self._revisions[top] = Revision(top, self._base)
        return self._revisions[top]

    def _where(self, path: str, manifest: str, reader: Reader) -> Sequence[range]:
        if path not in self._spans:
            self._spans[path] = ()
            if (revision := self._revision(manifest)) and (source := reader.text_of(path)):
                self._spans[path] = changed_spans(revision.text(os.path.realpath(path)) or "", source)
        return self._spans[path]

    def _is_declared_anew(self, entry: Entry) -> bool:
        if not (self._is_touched(path := entry.manifest) and (revision := self._revision(path))):
            return False
        if path not in self._declarations:
            self._declarations[path] = earlier.declarations(earlier.manifest_at(revision, path, self._resolve))
        return self._declarations[path].get(entry.name) != earlier.declared(entry)

    def choose(self, entries: Sequence[Entry], reader: Reader) -> list[Entry]:
        """Entries that differ only in their target are read together, so the first stands for all."""
        kernels: dict[Hashable, list[Entry]] = {}
        for entry in entries:
            kernels.setdefault(
                (entry.manifest, entry.sources, entry.flags, entry.include_dirs, entry.depends), []
            ).append(entry)
        fingerprinter, units, changes, wanted = Fingerprinter(Scanner(reader)), Units(reader), {}, {}
        for first, *others in kernels.values():
            closure = fingerprinter.scanned(first)
            touched = set(filter(self._is_touched, closure.tried | units.named_files(first)))
            if listed := [one for one in (first, *others) if self._is_wanted(one, bool(touched) or closure.computed)]:
                own = touched.intersection(first.locate(source.path) for source in first.sources)
                spans = {path: self._where(path, first.manifest, reader) for path in sorted(touched - own)}
                is_its_own = bool(own) or any(map(self._is_declared_anew, listed))
                changes[first], wanted[first] = Change(is_its_own, spans), listed
        telling = Telling(changes, fingerprinter)
        # The rest go by path, as neighbours share their headers.
        self.chosen = [one for first in dict.fromkeys([*telling.entries(), *changes]) for one in wanted[first]]
        return self.chosen
