"""Decides which files a report may quote. A report on a stranger's pull request must quote nothing outside the project.

Manifests, configuration, baselines, locks and options files are not read at all if they lie outside. Sources have to be
read wherever they are, so the analysis withholds its findings if a source lies outside.
"""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Iterable, Iterator
from contextvars import ContextVar

from kbuild.system import files

_OUTSIDE_MESSAGE = (
    "it is outside the project, or a link to such a file; KBUILD_TRUSTED_DIRS names other folders to trust"
)
_MAX_DEPTH = 64  # folders, each of which takes a level of recursion
_extra_trusted_dirs: ContextVar[tuple[str, ...]] = ContextVar("extra_trusted_dirs", default=())


def trusted_dirs() -> tuple[str, ...]:
    """Lists the folders to trust beside the project.

    Only the environment can add one, since a pull request can change any file.
    """
    folders = os.environ.get("KBUILD_TRUSTED_DIRS", "").split(os.pathsep)
    return (*filter(os.path.isabs, folders), *_extra_trusted_dirs.get())


@contextlib.contextmanager
def trusting(folder: str | None) -> Iterator[None]:
    """Treats a folder that kbuild itself made as part of the project, for the length of the block."""
    token = _extra_trusted_dirs.set((folder,) if folder else ())
    try:
        yield
    finally:
        _extra_trusted_dirs.reset(token)


def project_of(path: str) -> str:
    """Returns the folder whose files may be quoted in a report on `path`.

    That is the file's repository, else the working directory if it holds the file, else the file's own folder.
    """
    start = folder = os.path.realpath(os.path.dirname(path))
    while not os.path.exists(os.path.join(folder, ".git")):
        if folder == os.path.dirname(folder):
            cwd = os.path.realpath(os.getcwd())
            cwd_is_root = cwd == os.path.dirname(cwd)
            return cwd if files.is_within(start, cwd) and not cwd_is_root else start
        folder = os.path.dirname(folder)
    return folder


class Boundary:
    """Tells a project's files from the files outside it, whatever links lead to them."""

    def __init__(self, folders: Iterable[str]) -> None:
        self.folders = tuple(map(os.path.realpath, folders))
        self._real_paths: dict[str, str] = {}

    @classmethod
    def around(cls, path: str, also: Iterable[str] = ()) -> Boundary:
        """Returns the boundary of the project that holds `path`, widened by the trusted folders and by `also`."""
        return cls((project_of(path), *trusted_dirs(), *also))

    def real_path(self, path: str) -> str:
        """Does what `os.path.realpath` does, and is quicker for many files in few folders."""
        if path not in self._real_paths:
            folder, name = os.path.split(path)
            is_plain = name not in ("", ".", "..") and path.count(os.sep) < _MAX_DEPTH and not os.path.islink(path)
            self._real_paths[path] = os.path.join(self.real_path(folder), name) if is_plain else os.path.realpath(path)
        return self._real_paths[path]

    def may_quote(self, path: str) -> bool:
        """Tells whether the file may be quoted: it is in the project, and neither it nor its folders are hidden.

        CI keeps its tokens in `.git`, and people keep theirs in `.env` or `.aws`.
        """
        real_path = self.real_path(path)
        inner_paths = (real_path[len(folder) :] for folder in self.folders if files.is_within(real_path, folder))
        return any(not _is_hidden(inner) for inner in inner_paths)

    def holds_document(self, path: str) -> bool:
        """Tells whether a manifest, baseline or lock may be read.

        Unlike `may_quote`, it accepts a file in a hidden place such as `.github`, if the file is not a link.
        """
        is_document = path.endswith((".toml", ".json", ".lock")) and not os.path.islink(path)
        return self.may_quote(path) or (is_document and self.contains(path))

    def contains(self, path: str) -> bool:
        """Tells whether the path is in the project at all, whether or not it may be quoted."""
        real_path = self.real_path(path)
        is_inside = any(files.is_within(real_path, folder) for folder in self.folders)
        return is_inside and ".git" not in real_path.lower().split(os.sep)


def _is_hidden(inner_path: str) -> bool:
    return any(part.startswith(".") for part in inner_path.split(os.sep))


def read_project_file(path: str) -> bytes:
    """Reads a manifest, a configuration, a baseline or a lock. Raises OSError if the path leads out of its project."""
    if os.path.lexists(path) and not Boundary.around(path).holds_document(path):
        raise OSError(errno.EACCES, _OUTSIDE_MESSAGE, path)
    return files.read_file(path)
