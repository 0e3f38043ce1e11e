"""`check --changed`: the entries that a commit affects."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence

from kbuild.analysis.findings import Cause
from kbuild.checker.selecting import Selection
from kbuild.checker.summary import Summary
from kbuild.config import DEFAULT_BASELINE, Config
from kbuild.lock.file import path_for
from kbuild.system.privacy import project_of


def _lacking_a_file(summary: Summary, is_in_git: bool) -> Iterator[str]:
    """Where git cannot be asked, nothing names a file that was deleted."""
    for diagnostic in summary.diagnostics:
        if diagnostic.code == "missing-source" or (diagnostic.kind is Cause.MISSING_HEADER and not is_in_git):
            yield from [diagnostic.entry] if diagnostic.entry else (entry.name for entry in summary.entries)


def _git(folder: str, *arguments: str) -> str | None:
    import subprocess

    try:
        done = subprocess.run(
            ["git", "-c", "core.fsmonitor=", *arguments], cwd=folder, capture_output=True, stdin=subprocess.DEVNULL
        )
    except OSError:
        return None
    return None if done.returncode else os.fsdecode(done.stdout)


def changed_paths(named: Sequence[str], folder: str) -> set[str] | None:
    """pre-commit names no deleted file, link or submodule, so git is asked what differs. None means anything may."""
    paths = set(map(os.path.abspath, named))
    start, end = (os.environ.get(f"PRE_COMMIT_{side}_REF") for side in ("FROM", "TO"))
    compared = f"{start}...{end}" if start and end else "HEAD"
    options = ("--name-only", "-z", "--no-renames", "--no-ext-diff", "--no-relative", "--ignore-submodules=untracked")
    listed = _git(folder, "diff", *options, "--end-of-options", compared, "--")
    if listed is None:
        return paths or None
    top = project_of(os.path.join(folder, "file"))
    return paths | {os.path.normpath(os.path.join(top, name)) for name in listed.split("\0") if name}


class _Changes:
    """A submodule, or a link to a folder, stands for all that is in it."""

    def __init__(self, paths: Iterable[str]) -> None:
        self._paths = set(map(os.path.realpath, paths))
        self._folders: dict[str, bool] = {}

    def touch(self, real_path: str) -> bool:
        folder = os.path.dirname(real_path)
        if folder not in self._folders:
            self._folders[folder] = folder != real_path and self.touch(folder)
        return real_path in self._paths or self._folders[folder]

    def users(self, summary: Summary) -> Iterator[int]:
        return (index for path, indexes in summary.users.items() if self.touch(path) for index in indexes)


def affected(
    paths: set[str] | None, arches: Sequence[str], summaries: Mapping[str, Summary], config: Config
) -> Selection:
    changes = _Changes(paths or ())
    of_all = [config.baseline, os.path.join(config.root, "pyproject.toml"), config.absolute(DEFAULT_BASELINE)]
    result = Selection({}, set(), set(), arches)
    for path, summary in summaries.items():
        own = (os.path.realpath(one) for one in (path, path_for(path), *of_all) if one)
        if paths is None or any(map(changes.touch, own)):
            result.names[path] = {entry.name for entry in summary.entries}
            if not arches:
                result.whole.add(path)
        else:
            users = (summary.entries[index].name for index in changes.users(summary))
            result.names[path] = {
                *users,
                *_lacking_a_file(summary, os.path.exists(os.path.join(project_of(path), ".git"))),
            }
    return result
