"""Decides which entries have a proof that holds for their current inputs."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from kbuild.project.lock import file
from kbuild.project.lock.file import Key, Lock
from kbuild.project.lock.fingerprint import Fingerprinter
from kbuild.project.lock.link_proofs import LinkProofs
from kbuild.project.lock.record import Fault, LockRecord, merge_bases
from kbuild.project.manifest.linking import Links
from kbuild.project.manifest.model import Entry, Manifest
from kbuild.project.sources import layout
from kbuild.project.sources.includes import Scanner
from kbuild.system.enums import StrEnum


class Freshness(StrEnum):
    """Says whether the lock has a proof for an entry, and whether that proof still holds."""

    NO_LOCK = "no lock"
    ABSENT = "absent"
    STALE = "stale"
    FRESH = "fresh"


class LockStatus(NamedTuple):
    """Holds an entry's status in the lock, and its record if it has one."""

    freshness: Freshness
    recorded: LockRecord | None = None
    paths: frozenset[str] = frozenset()  # the status cannot change unless one of these files or folders does

    @property
    def fresh(self) -> LockRecord | None:
        """Returns the record if it is fresh, or else None."""
        return self.recorded if self.freshness is Freshness.FRESH else None


UNLOCKED = LockStatus(Freshness.NO_LOCK)


class Locks:
    """Reads the lock files of one run, each once, and judges entries against them."""

    def __init__(self, scanner: Scanner, manifests: Iterable[Manifest]) -> None:
        self.fingerprinter = Fingerprinter(scanner)
        self.links = {manifest.path: Links(manifest) for manifest in manifests}
        self._reader = scanner.reader
        self._files: dict[str, Lock | None] = {}
        self._link_proofs: dict[str, LinkProofs] = {}

    def lock_for(self, manifest: str) -> Lock | None:
        """Returns the lock in the manifest's folder, or None if there is none."""
        path = file.path_for(manifest)
        if path not in self._files:
            self._reader.look(path)
            self._files[path] = file.read(path)
        return self._files[path]

    def anchored(self, entry: Entry, fault: Fault) -> Fault:
        """Returns the fault with the anchor of its place in the current source."""
        if fault.at and (source := self._reader.text_of(entry.locate(fault.at.path))):
            return fault._replace(anchor=layout.anchor(source, fault.at.line, fault.at.column))
        return fault

    def _relocate(self, entry: Entry, fault: Fault) -> Fault:
        """Updates the fault's line and column. A change of layout keeps a proof fresh, but may move its code."""
        if not fault.at or not fault.anchor:
            return fault
        if self.anchored(entry, fault) == fault:
            return fault
        source = self._reader.text_of(entry.locate(fault.at.path))
        position = layout.locate_anchor(source, fault.anchor) if source else None
        if position is None:
            return fault
        line, column = position
        return fault._replace(at=fault.at._replace(line=line, column=column))

    def _with_link(
        self, entry: Entry, recorded: LockRecord, link_proofs: LinkProofs
    ) -> tuple[LockRecord, frozenset[str]]:
        """Cuts an unlinked record's builds down to those that were linked too. Also returns the paths that decide."""
        fresh_links = link_proofs.fresh_for(entry, self.links[entry.manifest])
        built = recorded.built & fresh_links.releases_of(entry.program)
        basis = merge_bases([recorded.basis, *(line.basis for line in fresh_links.lines)])
        return recorded._replace(built=built, basis=basis), fresh_links.paths

    def judge(self, entry: Entry, recorded: LockRecord, link_proofs: LinkProofs) -> LockStatus:
        """Compares a record with the entry's current inputs."""
        if recorded.unlinked:
            fingerprint = self.fingerprinter.own_fingerprint(entry, recorded.basis)
        else:
            fingerprint = self.fingerprinter.fingerprint(entry, recorded.basis, self.links[entry.manifest])
        paths = frozenset(fingerprint.paths)
        if not fingerprint.matches(recorded):
            return LockStatus(Freshness.STALE, recorded, paths)
        proof = recorded
        if recorded.unlinked:
            proof, link_paths = self._with_link(entry, recorded, link_proofs)
            paths |= link_paths
            if not proof.built:
                return LockStatus(Freshness.STALE, recorded, paths)
        faults = tuple(self._relocate(entry, fault) for fault in proof.faults)
        return LockStatus(Freshness.FRESH, proof._replace(faults=faults), paths)

    def status(self, entry: Entry) -> LockStatus:
        """Looks the entry up in its lock, and judges the record. A damaged lock counts as no lock."""
        lock = self.lock_for(entry.manifest)
        if lock is None or lock.damage:
            return UNLOCKED
        recorded = lock.records.get(Key.for_entry(entry))
        if recorded is None:
            return LockStatus(Freshness.ABSENT)
        if entry.root not in self._link_proofs:
            self._link_proofs[entry.root] = LinkProofs(lock.records.items(), self.fingerprinter)
        return self.judge(entry, recorded, self._link_proofs[entry.root])
