"""Whose text may be shown. A report on a stranger's pull request must quote nothing from outside the project.

Manifests, configuration, baselines, locks and files of options are not read at all if they
lie outside. Sources have to be read wherever they are, and the analysis withholds what it found if one lies outside.
"""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Iterable, Iterator
from contextvars import ContextVar

from kbuild.system import files

_OUTSIDE = "it is outside the project, or a link to such a file; KBUILD_TRUSTED_DIRS names other folders to trust"
_DEEPEST = 64  # folders, each of which takes a level of recursion
_own_folders: ContextVar[tuple[str, ...]] = ContextVar("own_folders", default=())


def trusted_dirs() -> tuple[str, ...]:
    """Lists the folders to trust beside the project.

    Only the environment can add one, since a pull request can change any file.
    """
    return (*filter(os.path.isabs, os.environ.get("KBUILD_TRUSTED_DIRS", "").split(os.pathsep)), *_own_folders.get())


@contextlib.contextmanager
def trusting(folder: str | None) -> Iterator[None]:
    """Counts a folder that kbuild itself made as the project's."""
    token = _own_folders.set((folder,) if folder else ())
    try:
        yield
    finally:
        _own_folders.reset(token)


def project_of(path: str) -> str:
    """The folder whose files may be quoted in a report on `path`: its repository, else the working directory."""
    start = folder = os.path.realpath(os.path.dirname(path))
    while not os.path.exists(os.path.join(folder, ".git")):
        if folder == os.path.dirname(folder):
            here = os.path.realpath(os.getcwd())
            return here if files.is_within(start, here) and here != os.path.dirname(here) else start
        folder = os.path.dirname(folder)
    return folder


class Boundary:
    """Tells a project's own files from the others, whatever links lead to them."""

    def __init__(self, folders: Iterable[str]) -> None:
        self.folders = tuple(map(os.path.realpath, folders))
        self._real_paths: dict[str, str] = {}

    @classmethod
    def around(cls, path: str, also: Iterable[str] = ()) -> Boundary:
        return cls((project_of(path), *trusted_dirs(), *also))

    def real_path(self, path: str) -> str:
        """Does what `os.path.realpath` does, and is quicker for many files in few folders."""
        if path not in self._real_paths:
            folder, name = os.path.split(path)
            is_plain = name not in ("", ".", "..") and path.count(os.sep) < _DEEPEST and not os.path.islink(path)
            self._real_paths[path] = os.path.join(self.real_path(folder), name) if is_plain else os.path.realpath(path)
        return self._real_paths[path]

    def holds(self, path: str) -> bool:
        """Leaves out hidden files and folders: CI keeps its tokens in `.git`, and people theirs in `.env` or `.aws`."""
        real = self.real_path(path)
        inner_paths = (real[len(folder) :] for folder in self.folders if files.is_within(real, folder))
        return any(not _is_hidden(inner) for inner in inner_paths)

    def holds_document(self, path: str) -> bool:
        """Also admits a manifest, baseline or lock in a hidden place such as `.github`, if no link leads there."""
        is_document = path.endswith((".toml", ".json", ".lock")) and not os.path.islink(path)
        return self.holds(path) or (is_document and self.contains(path))

    def contains(self, path: str) -> bool:
        """Tells whether the path is in the project at all, whether or not it may be quoted."""
        real = self.real_path(path)
        return any(files.is_within(real, folder) for folder in self.folders) and ".git" not in real.lower().split(
            os.sep
        )


def _is_hidden(inner_path: str) -> bool:
    return any(part.startswith(".") for part in inner_path.split(os.sep))


def read_own(path: str) -> bytes:
    """Reads a manifest, a configuration, a baseline or a lock, unless it leads out of its project."""
    if os.path.lexists(path) and not Boundary.around(path).holds_document(path):
        raise OSError(errno.EACCES, _OUTSIDE, path)
    return files.read_file(path)
