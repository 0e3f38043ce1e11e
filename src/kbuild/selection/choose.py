"""Chooses the entries that the arguments name."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from kbuild.config import Config
from kbuild.manifest.document import Document
from kbuild.manifest.globs import is_glob
from kbuild.manifest.model import Entry, Manifest
from kbuild.selection import arguments
from kbuild.selection.arguments import Selector
from kbuild.selection.manifests import Manifests, Targets


class Selection(NamedTuple):
    names: dict[str, set[str]]  # for each manifest, the chosen entries
    whole: set[str]  # the manifests that were chosen with all their entries
    by_name: set[tuple[str, str]]  # the (manifest, name) of those that were asked for one by one
    arches: Sequence[str]

    def holds(self, manifest: str, name: str, arch: str) -> bool:
        return name in self.names.get(manifest, ()) and (not self.arches or arch in self.arches)


def roots_of(config: Config) -> Sequence[str]:
    return config.paths or (os.getcwd(),)


def _chosen_by(selector: Selector, opened: Manifests) -> dict[str, Targets]:
    ours = opened.open(selector.manifests)
    if not ours and not selector.searched:
        raise opened.foreign[selector.manifests[0]]
    found = {path: opened.targets(path, selector.file) for path in ours}
    if selector.file and not any(found.values()):
        raise arguments.unused_file(selector)
    if not ours:
        raise arguments.no_manifest(selector)
    if not selector.pattern:
        return found
    names = arguments.match_names(selector, {name: arch for listed in found.values() for name, arch in listed.items()})
    return {path: {name: listed[name] for name in names & listed.keys()} for path, listed in found.items()}


def select(typed: Sequence[str], arches: Sequence[str], config: Config, opened: Manifests) -> Selection:
    roots = roots_of(config)
    result = Selection(defaultdict(set), set(), set(), arguments.valid_arches(arches))
    present: set[str] = set()
    for selector in arguments.resolve(typed or roots, roots, config.exclude):
        for path, targets in _chosen_by(selector, opened).items():
            present.update(targets.values())
            result.names[path].update(targets)
            if not (selector.pattern or selector.file or arches):
                result.whole.add(path)
            if selector.pattern and not is_glob(selector.pattern):
                result.by_name.update((path, name) for name in targets)
    if result.arches and present.isdisjoint(result.arches):
        raise arguments.no_such_arch(result.arches, present)
    return result


class Picked(NamedTuple):
    entries: list[Entry]
    manifests: dict[str, Manifest]
    by_name: set[tuple[str, str]]

    @property
    def documents(self) -> dict[str, Document]:
        return {path: manifest.document for path, manifest in self.manifests.items()}


def pick(typed: Sequence[str], arches: Sequence[str], config: Config) -> Picked:
    """A selection as whole entries, for the commands that do more than report on them."""
    opened = Manifests(config)
    chosen = select(typed, arches, config, opened)
    manifests = {
        path: opened.manifest(path) for path in sorted(chosen.names) if chosen.names[path] or path in chosen.whole
    }
    entries = (entry for manifest in manifests.values() for entry in manifest.entries)
    return Picked([one for one in entries if chosen.holds(one.manifest, one.name, one.arch)], manifests, chosen.by_name)
