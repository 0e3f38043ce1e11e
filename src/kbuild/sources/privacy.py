"""Whose text may be shown: a report on a stranger's pull request must quote nothing from outside the project."""

from __future__ import annotations

import os

from kbuild.system.files import is_within


class Boundary:
    """Tells a project's own files from the others, whatever links lead to them."""

    def __init__(self, project: str) -> None:
        self._project = project
        self._real_folders: dict[str, str] = {}
        self._real_paths: dict[str, str] = {}

    def real_path(self, path: str) -> str:
        """As `os.path.realpath`, and quicker for many files in few folders."""
        if path not in self._real_paths:
            folder, name = os.path.split(path)
            if folder not in self._real_folders:
                self._real_folders[folder] = os.path.realpath(folder)
            is_link = os.path.islink(path)
            self._real_paths[path] = (
                os.path.realpath(path) if is_link else os.path.join(self._real_folders[folder], name)
            )
        return self._real_paths[path]

    def holds(self, path: str) -> bool:
        return is_within(self.real_path(path), self._project)


def project_of(path: str) -> str:
    """The folder whose files may be quoted in a report on `path`: its repository, else the working directory."""
    start = folder = os.path.realpath(os.path.dirname(path))
    while not os.path.exists(os.path.join(folder, ".git")):
        if folder == os.path.dirname(folder):
            here = os.path.realpath(os.getcwd())
            return here if is_within(start, here) and here != os.sep else start
        folder = os.path.dirname(folder)
    return folder
