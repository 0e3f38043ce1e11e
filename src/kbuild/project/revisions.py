"""The files that differ from a git revision, and how."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable

from kbuild.errors import SelectionError
from kbuild.project.sources.text import SourceFile, clean
from kbuild.system import encoding, files, git
from kbuild.system.privacy import project_of

_DIFF = ("diff", "--name-only", "-z", "--no-renames", "--no-ext-diff", "--no-relative", "--ignore-submodules=untracked")


def _paths(listed: bytes, folder: str) -> set[str]:
    top = project_of(os.path.join(folder, "file"))
    return {os.path.normpath(os.path.join(top, name)) for name in os.fsdecode(listed).split("\0") if name}


def differing(folder: str, compared: str) -> set[str] | None:
    """The tracked files that `git diff` names; None if git cannot say."""
    listed = git.output(folder, *_DIFF, "--end-of-options", compared, "--")
    return None if listed is None else _paths(listed, folder)


class Changes:
    """A submodule, or a link to a folder, stands for all that is in it."""

    def __init__(self, paths: Iterable[str]) -> None:
        self.paths = set(map(os.path.realpath, paths))
        self._folders: dict[str, bool] = {}

    def touch(self, real_path: str) -> bool:
        folder = os.path.dirname(real_path)
        if folder not in self._folders:
            self._folders[folder] = folder != real_path and self.touch(folder)
        return real_path in self.paths or self._folders[folder]


class Revision:
    """Beside the working tree of one repository, with the files that git has not been told of."""

    def __init__(self, top: str, name: str) -> None:
        found = git.output(top, "rev-parse", "--verify", "--quiet", "--end-of-options", f"{name}^{{commit}}")
        self._top, self._commit = top, os.fsdecode(found or b"").strip()
        tracked = differing(top, self._commit) if found else None
        if tracked is None:
            raise SelectionError(f"--since {name}: git knows no such revision here; in a shallow clone, fetch it first")
        untracked = git.output(top, "ls-files", "-z", "--others", "--exclude-standard") or b""
        self.changes = Changes(tracked | _paths(untracked, top))
        self._contents: dict[str, bytes | None] = {}

    @functools.cached_property
    def ignored(self) -> Changes:
        """The files that git ignores. Nothing says what they held at that revision."""
        listed = git.output(self._top, "ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory")
        return Changes(_paths(listed or b"", self._top))

    def is_outside(self, real_path: str) -> bool:
        return not files.is_within(real_path, self._top)

    def content(self, real_path: str) -> bytes | None:
        """Returns the file as it was then; None if it was not there."""
        if real_path not in self._contents:
            name = os.path.relpath(real_path, self._top).replace(os.sep, "/")
            self._contents[real_path] = git.output(self._top, "cat-file", "blob", f"{self._commit}:{name}")
        return self._contents[real_path]

    def text(self, real_path: str) -> str | None:
        content = self.content(real_path)
        return None if content is None else encoding.to_text(content)


def changed_spans(before: str, source: SourceFile) -> list[range]:
    """The offsets of the lines whose code is new. Where code was only removed, those of the line that follows."""
    import difflib  # `check` does not need it

    def lines(code: str) -> tuple[list[str], list[int]]:
        found, starts, offset = [], [], 0
        for line in code.split("\n"):
            if words := line.split():
                found.append(" ".join(words))
                starts.append(offset + len(line) - len(line.lstrip()))
            offset += len(line) + 1
        return found, [*starts, len(code), len(code)]

    (old, _), (new, starts) = lines(clean(before)), lines(source.code)
    edits = difflib.SequenceMatcher(None, old, new).get_opcodes()
    return [range(starts[first], starts[max(last, first + 1)]) for kind, _, _, first, last in edits if kind != "equal"]
