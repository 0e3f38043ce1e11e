"""`check --changed`: the entries that a commit affects."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence

from kbuild.analysis.findings import Cause
from kbuild.checker.selecting import Selection
from kbuild.checker.summary import Summary
from kbuild.config import Config


def _lacking_a_file(summary: Summary) -> Iterator[str]:
    """A commit that deletes a file does not name it."""
    for diagnostic in summary.diagnostics:
        if diagnostic.code == "missing-source" or diagnostic.kind is Cause.MISSING_HEADER:
            yield from [diagnostic.entry] if diagnostic.entry else (entry.name for entry in summary.entries)


def affected(
    changed: Sequence[str], arches: Sequence[str], summaries: Mapping[str, Summary], config: Config
) -> Selection:
    paths = set(map(os.path.abspath, changed))
    real_paths = set(map(os.path.realpath, paths))
    is_all = config.document is not None and not paths.isdisjoint((config.document.path, config.baseline))
    result = Selection({}, set(), set(), arches)
    for path, summary in summaries.items():
        if is_all or path in paths:
            result.names[path] = {entry.name for entry in summary.entries}
            if not arches:
                result.whole.add(path)
        else:
            indexes = (index for file in real_paths for index in summary.users.get(file, ()))
            result.names[path] = {*(summary.entries[index].name for index in indexes), *_lacking_a_file(summary)}
    return result
