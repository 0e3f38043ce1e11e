"""Which entries have a proof that holds for their inputs as they are now."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from kbuild.project.lock import file
from kbuild.project.lock.file import Key, Lock
from kbuild.project.lock.fingerprint import Fingerprinter
from kbuild.project.lock.record import Fault, Recorded
from kbuild.project.manifest.linking import Links
from kbuild.project.manifest.model import Entry, Manifest
from kbuild.project.sources import layout
from kbuild.project.sources.includes import Scanner
from kbuild.system.enums import Word


class Freshness(Word):
    NO_LOCK = "no lock"
    ABSENT = "absent"
    STALE = "stale"
    FRESH = "fresh"


class Standing(NamedTuple):
    freshness: Freshness
    recorded: Recorded | None = None
    paths: frozenset[str] = frozenset()  # it stays the same for as long as these do

    @property
    def fresh(self) -> Recorded | None:
        return self.recorded if self.freshness is Freshness.FRESH else None


UNLOCKED = Standing(Freshness.NO_LOCK)


class Locks:
    """The lock files of one run."""

    def __init__(self, scanner: Scanner, manifests: Iterable[Manifest]) -> None:
        self.fingerprinter = Fingerprinter(scanner)
        self.links = {manifest.path: Links(manifest) for manifest in manifests}
        self._reader = scanner.reader
        self._files: dict[str, Lock | None] = {}

    def beside(self, manifest: str) -> Lock | None:
        path = file.path_for(manifest)
        if path not in self._files:
            self._reader.look(path)
            self._files[path] = file.read(path)
        return self._files[path]

    def anchored(self, entry: Entry, fault: Fault) -> Fault:
        if fault.at and (source := self._reader.text_of(entry.locate(fault.at.path))):
            return fault._replace(anchor=layout.anchor(source, fault.at.line, fault.at.column))
        return fault

    def _on_its_line(self, entry: Entry, fault: Fault) -> Fault:
        """A fresh proof's code may have moved."""
        if not (fault.at and fault.anchor) or self.anchored(entry, fault) == fault:
            return fault
        source = self._reader.text_of(entry.locate(fault.at.path))
        moved = source and layout.place(source, fault.anchor)
        return fault._replace(at=fault.at._replace(line=moved[0], column=moved[1])) if moved else fault

    def judge(self, entry: Entry, recorded: Recorded) -> Standing:
        """A dependency that is not installed, as in a hook's bare environment, is taken to be the recorded one."""
        fingerprint = self.fingerprinter.of(entry, recorded.basis, self.links[entry.manifest])
        here = fingerprint.versions
        has_moved = any(here.get(name, version) != version for name, version in recorded.versions.items())
        is_fresh = fingerprint.digest == recorded.inputs and not has_moved
        if is_fresh:
            recorded = recorded._replace(faults=tuple(self._on_its_line(entry, one) for one in recorded.faults))
        return Standing(Freshness.FRESH if is_fresh else Freshness.STALE, recorded, frozenset(fingerprint.paths))

    def standing(self, entry: Entry) -> Standing:
        if (lock := self.beside(entry.manifest)) is None or lock.damage:
            return UNLOCKED
        recorded = lock.records.get(Key.of(entry))
        return self.judge(entry, recorded) if recorded else Standing(Freshness.ABSENT)
