"""Chooses the entries that the arguments name."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from kbuild.project.config import Config
from kbuild.project.manifest.document import Document
from kbuild.project.manifest.globs import is_glob
from kbuild.project.manifest.load import ForeignFileError
from kbuild.project.manifest.model import Entry, Manifest
from kbuild.project.selection import arguments
from kbuild.project.selection.arguments import Selector
from kbuild.project.selection.manifests import Listing, Manifests


class Selection(NamedTuple):
    """Holds the names of the chosen entries, and the targets that `--arch` narrows them to."""

    names: dict[str, set[str]]  # for each manifest, the chosen entries
    whole_manifests: set[str]  # the manifests that were chosen with all their entries
    by_name: set[tuple[str, str]]  # the (manifest, name) of each entry that was asked for by name, not by a glob
    arches: Sequence[str]

    def holds(self, manifest: str, name: str, arch: str) -> bool:
        """Tells whether the entry of this manifest, name and target was chosen."""
        if self.arches and arch not in self.arches:
            return False
        return name in self.names.get(manifest, ())

    def has(self, entry: Entry) -> bool:
        return self.holds(entry.manifest, entry.name, entry.arch)

    def touches(self, manifest: str) -> bool:
        """Tells whether the manifest was chosen, or any of its entries."""
        return bool(self.names.get(manifest)) or manifest in self.whole_manifests


def roots_of(config: Config) -> Sequence[str]:
    """Returns the paths that a command covers when it has no arguments."""
    return config.paths or (os.getcwd(),)


class Request(NamedTuple):
    """Holds what a command's arguments ask for."""

    selectors: Sequence[Selector]
    arches: Sequence[str]

    @classmethod
    def parse(cls, typed: Sequence[str], arches: Sequence[str], config: Config) -> Request:
        roots = roots_of(config)
        valid_arches = arguments.valid_arches(arches)
        return cls(arguments.resolve(typed or roots, roots, config.exclude), valid_arches)

    @property
    def manifests(self) -> list[str]:
        return list(dict.fromkeys(path for selector in self.selectors for path in selector.manifests))

    @property
    def files(self) -> set[str]:
        """Returns the sources and headers that were named for the entries that use them."""
        return {selector.file for selector in self.selectors if selector.file}


def _candidates(selector: Selector, listing: Listing) -> Mapping[str, str]:
    """Returns the target of each entry that the selector's path covers, by name."""
    if not selector.file:
        return listing.arches
    return {name: listing.arches[name] for name in listing.users[selector.file]}


def _chosen_by(selector: Selector, listings: Mapping[str, Listing]) -> dict[str, Mapping[str, str]]:
    """Returns, for each manifest, the target of each entry that the selector picks."""
    candidates = {path: _candidates(selector, listings[path]) for path in selector.manifests if path in listings}
    if selector.file and not any(candidates.values()):
        raise arguments.unused_file_error(selector)
    if not candidates:
        raise arguments.no_manifest_error(selector)
    if not selector.pattern:
        return candidates
    arch_by_name: dict[str, str] = {}
    for arches in candidates.values():
        arch_by_name.update(arches)
    names = arguments.match_names(selector, arch_by_name)
    return {path: {name: arches[name] for name in names & arches.keys()} for path, arches in candidates.items()}


def select(request: Request, listings: Mapping[str, Listing], foreign: Mapping[str, ForeignFileError]) -> Selection:
    """Chooses among the listed entries. A `foreign` file is an error only if it was named."""
    selection = Selection(defaultdict(set), set(), set(), request.arches)
    present_arches: set[str] = set()
    for selector in request.selectors:
        if not selector.searched and selector.manifests[0] in foreign:
            raise foreign[selector.manifests[0]]
        for path, arches in _chosen_by(selector, listings).items():
            present_arches.update(arches.values())
            selection.names[path].update(arches)
            if not (selector.pattern or selector.file or request.arches):
                selection.whole_manifests.add(path)
            if selector.pattern and not is_glob(selector.pattern):
                selection.by_name.update((path, name) for name in arches)
    if request.arches and present_arches.isdisjoint(request.arches):
        raise arguments.no_such_arch_error(request.arches, present_arches)
    return selection


class LoadedSelection(NamedTuple):
    """Holds the chosen entries, and their loaded manifests."""

    entries: list[Entry]
    manifests: dict[str, Manifest]
    by_name: set[tuple[str, str]]

    @property
    def documents(self) -> dict[str, Document]:
        return {path: manifest.document for path, manifest in self.manifests.items()}


def pick(typed: Sequence[str], arches: Sequence[str], config: Config) -> LoadedSelection:
    """Selects entries and loads them, for the commands that do more than report on them."""
    request = Request.parse(typed, arches, config)
    loader = Manifests(config)
    loader.load(request.manifests)
    selection = select(request, loader.listings(request.files), loader.foreign)
    manifests = {path: loader.loaded[path].manifest for path in sorted(selection.names) if selection.touches(path)}
    entries: list[Entry] = []
    for manifest in manifests.values():
        entries += filter(selection.has, manifest.entries)
    return LoadedSelection(entries, manifests, selection.by_name)
