"""Finds the `.cu` files that lie among a project's sources, and that no entry lists or includes."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping

from kbuild.checking.rules.diagnostic import Diagnostic
from kbuild.checking.summary import Summary
from kbuild.project.config import Config
from kbuild.project.manifest.search import is_excluded
from kbuild.project.sources.location import Location
from kbuild.project.sources.tree import sources_under
from kbuild.system import files
from kbuild.system.privacy import Boundary


def find_unlisted_sources(summaries: Mapping[str, Summary], config: Config) -> Iterator[Diagnostic]:
    """Reports each unlisted source. `summaries` must cover all the manifests that could list one."""
    manifest_by_folder = {}
    used_paths: set[str] = set()
    for manifest, summary in summaries.items():
        used_paths.update(summary.users)
        for folder in summary.source_dirs:
            manifest_by_folder[os.path.join(folder, "")] = manifest
    last_searched = None
    for folder, manifest in sorted(manifest_by_folder.items()):
        # The search is recursive, and a folder sorts just before its subfolders.
        if last_searched and folder.startswith(last_searched):
            continue
        if not Boundary.around(manifest).may_quote(folder):
            continue
        last_searched = folder
        for path in sources_under(os.path.dirname(folder), (".cu",)):
            if not is_excluded(path, config.exclude) and os.path.realpath(path) not in used_paths:
                headline = f"no entry lists {files.display_path(path)}"
                fix = "run `kbuild init --update`, or exclude it"
                yield Diagnostic.create("unlisted-source", headline, manifest, None, Location(path, 1, 1, 0), fix=fix)
