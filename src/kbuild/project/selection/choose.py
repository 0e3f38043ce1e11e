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
    names: dict[str, set[str]]  # for each manifest, the chosen entries
    whole: set[str]  # the manifests that were chosen with all their entries
    by_name: set[tuple[str, str]]  # the (manifest, name) of those that were asked for one by one
    arches: Sequence[str]

    def holds(self, manifest: str, name: str, arch: str) -> bool:
        return name in self.names.get(manifest, ()) and (not self.arches or arch in self.arches)

    def has(self, entry: Entry) -> bool:
        return self.holds(entry.manifest, entry.name, entry.arch)

    def touches(self, manifest: str) -> bool:
        """Tells whether the manifest was chosen, or any of its entries."""
        return bool(self.names.get(manifest)) or manifest in self.whole


def roots_of(config: Config) -> Sequence[str]:
    return config.paths or (os.getcwd(),)


class Request(NamedTuple):
    """What a command's arguments ask for."""

    selectors: Sequence[Selector]
    arches: Sequence[str]

    @classmethod
    def parse(cls, typed: Sequence[str], arches: Sequence[str], config: Config) -> Request:
        roots, valid_arches = roots_of(config), arguments.valid_arches(arches)
        return cls(arguments.resolve(typed or roots, roots, config.exclude), valid_arches)

    @property
    def manifests(self) -> list[str]:
        return list(dict.fromkeys(path for selector in self.selectors for path in selector.manifests))

    @property
    def files(self) -> set[str]:
        """Returns the sources and headers that were named for the entries that use them."""
        return {selector.file for selector in self.selectors if selector.file}


def _candidates(selector: Selector, listing: Listing) -> Mapping[str, str]:
    if not selector.file:
        return listing.arches
    return {name: listing.arches[name] for name in listing.users[selector.file]}


def _chosen_by(selector: Selector, listings: Mapping[str, Listing]) -> dict[str, Mapping[str, str]]:
    """Returns, for each manifest, the target of each entry that the selector picks."""
    found = {path: _candidates(selector, listings[path]) for path in selector.manifests if path in listings}
    if selector.file and not any(found.values()):
        raise arguments.unused_file(selector)
    if not found:
        raise arguments.no_manifest(selector)
    if not selector.pattern:
        return found
    names = arguments.match_names(selector, {name: arch for listed in found.values() for name, arch in listed.items()})
    return {path: {name: listed[name] for name in names & listed.keys()} for path, listed in found.items()}


def select(request: Request, listings: Mapping[str, Listing], foreign: Mapping[str, ForeignFileError]) -> Selection:
    """Chooses among the listed entries. A `foreign` file is an error only if it was named."""
    selection = Selection(defaultdict(set), set(), set(), request.arches)
    present: set[str] = set()
    for selector in request.selectors:
        if not selector.searched and selector.manifests[0] in foreign:
            raise foreign[selector.manifests[0]]
        for path, arches in _chosen_by(selector, listings).items():
            present.update(arches.values())
            selection.names[path].update(arches)
            if not (selector.pattern or selector.file or request.arches):
                selection.whole.add(path)
            if selector.pattern and not is_glob(selector.pattern):
                selection.by_name.update((path, name) for name in arches)
    if request.arches and present.isdisjoint(request.arches):
        raise arguments.no_such_arch(request.arches, present)
    return selection


class Picked(NamedTuple):
    entries: list[Entry]
    manifests: dict[str, Manifest]
    by_name: set[tuple[str, str]]

    @property
    def documents(self) -> dict[str, Document]:
        return {path: manifest.document for path, manifest in self.manifests.items()}


def pick(typed: Sequence[str], arches: Sequence[str], config: Config) -> Picked:
    """Selects entries and loads them, for the commands that do more than report on them."""
    request, opened = Request.parse(typed, arches, config), Manifests(config)
    opened.load(request.manifests)
    chosen = select(request, opened.listings(request.files), opened.foreign)
    manifests = {path: opened.loaded[path].manifest for path in sorted(chosen.names) if chosen.touches(path)}
    entries = [entry for manifest in manifests.values() for entry in manifest.entries if chosen.has(entry)]
    return Picked(entries, manifests, chosen.by_name)
