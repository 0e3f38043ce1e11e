"""A selection as whole entries, for the commands that do more than report on them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from kbuild.config import Config
from kbuild.manifest import selection
from kbuild.manifest.load import ForeignFileError, load
from kbuild.manifest.model import Entry, Manifest
from kbuild.manifest.selection import Selector


class Picked(NamedTuple):
    entries: list[Entry]
    manifests: dict[str, Manifest]
    by_name: set[tuple[str, str]]  # the (manifest, name) of those that were asked for one by one


def _users(selector: Selector, config: Config) -> set[tuple[str, str]]:
    from kbuild.checker import run

    return {(entry.manifest, entry.name) for entry in run.check([selector.text], (), config).entries}


def pick(arguments: Sequence[str], arches: Sequence[str], config: Config) -> Picked:
    roots = config.paths or (".",)
    wanted = selection.valid_arches(arches)
    manifests: dict[str, Manifest] = {}
    chosen: set[tuple[str, str]] = set()
    by_name = set()
    for selector in selection.resolve(arguments or roots, config.paths or (config.root,), config.exclude):
        users = _users(selector, config) if selector.file else set()
        for path in {path for path, _ in users} or selector.manifests:
            try:
                manifests[path] = manifests.get(path) or load(path)
            except ForeignFileError:
                if not selector.searched:
                    raise
        if not any(path in manifests for path in selector.manifests):
            raise selection.no_manifest(selector)
        entries = [entry for path in selector.manifests if path in manifests for entry in manifests[path].entries]
        if selector.pattern and not users:
            names = selection.match_names(selector, {entry.name: entry.arch for entry in entries})
            entries = [entry for entry in entries if entry.name in names]
        found = users or {(entry.manifest, entry.name) for entry in entries}
        chosen |= found
        by_name |= found if selector.pattern and not selection.is_glob(selector.pattern) else set()
    entries = [e for path in sorted(manifests) for e in manifests[path].entries if (path, e.name) in chosen]
    kept = [entry for entry in entries if not wanted or entry.arch in wanted]
    if wanted and not kept:
        raise selection.no_such_arch(wanted, {entry.arch for entry in entries})
    return Picked(kept, manifests, by_name)
