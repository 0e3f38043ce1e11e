"""Orders the entries that `check --budget` has to read, so that the likeliest to fail come first."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence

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


def _revision(repository: str, name: str) -> Revision | None:
    try:
        return Revision(repository, name)
    except SelectionError:
        return None


def _by_kernel(entries: Sequence[Entry]) -> list[list[Entry]]:
    """Groups the entries that differ only in their target. They use the same files, and are read together."""
    kernels: dict[Hashable, list[Entry]] = defaultdict(list)
    for entry in entries:
        kernels[entry.manifest, entry.sources, entry.flags, entry.include_dirs, entry.depends].append(entry)
    return list(kernels.values())


def _change_of(kernel: Sequence[Entry], finder: ChangeFinder) -> Change:
    first = kernel[0]
    changed = finder.changed_files(first)
    sources = changed.intersection(first.locate(source.path) for source in first.sources)
    is_direct = bool(sources) or any(map(finder.is_redeclared, kernel))
    return Change(is_direct, {path: finder.spans(path) for path in sorted(changed - sources)})


def reading_order(
    entries: Sequence[Entry],
    commit: Commit,
    reader: Reader,
    resolve: Resolver | None = None,
    *,
    affected_only: bool = False,
) -> list[Entry]:
    """Returns the entries in the order to read them. `affected_only` drops those that cannot use the commit."""
    fingerprinter = Fingerprinter(Scanner(reader))
    finder_in: Callable[[str], ChangeFinder] = functools.cache(
        lambda repository: ChangeFinder(commit.changes, fingerprinter, _revision(repository, commit.base), resolve)
    )
    changes, kernels = {}, {}
    for kernel in _by_kernel(entries):
        first = kernel[0]
        finder = finder_in(project_of(first.manifest))
        if not affected_only or commit.touches_all_of(first.manifest) or finder.may_use_a_change(first):
            changes[first] = _change_of(kernel, finder)
            kernels[first] = kernel
    # The rest go by path, as neighbours share their headers.
    order = dict.fromkeys([*ChangeRanker(changes, fingerprinter).entries(), *changes])
    return [entry for first in order for entry in kernels[first]]
