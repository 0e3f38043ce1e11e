"""Finds the files of the commit that `check --changed` is asked about, and the entries that read them."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence

from kbuild.checking.analysis.findings import Cause
from kbuild.checking.summary import Summary
from kbuild.project.config import DEFAULT_BASELINE, Config
from kbuild.project.lock.file import path_for
from kbuild.project.revisions import Changes, changed_tracked_files
from kbuild.project.selection.choose import Selection
from kbuild.system.privacy import project_of


def _compared_revisions() -> list[str]:
    """Returns the revision before the change, and for a push the revision after it."""
    start = os.environ.get("PRE_COMMIT_FROM_REF")
    end = os.environ.get("PRE_COMMIT_TO_REF")
    return [start, end] if start and end else ["HEAD"]


def _entries_missing_a_file(summary: Summary, is_in_git: bool) -> Iterator[str]:
    """Yields the names of the entries that lack a file. Outside git, this is the only sign that a file was deleted."""
    for diagnostic in summary.diagnostics:
        may_be_deleted = diagnostic.kind is Cause.MISSING_HEADER and not is_in_git
        if diagnostic.code != "missing-source" and not may_be_deleted:
            continue
        if diagnostic.entry:
            yield diagnostic.entry
        else:
            yield from (entry.name for entry in summary.entries)


class Commit:
    """Holds the files that are being committed or pushed."""

    def __init__(self, named_paths: Sequence[str], config: Config) -> None:
        """Adds what git sees changed to `named_paths`, because pre-commit names no deleted file, link or submodule."""
        revisions = _compared_revisions()
        paths_from_git = changed_tracked_files(config.root, "...".join(revisions))
        self.base = revisions[0]
        self.paths = {*map(os.path.abspath, named_paths), *(paths_from_git or ())}
        self.is_unknown = paths_from_git is None and not named_paths  # then anything may have changed
        self.changes = Changes(self.paths)
        self._config_files = [os.path.join(config.root, "pyproject.toml"), config.absolute(DEFAULT_BASELINE)]
        if config.baseline:
            self._config_files.append(config.baseline)
        self._touches_all_of: dict[str, bool] = {}

    def includes(self, path: str) -> bool:
        return self.is_unknown or path in self.paths

    def touches_all_of(self, manifest: str) -> bool:
        """Tells whether a file changed that every entry of the manifest depends on."""
        if manifest not in self._touches_all_of:
            shared_files = map(os.path.realpath, (manifest, path_for(manifest), *self._config_files))
            self._touches_all_of[manifest] = self.is_unknown or any(map(self.changes.covers, shared_files))
        return self._touches_all_of[manifest]

    def affected(self, summaries: Mapping[str, Summary], arches: Sequence[str]) -> Selection:
        """Selects the entries that read a changed file, or looked for one."""
        selection = Selection({}, set(), set(), arches)
        for path, summary in summaries.items():
            if self.touches_all_of(path):
                selection.names[path] = {entry.name for entry in summary.entries}
                if not arches:
                    selection.whole_manifests.add(path)
                continue
            is_in_git = os.path.exists(os.path.join(project_of(path), ".git"))
            names = set(_entries_missing_a_file(summary, is_in_git))
            for changed_file in filter(self.changes.covers, summary.users):
                names.update(summary.entries[index].name for index in summary.users[changed_file])
            selection.names[path] = names
        return selection
