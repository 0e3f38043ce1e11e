"""`check --changed`: the entries that a commit affects."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence

from kbuild.analysis.findings import Cause
from kbuild.checker.summary import Summary
from kbuild.config import DEFAULT_BASELINE, Config
from kbuild.lock.file import path_for
from kbuild.selection.choose import Selection
from kbuild.sources import changes
from kbuild.sources.changes import Changes
from kbuild.system.privacy import project_of


def _lacking_a_file(summary: Summary, is_in_git: bool) -> Iterator[str]:
    """Where git cannot be asked, nothing names a file that was deleted."""
    for diagnostic in summary.diagnostics:
        if diagnostic.code == "missing-source" or (diagnostic.kind is Cause.MISSING_HEADER and not is_in_git):
            yield from [diagnostic.entry] if diagnostic.entry else (entry.name for entry in summary.entries)


def revisions() -> list[str]:
    """The one before the change, and for a push the one after it."""
    start, end = (os.environ.get(f"PRE_COMMIT_{side}_REF") for side in ("FROM", "TO"))
    return [start, end] if start and end else ["HEAD"]


def changed_paths(named: Sequence[str], folder: str) -> set[str] | None:
    """pre-commit names no deleted file, link or submodule, so git is asked what differs. None means anything may."""
    paths = set(map(os.path.abspath, named))
    differing = changes.differing(folder, "...".join(revisions()))
    return paths or None if differing is None else paths | differing


def _users(summary: Summary, changed: Changes) -> Iterator[int]:
    return (index for path, indexes in summary.users.items() if changed.touch(path) for index in indexes)


def touches_all_of(manifest: str, changed: Changes, config: Config) -> bool:
    of_all = [config.baseline, os.path.join(config.root, "pyproject.toml"), config.absolute(DEFAULT_BASELINE)]
    return any(changed.touch(os.path.realpath(one)) for one in (manifest, path_for(manifest), *of_all) if one)


def affected(
    paths: set[str] | None, arches: Sequence[str], summaries: Mapping[str, Summary], config: Config
) -> Selection:
    changed = Changes(paths or ())
    result = Selection({}, set(), set(), arches)
    for path, summary in summaries.items():
        if paths is None or touches_all_of(path, changed, config):
            result.names[path] = {entry.name for entry in summary.entries}
            if not arches:
                result.whole.add(path)
        else:
            users = (summary.entries[index].name for index in _users(summary, changed))
            result.names[path] = {
                *users,
                *_lacking_a_file(summary, os.path.exists(os.path.join(project_of(path), ".git"))),
            }
    return result
