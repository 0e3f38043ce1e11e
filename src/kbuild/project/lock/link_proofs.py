"""Finds the lock's lines that prove a link, apart from the lines of the sources that are linked.

Under `-rdc`, an entry's verdict rests on every kernel of its link. If its line said so, each edit would rewrite every
line. So that line covers only the entry's own inputs, and a *link line* says on which releases all the kernels were
linked, with exactly these inputs. The entry has a proof only where both hold.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from kbuild.cuda import releases
from kbuild.cuda.releases import ReleaseSet
from kbuild.project.lock.file import Key
from kbuild.project.lock.fingerprint import Fingerprinter
from kbuild.project.lock.record import LockRecord
from kbuild.project.manifest.linking import Links
from kbuild.project.manifest.model import Entry


class FreshLinks(NamedTuple):
    """Holds the link lines that are fresh for an entry's link."""

    lines: list[LockRecord]
    paths: frozenset[str]  # they cannot change unless one of these files or folders does

    def releases_of(self, kernel: str) -> ReleaseSet:
        """Returns the releases on which the kernel was linked."""
        return releases.union(line.built for line in self.lines if kernel not in line.but)


class LinkProofs:
    """Judges some link lines against the current inputs."""

    def __init__(self, records: Iterable[tuple[Key, LockRecord]], fingerprinter: Fingerprinter) -> None:
        self._fingerprinter = fingerprinter
        self._lines: dict[tuple[str, str], list[LockRecord]] = defaultdict(list)
        self._fresh: dict[object, FreshLinks] = {}
        for key, record in records:
            if key.linked_target:
                self._lines[key.manifest, key.linked_target].append(record)

    def fresh_for(self, entry: Entry, links: Links) -> FreshLinks:
        link = (entry.manifest, entry.arch, *links.links_for(entry))
        if link not in self._fresh:
            lines = []
            paths: set[str] = set()
            for line in self._lines[Key.for_entry(entry).manifest, entry.arch]:
                fingerprint = self._fingerprinter.link_fingerprint(entry, line.basis, links)
                paths |= fingerprint.paths
                if fingerprint.matches(line):
                    lines.append(line)
            self._fresh[link] = FreshLinks(lines, frozenset(paths))
        return self._fresh[link]
