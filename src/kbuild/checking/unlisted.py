"""The `.cu` files that lie among a project's sources, and that nothing checks."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping

from kbuild.checking.rules.diagnostic import Diagnostic
from kbuild.checking.summary import Summary
from kbuild.project.config import Config
from kbuild.project.manifest.search import excluded
from kbuild.project.sources.location import Location
from kbuild.project.sources.tree import sources_under
from kbuild.system import files
from kbuild.system.privacy import Boundary


def findings(summaries: Mapping[str, Summary], config: Config) -> Iterator[Diagnostic]:
    """The summaries are of all the manifests that could list them."""
    homes = {os.path.join(folder, ""): path for path, known in summaries.items() for folder in known.source_dirs}
    used, searched = set[str]().union(*(known.users for known in summaries.values())), None
    for folder, manifest in sorted(homes.items()):
        if (searched and folder.startswith(searched)) or not Boundary.around(manifest).holds(folder):
            continue
        searched = folder
        for path in sources_under(os.path.dirname(folder), (".cu",)):
            if not excluded(path, config.exclude) and os.path.realpath(path) not in used:
                headline, fix = f"no entry lists {files.shown(path)}", "run `kbuild init --update`, or exclude it"
                yield Diagnostic.of("unlisted-source", headline, manifest, None, Location(path, 1, 1, 0), fix=fix)
