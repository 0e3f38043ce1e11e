"""Orders the entries that `check --budget` has to read, so that the likeliest to fail come first."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Hashable, Sequence

from kbuild.checking.commit import Commit
from kbuild.errors import SelectionError
from kbuild.project.changes import Change, ChangeFinder
from kbuild.project.dependencies.known import Resolver
from kbuild.project.lock.fingerprint import Fingerprinter
from kbuild.project.manifest.model import Entry
from kbuild.project.ranking import ChangeRanker
from kbuild.project.revisions import Revision
from kbuild.project.sources.includes import Scanner
from kbuild.project.sources.reader import Reader
from kbuild.system.privacy import project_of


def _open_revision(repository: str, name: str) -> Revision | None:
    try:
        return Revision(repository, name)
    except SelectionError:
        return None


def _group_by_kernel(entries: Sequence[Entry]) -> list[list[Entry]]:
    """Groups the entries that differ only in their target. They use the same files, and are read together."""
    kernels: dict[Hashable, list[Entry]] = defaultdict(list)
    for entry in entries:
        kernels[entry.manifest, entry.sources, entry.flags, entry.include_dirs, entry.depends].append(entry)
    return list(kernels.values())


def _change_of(kernel: Sequence[Entry], finder: ChangeFinder) -> Change:
    """Describes how the commit changes the files and the declaration of one kernel's entries."""
    first_entry = kernel[0]
    changed_files = finder.changed_files(first_entry)
    changed_sources = changed_files.intersection(first_entry.locate(source.path) for source in first_entry.sources)
    is_direct = bool(changed_sources) or any(map(finder.is_redeclared, kernel))
    return Change(is_direct, {path: finder.spans(path) for path in sorted(changed_files - changed_sources)})


def reading_order(
    entries: Sequence[Entry],
    commit: Commit,
    reader: Reader,
    resolve: Resolver | None = None,
    *,
    affected_only: bool = False,
) -> list[Entry]:
    """Returns the entries in the order to read them. `affected_only` drops entries that the commit cannot affect."""
    # `check` takes CUDA's headers from the tables, so no file in a toolkit can change its result.
    fingerprinter = Fingerprinter(Scanner(reader), scans_toolkits=False)

    @functools.cache
    def finder_for(repository: str) -> ChangeFinder:
        return ChangeFinder(commit.changes, fingerprinter, _open_revision(repository, commit.base), resolve)

    # A kernel's first entry stands for all its entries.
    changes = {}
    kernels = {}
    for kernel in _group_by_kernel(entries):
        first_entry = kernel[0]
        finder = finder_for(project_of(first_entry.manifest))
        if affected_only:
            may_be_affected = commit.touches_all_of(first_entry.manifest) or finder.may_use_a_change(first_entry)
            if not may_be_affected:
                continue
        changes[first_entry] = _change_of(kernel, finder)
        kernels[first_entry] = kernel
    # The kernels that the ranker leaves out stay in the order of their paths, because neighbours share headers.
    order = dict.fromkeys([*ChangeRanker(changes, fingerprinter).entries(), *changes])
    return [entry for first_entry in order for entry in kernels[first_entry]]
