"""Writes the lock's link lines, which `project/lock/link_proofs.py` explains.

Two branches that edit different sources must change different parts of the file. So a new link line goes into the table
of a kernel that changes anyway, and a stale one stays until its own table changes. After a merge neither side's link
line is fresh, which is right: nothing has linked the two edits together.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from kbuild.cuda import releases
from kbuild.cuda.releases import Release
from kbuild.project.lock.file import Key
from kbuild.project.lock.freshness import Locks
from kbuild.project.lock.link_proofs import LinkProofs
from kbuild.project.lock.record import LockRecord, merge_bases
from kbuild.project.manifest.model import Entry


def _lines_for(proofs: Mapping[Entry, LockRecord], kernels: frozenset[str], locks: Locks) -> Iterator[LockRecord]:
    """Yields the link lines for the proofs of one link: one for each set of kernels that were linked."""
    entry = next(iter(proofs))
    basis = merge_bases([proof.basis for proof in proofs.values()])._replace(needs=())
    fingerprint = locks.fingerprinter.link_fingerprint(entry, basis, locks.links[entry.manifest])
    releases_by_gap: dict[frozenset[str], list[Release]] = defaultdict(list)
    for release in releases.union(proof.built for proof in proofs.values()):
        linked = {member.program for member, proof in proofs.items() if release in proof.built}
        releases_by_gap[kernels - linked].append(release)
    for gap, built in releases_by_gap.items():
        yield LockRecord(
            fingerprint.digest,
            releases.set_of(built),
            basis=basis,
            versions=fingerprint.versions,
            but=tuple(sorted(gap)),
        )


def _by_link(proofs: Mapping[Entry, LockRecord], locks: Locks) -> list[dict[Entry, LockRecord]]:
    groups: dict[object, dict[Entry, LockRecord]] = defaultdict(dict)
    for entry, proof in proofs.items():
        groups[(entry.manifest, entry.arch, *locks.links[entry.manifest].links_for(entry))][entry] = proof
    return list(groups.values())


def _is_fresh(key: Key, line: LockRecord, entries: Sequence[Entry], locks: Locks) -> bool:
    link_proofs = LinkProofs([(key, line)], locks.fingerprinter)
    return any(link_proofs.fresh_for(entry, locks.links[entry.manifest]).lines for entry in entries)


def update(
    records: dict[Key, LockRecord],
    changed: Sequence[Key],
    proofs: Mapping[Entry, LockRecord],
    entries: Sequence[Entry],
    locks: Locks,
) -> None:
    """Adds to one file's `records` the link lines that `proofs` need, and drops stale ones where that is harmless.

    `changed` are the lines that this run rewrites, and `entries` are all those of the file's manifests.
    """
    recorded = LinkProofs(records.items(), locks.fingerprinter)
    changed_tables = sorted({key.kernel for key in changed})
    new_lines = []
    for link_proofs in _by_link(proofs, locks):
        entry = next(iter(link_proofs))
        links = locks.links[entry.manifest]
        fresh = recorded.fresh_for(entry, links)
        if not any(proof.built - fresh.releases_of(member.program) for member, proof in link_proofs.items()):
            continue
        own_table = f"{Key.for_entry(entry).manifest}#"
        table = next((table for table in changed_tables if table.startswith(own_table)), own_table)
        entry_links = links.links_for(entry)
        candidates = frozenset[str]().union(*(link.kernels for link in entry_links))
        members = (links.entry_of(name, entry.arch) for name in candidates)
        kernels = frozenset(member.program for member in members if member and links.links_for(member) == entry_links)
        new_lines += [(table, entry.arch, line) for line in _lines_for(link_proofs, kernels, locks)]

    open_tables = {*changed_tables, *(table for table, _, _ in new_lines)}
    for key, line in list(records.items()):
        if key.linked_target and key.kernel in open_tables and not _is_fresh(key, line, entries, locks):
            del records[key]
    for table, arch, line in new_lines:
        keys = (Key.for_link(table, arch, number) for number in itertools.count(1))
        records[next(key for key in keys if key not in records)] = line
