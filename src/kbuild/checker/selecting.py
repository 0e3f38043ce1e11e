"""From a command's arguments to entries. Every command selects here."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from kbuild.checker import summary, users
from kbuild.checker.pace import UNHURRIED, Pace
from kbuild.checker.summary import Summary
from kbuild.config import Config
from kbuild.external.known import Resolver
from kbuild.manifest import selection
from kbuild.manifest.document import Document
from kbuild.manifest.globs import is_glob
from kbuild.manifest.load import ForeignFileError, load
from kbuild.manifest.model import Entry, Manifest
from kbuild.manifest.selection import Selector
from kbuild.sources.includes import Scanner
from kbuild.system import files

Targets = dict[str, str]  # for each entry's name, its target


class Shelf:
    """The manifests of one run. One whose remembered summary holds is loaded only if it is asked for."""

    def __init__(self, config: Config, pace: Pace = UNHURRIED) -> None:
        self._pace = pace
        self.resolve = Resolver(config.dependencies)
        self.summaries: dict[str, Summary] = {}
        self.loaded: dict[str, tuple[Manifest, str | None]] = {}  # with the stamp from before it was read
        self.foreign: dict[str, ForeignFileError] = {}
        self._scanner = Scanner()

    def manifest(self, path: str) -> Manifest:
        if path not in self.loaded:
            stamp = files.stamp(path)
            self.loaded[path] = (load(path, self.resolve), stamp)
        return self.loaded[path][0]

    def open(self, paths: Iterable[str], *, recall: bool) -> list[str]:
        """Returns those that are ours."""
        paths = list(paths)
        for path in paths:
            if path in self.summaries or path in self.foreign:
                continue
            if recall and path not in self.loaded and (known := summary.recall(path, self.resolve)):
                self.summaries[path] = known
                continue
            try:
                self.manifest(path)
            except ForeignFileError as error:
                self.foreign[path] = error
        return [path for path in paths if path not in self.foreign]

    def targets(self, path: str, using: str = "") -> Targets:
        """Of all its entries, or of those that use a file."""
        if known := self.summaries.get(path):
            results = [known.entries[index] for index in known.users.get(using, ())] if using else known.entries
            return {result.name: result.arch for result in results}
        entries = self.manifest(path).entries
        return {
            entry.name: entry.arch
            for entry in (users.among(entries, using, self._scanner, self._pace) if using else entries)
        }


class Selection(NamedTuple):
    names: dict[str, set[str]]  # for each manifest, the chosen entries
    whole: set[str]  # the manifests that were chosen with all their entries
    by_name: set[tuple[str, str]]  # the (manifest, name) of those that were asked for one by one
    arches: Sequence[str]

    def holds(self, manifest: str, name: str, arch: str) -> bool:
        return name in self.names.get(manifest, ()) and (not self.arches or arch in self.arches)


def roots_of(config: Config) -> Sequence[str]:
    return config.paths or (os.getcwd(),)


def _chosen_by(selector: Selector, shelf: Shelf, recall: bool) -> dict[str, Targets]:
    ours = shelf.open(selector.manifests, recall=recall or bool(selector.file))
    if not ours and not selector.searched:
        raise shelf.foreign[selector.manifests[0]]
    found = {path: shelf.targets(path, selector.file) for path in ours}
    if selector.file and not any(found.values()):
        raise selection.unused_file(selector)
    if not ours:
        raise selection.no_manifest(selector)
    if not selector.pattern:
        return found
    names = selection.match_names(selector, {name: arch for listed in found.values() for name, arch in listed.items()})
    return {path: {name: listed[name] for name in names & listed.keys()} for path, listed in found.items()}


def select(arguments: Sequence[str], arches: Sequence[str], config: Config, shelf: Shelf, *, recall: bool) -> Selection:
    """With `recall`, remembered summaries stand in for manifests."""
    roots = roots_of(config)
    result = Selection(defaultdict(set), set(), set(), selection.valid_arches(arches))
    present: set[str] = set()
    for selector in selection.resolve(arguments or roots, roots, config.exclude):
        for path, targets in _chosen_by(selector, shelf, recall).items():
            present.update(targets.values())
            result.names[path].update(targets)
            if not (selector.pattern or selector.file or arches):
                result.whole.add(path)
            if selector.pattern and not is_glob(selector.pattern):
                result.by_name.update((path, name) for name in targets)
    if result.arches and present.isdisjoint(result.arches):
        raise selection.no_such_arch(result.arches, present)
    return result


class Picked(NamedTuple):
    entries: list[Entry]
    manifests: dict[str, Manifest]
    by_name: set[tuple[str, str]]

    @property
    def documents(self) -> dict[str, Document]:
        return {path: manifest.document for path, manifest in self.manifests.items()}


def pick(arguments: Sequence[str], arches: Sequence[str], config: Config) -> Picked:
    """A selection as whole entries, for the commands that do more than report on them."""
    shelf = Shelf(config)
    chosen = select(arguments, arches, config, shelf, recall=False)
    manifests = {
        path: shelf.manifest(path) for path in sorted(chosen.names) if chosen.names[path] or path in chosen.whole
    }
    entries = (entry for manifest in manifests.values() for entry in manifest.entries)
    return Picked([one for one in entries if chosen.holds(one.manifest, one.name, one.arch)], manifests, chosen.by_name)
