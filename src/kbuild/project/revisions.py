"""Finds the files that differ from a git revision, and the places in them that changed."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable

from kbuild.errors import SelectionError
from kbuild.project.sources.text import SourceFile, clean
from kbuild.system import encoding, files, git
from kbuild.system.privacy import project_of

_DIFF = ("diff", "--name-only", "-z", "--no-renames", "--no-ext-diff", "--no-relative", "--ignore-submodules=untracked")


def _parse_paths(output: bytes, folder: str) -> set[str]:
    """Converts git's NUL-separated names, which are relative to the repository, to absolute paths."""
    top = project_of(os.path.join(folder, "file"))
    return {os.path.normpath(os.path.join(top, name)) for name in os.fsdecode(output).split("\0") if name}


def changed_tracked_files(folder: str, compared: str) -> set[str] | None:
    """Returns the tracked files that `git diff COMPARED` names, or None if git fails."""
    output = git.output(folder, *_DIFF, "--end-of-options", compared, "--")
    return None if output is None else _parse_paths(output, folder)


class Changes:
    """Holds a set of changed paths. A folder, such as a submodule or a link's target, covers everything in it."""

    def __init__(self, paths: Iterable[str]) -> None:
        self.paths = set(map(os.path.realpath, paths))
        self._folders: dict[str, bool] = {}

    def covers(self, real_path: str) -> bool:
        """Tells whether the path, or a folder above it, is among the changes."""
        folder = os.path.dirname(real_path)
        if folder not in self._folders:
            self._folders[folder] = folder != real_path and self.covers(folder)
        return real_path in self.paths or self._folders[folder]


class Revision:
    """Compares one repository's working tree with a commit. Untracked files count as changed."""

    def __init__(self, top: str, name: str) -> None:
        commit = git.output(top, "rev-parse", "--verify", "--quiet", "--end-of-options", f"{name}^{{commit}}")
        self._top = top
        self._commit = os.fsdecode(commit or b"").strip()
        tracked = changed_tracked_files(top, self._commit) if commit else None
        if tracked is None:
            raise SelectionError(f"--since {name}: git knows no such revision here; in a shallow clone, fetch it first")
        untracked = git.output(top, "ls-files", "-z", "--others", "--exclude-standard") or b""
        self.changes = Changes(tracked | _parse_paths(untracked, top))
        self._contents: dict[str, bytes | None] = {}

    @functools.cached_property
    def ignored(self) -> Changes:
        """Returns the files that git ignores. Their content at the revision is unknown."""
        output = git.output(self._top, "ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory")
        return Changes(_parse_paths(output or b"", self._top))

    def is_outside(self, real_path: str) -> bool:
        """Tells whether the path is outside the repository."""
        return not files.is_within(real_path, self._top)

    def content(self, real_path: str) -> bytes | None:
        """Returns the file's content at the revision, or None if it did not exist."""
        if real_path not in self._contents:
            name = os.path.relpath(real_path, self._top).replace(os.sep, "/")
            self._contents[real_path] = git.output(self._top, "cat-file", "blob", f"{self._commit}:{name}")
        return self._contents[real_path]

    def text(self, real_path: str) -> str | None:
        content = self.content(real_path)
        return None if content is None else encoding.to_text(content)


def _normalised_lines(code: str) -> tuple[list[str], list[int]]:
    """Returns the lines that are not blank, with white space collapsed, and the offset of each line's first word.

    Two more offsets mark the end of the code, so that a removal at the very end still has a range.
    """
    lines = []
    starts = []
    offset = 0
    for line in code.split("\n"):
        if words := line.split():
            lines.append(" ".join(words))
            starts.append(offset + len(line) - len(line.lstrip()))
        offset += len(line) + 1
    return lines, [*starts, len(code), len(code)]


def changed_spans(before: str, source: SourceFile) -> list[range]:
    """Returns the offsets of the lines whose code is new. Where code was only removed, the next line counts."""
    import difflib  # `check` does not need it

    old_lines, _ = _normalised_lines(clean(before))
    new_lines, starts = _normalised_lines(source.code)
    edits = difflib.SequenceMatcher(None, old_lines, new_lines).get_opcodes()
    return [range(starts[first], starts[max(last, first + 1)]) for kind, _, _, first, last in edits if kind != "equal"]
